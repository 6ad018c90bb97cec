"""Judges a running attempt from its messages. It is pure: it is told the time, and returns actions.

`workers.py` keeps what each process has said, and `monitor.py` gives each message to every
detector, such as `numerics.py` and `hangs.py`. `remedy_check.py` proves that a remedy took effect,
and `resume_proof.py` and `replay_check.py` that the same run goes on. `ranks/` compares the ranks,
and `endings.py` says when the attempt is over.
"""
