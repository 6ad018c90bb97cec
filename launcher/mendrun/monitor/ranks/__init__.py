"""Compares the ranks of a job, to find one that is slow, has drifted or holds the others up.

`comparison.py` makes one `NodeReport` of each node's ranks. On the leader it gives all reports to
`stragglers.py`, `drift.py` and `collectives.py`, and returns their `Findings`.
"""
