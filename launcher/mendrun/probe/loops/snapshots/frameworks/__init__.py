"""Follows a framework's own loops as if they were written by hand.

That gives it timed snapshots, which run none of the job's save code. It also gives each of its own
checkpoints an extra state: a snapshot without the weights and the optimizer's state.

| File | Job |
| --- | --- |
| `hooks.py` | acts at the loops' heads, for the `LoopDriver` |
| `functions.py` | rewrites the few functions that have those loops |
| `state.py` | looks at the trainer's objects, and tells what its checkpoints forget |
| `extra_state.py` | makes the extra state of a checkpoint |
| `extra_files.py` | keeps it in the run folder |
"""
