"""Follows what the job trains: its models, steps, weights and data loaders.

`steps.py` turns backward passes and updates into steps, and `models.py` tells whose they are.
`identity.py` describes a training as it begins, and `trail.py` records the steps that a resume of
it must repeat. The supervisor's monitor compares them and decides.
"""
