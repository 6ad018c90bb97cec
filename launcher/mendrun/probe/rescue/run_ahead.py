"""Lets a rank save its last finished step, although its Python has gone on into the next.

An NCCL collective returns at once. So a loop with no sync queues its update behind an all-reduce
whose peer has died. The GPU's memory is then still that of the step before. The host's counters,
rates and callbacks are not, and are put back from here. A snapshot has its own copies of those.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import device
from ..training.trail import StepUnderWay
from .host_state import HostState

_POLL_SECONDS = 0.0002
_LEAST_SECONDS = 0.2
_OVERDUE_STEPS = 3


class QueuedUpdate(NamedTuple):
    """What is needed to go back to the step before it."""

    began: list[Any]  # events, which pass as the GPUs start on it
    step: Any  # the FinishedStep before it
    host: HostState
    under_way: StepUnderWay  # its own step, for the trail


class RunAhead:
    """Keeps the host to one update that the GPU has not begun, so that one record is enough."""

    def __init__(self, gpus: list[Any], while_waiting: Callable[[], object]) -> None:
        self._gpus = gpus
        self._while_waiting = while_waiting
        self._host: HostState | None = None  # at the last step's end
        self.queued: QueuedUpdate | None = None
        self._updated_at = time.monotonic()
        self._step_seconds = 0.0

    def after_step(self, host: HostState) -> None:
        self._host = host

    def wait(self) -> None:
        """Waits until the GPU has begun the queued update.

        It is no sync: that update and the passes after it are still queued when this returns.
        """
        queued = self.queued
        while queued and not device.is_capturing() and device.is_pending(queued.began):
            self._while_waiting()
            time.sleep(_POLL_SECONDS)

    def before_update(self, step: Any, under_way: Callable[[], StepUnderWay]) -> None:
        """Records the way back, and calls `under_way`, only if the update has to queue."""
        now = time.monotonic()
        host = self._host
        self._step_seconds = now - self._updated_at
        self._updated_at = now
        self.queued = None
        if host is not None and not (device.is_capturing() or device.is_idle(self._gpus)):
            self.queued = QueuedUpdate(device.record_events(self._gpus), step, host, under_way())

    def stuck_update(self, most_seconds: float) -> QueuedUpdate | None:
        """Waits until the queued update has begun, or is overdue."""
        queued = self.queued
        usual = max(_LEAST_SECONDS, _OVERDUE_STEPS * self._step_seconds)
        seconds = min(most_seconds, self._updated_at + usual - time.monotonic())
        if queued is None or device.have_passed(queued.began, max(seconds, _LEAST_SECONDS)):
            return None
        return queued if has_not_begun(queued) else None

    def let_go(self) -> None:
        """Drops the records at the loop's end, since they refer to its weights."""
        self._host = None
        if self.queued and not has_not_begun(self.queued):
            self.queued = None


def has_not_begun(update: QueuedUpdate) -> bool:
    return all(device.is_pending([event]) for event in update.began)
