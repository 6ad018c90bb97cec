"""Runs the job's processes, passes their output on, and connects to their probes.

A `LaunchedJob` is a process tree (`tree.py`) under a `guard.py`, which ends it whatever becomes of
mendrun. It has a `relay.py` for its output and a `channel.py` for its probes' messages.
"""
