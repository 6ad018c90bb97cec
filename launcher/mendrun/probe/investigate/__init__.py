"""Finds out why a job has crashed, stands still or makes NaN.

Crashes, stacks and interrupts are watched in every attempt. The other parts slow the job, so only
an attempt that has been ordered to look imports them.
"""
