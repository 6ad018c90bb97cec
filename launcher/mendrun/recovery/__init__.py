"""Decides what follows an attempt. It is pure: it returns a decision, and the supervisor acts.

`decide.py` answers a failure with a `Restart` or a `Stop` (`types.py`), and `resume.py` points the
restart at its checkpoint. `revert.py` undoes mendrun's own wrong guesses, and `blame.py` owns up to
them. `launch_rules.py` decides before a launch, and `verified.py` after a run has finished.
"""
