"""Keeps code that runs again in a resume from spoiling a file that the training had written.

Such code may save an untrained model as the best so far, or open its log anew. It may write as it
likes, and the old contents come back once the job is where it was.
"""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from ...context import Probe
from ...saves.ledger import detach
from .state.values import CannotSnapshot

_MOST_FILES = 256
_CLOCK_SECONDS = 0.02  # by which the time of a file may lag


class WrittenFiles:
    """Holds each such file open, and gives its path a new one for that code to write."""

    def __init__(self, probe: Probe, training_began: Callable[[], float]) -> None:
        self._probe = probe
        self._training_began = training_began
        self._launched = time.time()
        self._old: dict[str, BinaryIO] = {}
        probe.events.replacing_file.listen(self._keep)

    def _keep(self, path: str, is_truncated: bool) -> None:
        path = os.path.realpath(path)
        if path in self._old or len(self._old) >= _MOST_FILES or self._probe.link.is_forked:
            return
        with suppress(OSError, CannotSnapshot), self._probe.own_writes():
            status = os.stat(path)
            is_trainings = self._training_began() <= status.st_mtime < self._launched
            if stat.S_ISREG(status.st_mode) and status.st_size and is_trainings:
                self._old[path] = open(path, "rb")  # noqa: SIM115
                if is_truncated:
                    detach(path, status, truncating=True)

    def put_back_later(self, sources: dict[str, str]) -> None:
        """Has each of these files get its source's contents, if this launch has written it."""
        for path, source in sources.items():
            written = os.path.getmtime(path)
            is_copy = written == os.path.getmtime(source)
            if written >= self._launched - _CLOCK_SECONDS and not is_copy:
                self._old[path] = open(source, "rb")  # noqa: SIM115

    def put_back(self, open_files: list[Any]) -> None:
        """Writes into the same files, which the job may have open. It goes on at their ends."""
        self._probe.events.replacing_file.remove(self._keep)
        for file in open_files if self._old else ():
            with suppress(OSError, ValueError):
                file.flush()
        for path, old in self._old.items():
            status = os.fstat(old.fileno())
            with old, self._probe.own_writes(), open(path, "wb") as new:
                shutil.copyfileobj(old, new)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        for name in os.listdir("/proc/self/fd") if self._old else ():
            with suppress(OSError):
                if os.readlink(f"/proc/self/fd/{name}") in self._old and _is_for_writing(int(name)):
                    os.lseek(int(name), 0, os.SEEK_END)
        self._old = {}


def _is_for_writing(descriptor: int) -> bool:
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR))
