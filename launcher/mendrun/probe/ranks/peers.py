"""Finds out which ranks do the same work as this one, so that only those are compared."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..protocol import Peers
from ..training.script.variables import digest


class PeerFinder:
    """Hooks point-to-point messages, and is shown the data-parallel wrapper."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._group = ""
        self._is_stage = self._has_workers = False
        self._has_news = True
        for row in table.POINT_TO_POINT:
            probe.patcher.wrap(row, before=self._sends)

    def _sends(self, _: Any) -> None:
        if not self._is_stage:
            self._is_stage = self._has_news = True

    def see_loader_workers(self) -> None:
        if not self._has_workers:
            self._has_workers = self._has_news = True

    def see_wrapper(self, wrapper: Any) -> None:
        if not self._group:
            own = vars(wrapper)  # DeepSpeed and FSDP pass unknown names on to the model
            group = own.get("process_group") or own.get("data_parallel_group")
            self._group = group_name(group)
            self._has_news = True

    def report(self) -> None:
        if self._has_news:
            self._has_news = False
            cores = digest((os.uname().nodename, sorted(os.sched_getaffinity(0))))
            self._probe.link.send(Peers(self._group, self._is_stage, cores, self._has_workers))


def group_name(group: Any) -> str:
    """Names a group alike on all its ranks. A group that torch does not know is this rank's own."""
    distributed = sys.modules["torch.distributed"]
    try:
        return digest(distributed.get_process_group_ranks(group or distributed.group.WORLD))
    except (KeyError, ValueError, RuntimeError, AttributeError):
        return digest((os.uname().nodename, os.getpid()))
