"""Reads each checkpoint format, without importing torch or running pickled code.

`file.py` and `folder.py` recognise the format and call its reader. `contents.py` and `roles.py`
find the weights and the optimizer's state, and `scan.py` looks through their bytes.
"""
