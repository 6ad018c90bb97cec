"""Describes the user's job, as a value that each remedy gives a changed copy of. It is pure.

A `Job` (`job.py`) has a launcher's command (`launchers/`) and a program (`program.py`). Its
settings (`settings.py`) come from the program's arguments and its `configs/`, and `spellings.py`
knows the names that they go by.
"""
