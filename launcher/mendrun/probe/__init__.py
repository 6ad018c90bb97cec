"""Runs inside the job's Python processes, and imports only the standard library and itself.

`start.py` connects to the supervisor, and makes the parts in the folders below. They wrap the
libraries' functions that `patch_table.py` lists, tell each other of the moments in `events.py`, and
send the messages of `protocol.py`. The probe describes and obeys; the supervisor decides.
"""
