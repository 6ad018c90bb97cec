"""Reads a job's config files, and writes edited copies of them. The originals are never changed.

`discovery.py` finds the files, and `files.py` reads and edits one in either format. `copies.py`
points the job at the copies, which `mirror.py` gives the same neighbours as the originals.
"""
