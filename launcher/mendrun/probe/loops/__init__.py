"""Knows the training loops that can be saved and restored at any step, with a folder for each.

A folder has a `TrainingLoop` (`training_loop.py`), whose `write` makes a checkpoint and whose
`restore` puts back what the job's own loader leaves out. It also has the hooks that tell a
`LoopDriver` (`driver.py`) when that loop is called, steps and ends. `start.py` makes those hooks.
"""
