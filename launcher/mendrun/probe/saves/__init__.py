"""Sees the job write and load its own checkpoints.

`ledger.py` records each path that the process touches, which is what makes a file this run's.
`model_saves.py` adds which model a save belongs to, and the fingerprint of its weights.
"""
