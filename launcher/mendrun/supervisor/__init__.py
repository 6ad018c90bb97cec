"""Runs a job from its first launch to its exit. It does things, and leaves the rules to others.

`start.py` sets the run up, and `loop.py` takes it through its attempts. Each attempt is planned in
`launch/`, followed in `attempt/`, and summed up in `outcome/`. The nodes then agree on what follows
(`rounds.py`), and `execute.py` carries that out. Only the loop starts a round. Only the modules at
this level take `Services`, and `wiring.py` gives those in the folders the parts that they need.
"""
