"""Knows whether NCCL has failed, and has its watchdog leave a rank the time to save.

After a network error or a timeout, the watchdog sleeps for four times the wait in `_VARIABLE`, and
then ends the process. That wait is read as a group is made. So it is raised for every group, and
the probe ends the process at the usual time, or once the rescue is over.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call

USUAL_SECONDS = 60.0
_VARIABLE = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
_LONG_WAIT = "120000"  # torch's heartbeat monitor ends the process after eight minutes anyway
_RESCUED = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning", "composer")
_ENDING_MODES = ("1", "3")  # in the others the job goes on, after that sleep


def has_nccl_failed() -> bool:
    """Tells whether any NCCL group has an error. A torch that cannot tell gives False."""
    torch = sys.modules["torch"]
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    for group in list(c10d._world.pg_map) if c10d else ():
        with suppress(AttributeError, RuntimeError):  # it has another backend
            backend = group._get_backend(torch.device("cuda"))
            if isinstance(backend, _nccl_class()) and backend.get_error().name != "SUCCESS":
                return True
    return False


def _nccl_class() -> Any:
    return getattr(sys.modules["torch._C._distributed_c10d"], "ProcessGroupNCCL", ())


class NcclWatchdog:
    """Raises the wait only while a group is made, so that no child process inherits it."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._is_raised = False
        probe.patcher.wrap(table.NEW_GROUP, self._raise, self._lower, failed=self._lower)

    def _raise(self, _: Call) -> None:
        can_rescue = self._probe.orders.rescue_signals is not None
        can_rescue &= self._probe.orders.snapshots or any(name in sys.modules for name in _RESCUED)
        can_rescue &= hasattr(_nccl_class(), "get_error")
        if can_rescue and _ends_process() and _VARIABLE not in os.environ:
            os.environ[_VARIABLE] = _LONG_WAIT
            self._is_raised = True
            self._probe.events.activity.listen(self._look)

    def _lower(self, *_: Any) -> None:
        if self._is_raised:
            self._is_raised = False
            os.environ.pop(_VARIABLE, None)

    def _look(self, _: Any) -> None:
        """Checks for a failure every few seconds of a pause, in the thread that dumps stacks."""
        if has_nccl_failed():
            self._probe.events.activity.remove(self._look)
            threading.Thread(target=self._end_process, daemon=True).start()

    def _end_process(self) -> None:
        end = time.monotonic() + USUAL_SECONDS
        self._probe.events.nccl_failed.fire()
        time.sleep(max(0.0, end - time.monotonic()))
        if has_nccl_failed():  # or else the job has made new groups
            os.abort()


def _ends_process() -> bool:
    mode = _setting("ASYNC_ERROR_HANDLING") or "3"
    return mode in _ENDING_MODES and _setting("BLOCKING_WAIT") in (None, "0")


def _setting(name: str) -> str | None:
    return os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}"))
