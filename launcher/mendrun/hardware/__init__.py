"""Describes the GPUs that a job will see and their health, and the host's memory.

`gpus.py` finds the `GpuBackend` for this machine, in `nvidia.py` or `amd.py`. `health.py` watches
for faults, and `slowdown.py` looks for why a GPU is slow.
"""
