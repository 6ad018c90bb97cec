"""Keeps what a snapshot of the last head needs, for making one after a failure in mid-step.

Saving at each head would be far too slow. So now and then a `Survey` looks at all of the job's
objects, and sorts them into three kinds:

- Small things that may change, such as counters, are copied at each head (`watch.py`).
- Large tensors are read after the failure, since only an update changes them. A few values of
  each group of them, taken at each head, show whether that has held.
- Everything else must be as it was at the survey. If it is not, no such snapshot is made.

`keeper.py` decides when to survey, and builds the snapshot. `rank_file.py` lets a rank's copies
outlive it, so that a survivor can write that rank's part too, if `rank_digests.py` allows.
`host_tensors.py` and `moved_tensors.py` serve jobs on a GPU.
"""
