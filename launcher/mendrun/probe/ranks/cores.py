"""Reads how long the kernel has run a thread, and how long it has kept it waiting for a core."""

from __future__ import annotations

import os


class CoreTime:
    """For the thread that first asks."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._running = self._queued = 0
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._file = None

    def since_last(self) -> tuple[float, float]:
        """Returns the seconds queued, and those running.

        Both are 0 where the kernel does not count.
        """
        try:
            if self._file is None:
                self._file = -1
                self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            running, queued, _ = map(int, os.pread(self._file, 128, 0).split())
        except (OSError, ValueError):
            return 0.0, 0.0
        seconds = (queued - self._queued) / 1e9, (running - self._running) / 1e9
        self._running = running
        self._queued = queued
        return seconds
