"""Writes and reads the run folder.

`folder.py` finds and claims one, and `journal.py` writes the events and the `summary.py` in it.
`live.py` has what `mendrun status` shows, and `requests.py` carries `mendrun save` and `stop`.
"""
