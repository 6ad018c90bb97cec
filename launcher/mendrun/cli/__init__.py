"""Reads the command line, with one module for each subcommand.

`main.py` finds the subcommand and imports only that, so that a launch starts quickly. `options.py`
takes the `--mend-*` options out, and `launch.py` hands a job to the supervisor.
"""
