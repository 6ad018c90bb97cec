"""Tells starting CUDA from taking GPU memory, which a standby must leave to the running job.

Asking for a GPU's properties, as bitsandbytes does on import, starts CUDA and makes no context.
But it fixes CUDA's variables and torch's allocator, and no child forked later can use CUDA.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from . import patch_table as table
from .frames import PROBE, outwards
from .patch_table import Patch
from .patcher import Patcher
from .wrapper import Undo

_PREFIXES = ("CUDA_", "HIP_", "ROCR_", "HSA_", "PYTORCH_NO_")
_STARTS = "one of its libraries starts CUDA when it is imported"
_TAKES_MEMORY = "one of its libraries takes GPU memory when it is imported"


def _variables() -> dict[str, str]:
    """Returns those that are read once, as CUDA starts."""
    return {k: v for k, v in os.environ.items() if k.startswith(_PREFIXES) or "ALLOC_CONF" in k}


class _CudaHooks:
    """Calls back before some of torch's CUDA functions, until it is removed."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._undos: list[Undo] = []

    def before(self, row: Patch, callback: Callable[[], None]) -> None:
        self._undos.append(self._patcher.wrap(row, before=lambda _: callback()))

    def remove(self) -> None:
        while self._undos:
            self._undos.pop()()


class CudaStart:
    """Notes how CUDA starts in a running worker, to tell whether it could start before the script.

    `variables` is None unless it could.
    """

    def __init__(self, patcher: Patcher) -> None:
        self.variables: dict[str, str] | None = None
        self._hooks = _CudaHooks(patcher)
        self._hooks.before(table.CUDA_INIT, self._starting)
        # Either of these has to come before the start.
        self._hooks.before(table.CHANGE_ALLOCATOR, self._hooks.remove)
        os.register_at_fork(before=self._hooks.remove)

    def _starting(self) -> None:
        self.variables = _variables()
        self._hooks.remove()


class GpuGuard:
    """Lets a standby start CUDA only with the `allowed` variables, and never keep a context."""

    def __init__(
        self, patcher: Patcher, allowed: dict[str, str] | None, give_up: Callable[[str], None]
    ) -> None:
        self._allowed = allowed
        self._give_up = give_up
        self._has_started = False
        self._hooks = _CudaHooks(patcher)
        self._hooks.before(table.CUDA_INIT, self._starting)
        self._hooks.before(table.SET_DEVICE, lambda: give_up(_TAKES_MEMORY))
        self._hooks.before(table.LAZY_CUDA_INIT, self._check_caller)

    def _starting(self) -> None:
        if _variables() != self._allowed:
            self._give_up(_STARTS)
        self._has_started = True

    def _check_caller(self) -> None:
        """Gives up unless it is one of torch's queries that starts CUDA.

        torch's own queries call it from Python. Making a tensor calls it from C++.
        """
        frames = outwards(sys._getframe())
        caller = next(frame for frame in frames if not frame.f_code.co_filename.startswith(PROBE))
        if not caller.f_globals.get("__name__", "").startswith(("torch.cuda", "torch.accelerator")):
            self._give_up(_TAKES_MEMORY)

    def check_contexts(self) -> None:
        """Finds a context that no hook saw coming."""
        if not self._has_started:
            return
        compiled = sys.modules["torch._C"]
        if any(map(compiled._cuda_hasPrimaryContext, range(compiled._cuda_getDeviceCount()))):
            self._give_up(_TAKES_MEMORY)

    def remove(self) -> None:
        self._hooks.remove()
