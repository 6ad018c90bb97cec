"""Importing this gives a job a stand-in for one GPU. torch still computes on the CPU.

`.cuda()` and `device="cuda"` put a tensor on it. Only mendrun's probe is told so by `is_cuda`, so
frameworks run as they do on a CPU. It follows CUDA in these ways:

- Work is done in order. A collective returns at once, and what comes after it is queued until it
  ends. With a peer that has died it never does, and a result that is still queued holds NaN.
- An event passes a little after its work, and a non-blocking copy holds rubbish until then.
- A sync runs no signal handler.
- A kernel's first launch waits for all queued work. So does an allocation on a side stream, as when
  the GPU is full. Plain copies on a side stream wait for nothing.
- An event that is collected in a forked child aborts it, and so does one with a weak reference.

Each time that the probe waits for the GPU, the script's `step` and the probe's line are added to
waits.log.

| File | Job |
| --- | --- |
| `stream.py` | the queue of work, events, syncs and faults |
| `kernels.py` | which tensors are on the GPU, and how their operations are run or queued |
| `nccl.py` | collectives, their flight recorder and their watchdog |
| `torch_api.py` | what replaces `torch.cuda` and the tensors' methods |
"""

from . import kernels, nccl, torch_api
from .nccl import abort
from .stream import fail

__all__ = ["abort", "fail"]

kernels.install()
nccl.install()
torch_api.install()
