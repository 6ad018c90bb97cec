"""Checks the hardware and the config, as far as that needs no launch.

`checks.py` runs the checks in the other modules, and each of those gives `Finding`s.
"""
