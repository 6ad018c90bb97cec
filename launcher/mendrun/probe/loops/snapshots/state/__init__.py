"""Finds the job's variables, tells which have changed, and puts them back in another process.

`walk.py` lists each variable, and each thing inside one, as a `Slot` with a path. `members.py` says
what is inside what. `capture.py` makes a `StateNode` of each slot that has changed, with its value
as `values.py` encodes it. `restore.py` follows the same paths, and puts the nodes back.
`opaque.py` and `generators.py` notice the loss of what cannot be saved.
"""
