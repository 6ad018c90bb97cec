"""Changes a job to mend a failure. It is pure.

Each remedy has a module, with an `apply` that returns the changed `Job`, and a `check` by which the
next attempt proves it. `table.py` lists them, and `resume.py` tells a job where to resume.
"""
