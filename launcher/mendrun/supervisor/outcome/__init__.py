"""Gathers what an attempt has left behind, once its processes are gone.

`result.py` makes this node's `AttemptResult`, with the `evidence.py` of a failure.
`resume_point.py`, `proposals.py` and `rescues.py` gather the saves that the job could go on from.
`final_files.py` reads what a finished job has left.
`mendrun.diagnosis`, `mendrun.recovery` and `mendrun.rescue` judge all of these.
"""
