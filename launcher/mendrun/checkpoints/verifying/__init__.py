"""Finds out whether a checkpoint is whole and finite.

`verifier.py` runs `verify.py` in a helper process, which reads the files with `formats/`.
`shares.py` joins what several nodes have read, and `last_check.py` looks over a finished run.
"""
