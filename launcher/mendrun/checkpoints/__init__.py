"""Finds, verifies, holds and sets aside checkpoints.

`ledger.py` reads what the job was seen to write, and `collect.py` sorts that into saves. They are
in one list (`save_list.py`), each with its origin, and only `manager.py` and its parts change it.
The manager has each save read (`verifying/`), and holds the last good one (`hold.py`).
`rescue_store.py` keeps the saves that mendrun asked for. After an attempt, `choose.py` picks the
save to go on from, and `restore.py` leaves the output folder so that the job finds it.
"""
