"""Drops the lines that a pass's opening code appends to a log again, on the way to a snapshot.

The log has them already, and the new ones come of weights that are not restored yet. Cutting the
file back instead could remove another process's lines.
"""

from __future__ import annotations

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ...context import Probe


class RepeatedAppends:
    """While it is on, a descriptor that appends to a log leads to a file in memory."""

    def __init__(self, probe: Probe, is_log: Callable[[str], bool]) -> None:
        """`is_log` tells whether a file has the training's lines."""
        self._is_log = is_log
        self._logs: set[str] = set()
        self._sinks: dict[int, tuple[str, os.stat_result]] = {}  # by the descriptor
        self._open: Any = None  # the real one, while this is on
        self._wrapper: Any = None
        self._appending = probe.events.appending
        self._appending.listen(self._note)
        os.register_at_fork(after_in_child=self.stop)  # a loader's worker lives on

    def _note(self, path: str) -> None:
        if self._is_log(path := os.path.realpath(path)):
            self._logs.add(path)

    def start(self) -> None:
        real = self._open = builtins.open

        def open_muted(*args: Any, **kwargs: Any) -> Any:
            file = real(*args, **kwargs)
            if self._open and self._logs:
                self._mute(file.fileno())
            return file

        if real is io.open:  # or the job has put its own in its place
            builtins.open = io.open = self._wrapper = open_muted
        for descriptor in descriptors() if self._logs else ():
            self._mute(descriptor)

    def _mute(self, descriptor: int) -> None:
        path = path_of(descriptor)
        if path in self._logs and _only_appends(descriptor) and self._is_log(path):
            sink = os.memfd_create("repeated lines")
            self._sinks[descriptor] = (path, os.fstat(sink))
            _point(descriptor, sink)

    def stop(self) -> None:
        for names in (vars(builtins), vars(io)):
            if names["open"] is self._wrapper:
                names["open"] = self._open
        self._open = None
        for descriptor, (path, sink) in self._sinks.items():
            with suppress(OSError):  # the job has closed it
                if os.path.samestat(sink, os.fstat(descriptor)):
                    _point(descriptor, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666))
                    os.lseek(descriptor, 0, os.SEEK_END)
        self._sinks = {}

    def end(self) -> None:
        self.stop()
        self._appending.remove(self._note)


def descriptors() -> Iterator[int]:
    return map(int, os.listdir("/proc/self/fd"))


def path_of(descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def flags_of(descriptor: int) -> int:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def _only_appends(descriptor: int) -> bool:
    wanted = os.O_WRONLY | os.O_APPEND
    return flags_of(descriptor) & wanted == wanted


def _point(descriptor: int, other: int) -> None:
    os.dup2(other, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(other)
