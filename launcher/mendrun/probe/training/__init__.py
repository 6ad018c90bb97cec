"""Tells which training is running, and records the trail that a resume of it must repeat.

The probe only describes. `monitor/identity.py` and `monitor/replay.py` compare and decide.
"""
