"""Defines the policy language, and reads policies.

`layers.py` reads the built-in files, the user's and each `--mend-set`. `load.py` merges them into
the one `Policy` of `schema.py`, and `ladders.py` picks the rung that answers a failure.
"""
