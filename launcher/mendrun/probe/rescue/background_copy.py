"""Finishes a timed snapshot in another thread, during the next forward and backward passes.

Those leave the weights and the optimizer's state alone in most jobs. The next update waits for the
copy. If the job changes them before that, the snapshot is void, and later ones are copied at once.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from .. import capabilities as can
from .. import patch_table as table
from ..context import Probe
from ..protocol import CHANGED_MEANWHILE, Rescued

_LEAST_COST = 0.08  # of the thread's time; so it is at work for a tenth of the job's at most


class UnfinishedSnapshot(Protocol):
    """What is left to do of a snapshot. `quick_save.py` makes these."""

    def copy(self) -> None: ...
    def is_intact(self) -> bool: ...
    def close(self) -> None: ...


class BackgroundCopy:
    """Serves one rescuer, one snapshot at a time."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        events = probe.events
        self._updates: list[Any] = [
            events.about_to_update,
            events.changing_weights,
            events.updating,
        ]
        self._has_failed = False
        self._pending: UnfinishedSnapshot | None = None
        self._thread: threading.Thread | None = None
        self._copied = threading.Event()
        self._wait_began: float | None = None
        self._unhook: Callable[[], None] = lambda: None

    @property
    def is_usable(self) -> bool:
        return not self._has_failed and self._probe.patcher.is_on(can.BACKGROUND_COPY)

    def take(self, pending: UnfinishedSnapshot) -> None:
        self._pending = pending

    def answer_when_done(self, answer: Rescued) -> None:
        if self._pending is None or answer.problem:
            self._close_pending()
            return self._probe.link.send(answer)
        self._copied.clear()
        self._wait_began = None
        thread = threading.Thread(target=self._run, args=(answer,), daemon=True)
        thread.start()
        self._thread = thread
        for event in self._updates:
            event.listen(self._wait_for_copy, first=True)  # a survivor can still save meanwhile
        self._probe.events.forked.listen(self._leave_to_parent)
        # Another thread's use of CUDA would make the capture fail.
        self._unhook = self._probe.patcher.wrap(table.CAPTURE_GRAPH, before=self._wait_for_copy)
        return None

    def finish(self) -> None:
        """Waits until the last snapshot has had its answer."""
        if self._thread:
            self._wait_for_copy()
            self._thread.join()
            self._thread = None
            self._unhook()
            self._probe.events.forked.remove(self._leave_to_parent)

    def _wait_for_copy(self, *_: Any) -> None:
        self._wait_began = self._wait_began or time.monotonic()
        self._copied.wait()
        for event in self._updates:
            event.remove(self._wait_for_copy)

    def _leave_to_parent(self) -> None:
        """A loader's worker would keep the snapshot's memory for as long as it lives."""
        self._copied = threading.Event()
        self._copied.set()
        self._close_pending()

    def _close_pending(self) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            pending.close()

    def _run(self, answer: Rescued) -> None:
        began = time.monotonic()
        try:
            assert self._pending
            self._pending.copy()
            waited = time.monotonic() - (self._wait_began or time.monotonic())
            self._copied.set()
            self._has_failed = not self._pending.is_intact()
        except Exception:  # torch raises all kinds for a tensor that was freed
            self._has_failed = True
        self._copied.set()
        self._close_pending()
        if self._has_failed:
            return self._probe.link.send(Rescued(answer.id, problem=CHANGED_MEANWHILE))
        seconds = cost(answer.seconds + waited, time.monotonic() - began, time.thread_time())
        return self._probe.link.send(answer._replace(seconds=seconds))


def cost(paused: float, elapsed: float, computed: float) -> float:
    """Says how many seconds a snapshot took from the job.

    A thread that had to wait for a core has kept the job's threads waiting about as long.
    """
    return max(paused + min(computed, max(0.0, elapsed - computed)), _LEAST_COST * elapsed)
