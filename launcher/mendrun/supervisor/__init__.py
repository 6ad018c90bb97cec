"""Runs a job from its first launch to its exit. It does things, and leaves the rules to others.

`start.py` sets the run up, and `loop.py` takes it through its attempts. Each attempt is planned in
`launch/`, followed in `attempt/`, and summed up in `outcome/`. The nodes then agree on what follows
(`rounds.py`), and `execute.py` carries that out. Only the modules at this level start a round or
take `Services`; those in the folders are given the few things that they need.
"""
