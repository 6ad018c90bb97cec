"""Times the batches that a DataLoader's workers prepare.

Where all ranks' loaders barely keep up, the slowest one, by however little, has all the waiting
for data. Only the workers' own times show whether it is really slower than the others.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from .. import patch_table as table
from .. import protocol
from ..context import Probe
from .cores import CoreTime

_GAP_SECONDS = 0.25  # from one timed batch of a worker to its next


class Fetches:
    """Hooks the fetcher that each worker makes, and reports for the process that trains."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._cores = CoreTime()
        self._began: float | None = None
        self._next_at = 0.0
        probe.patcher.wrap(table.NEW_FETCHER, after=self._made)

    def _made(self, _: Any, fetcher: Any) -> None:
        if sys.modules["torch.utils.data"].get_worker_info() is not None:
            self._probe.patcher.wrap(table.FETCH, self._fetching, self._fetched, on=fetcher)

    def _fetching(self, _: Any) -> None:
        now = time.monotonic()
        self._began = None
        if now >= self._next_at:
            self._began = now
            self._next_at = now + _GAP_SECONDS
            self._cores.since_last()

    def _fetched(self, *_: Any) -> None:
        if self._began is not None:
            times = (time.monotonic() - self._began, 0, 0, 0, 0, *self._cores.since_last())
            record = protocol.pack_step_time(os.getppid(), time.time(), *times, 0, protocol.FETCHED)
            self._probe.link.send_step(record)
