"""Keeps code that runs again in a resume from spoiling a file that the training had written.

Such code may save an untrained model as the best so far, open its log anew, or clear its folder. It
may do as it likes, and the old contents come back once the job is where it was. The supervisor
holds them too, in case it never gets there.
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
from ...events import Subscriptions
from ...protocol import FilesPutBack, KeepFile, ListFiles, has_tensor_suffix
from ...saves.ledger import detach
from .repeated_appends import RepeatedAppends, descriptors, flags_of, path_of
from .state.values import CannotSnapshot

_MOST_FILES = 256
_WAIT_SECONDS = 30.0
_CLOCK_SECONDS = 0.02  # by which the time of a file may lag


class WrittenFiles:
    """Holds each such file open, and gives its path a new one for that code to write."""

    def __init__(self, probe: Probe, training_began: Callable[[], float]) -> None:
        self._probe = probe
        self._training_began = training_began
        self._launched = time.time()
        self._old: dict[str, BinaryIO] = {}
        self._may_stay_away: set[str] = set()  # removed by name, as a lock or a request is
        self._listeners = Subscriptions()
        self._listeners.add(probe.events.replacing_file, self._keep)
        self._listeners.add(probe.events.removing, self._keep_removed)
        self._listeners.start()
        self.appends = RepeatedAppends(probe, self._has_trainings_lines)

    def _has_trainings_lines(self, path: str) -> bool:
        with suppress(OSError, CannotSnapshot):
            is_trainings = os.path.isfile(path) and os.path.getmtime(path) >= self._training_began()
            return is_trainings and path not in self._old
        return False

    def _keep_removed(self, path: str) -> None:
        if os.path.islink(path) or self._probe.link.is_forked:
            return
        if not os.path.isdir(path):
            if not (has_tensor_suffix(path) or os.path.realpath(path) in self._old):
                self._may_stay_away.add(os.path.realpath(path))
            self._keep(path, False)
            return
        files = [each for each in files_of_job(self._probe, path) if not os.path.islink(each)]
        for each in sorted(files, key=has_tensor_suffix, reverse=True):
            self._keep(each, False)

    def _keep(self, path: str, is_truncated: bool) -> None:
        path = os.path.realpath(path)
        if path in self._old or len(self._old) >= _MOST_FILES or self._probe.link.is_forked:
            return
        with suppress(OSError, CannotSnapshot), self._probe.own_writes():
            status = os.stat(path)
            is_trainings = self._training_began() <= status.st_mtime < self._launched
            if stat.S_ISREG(status.st_mode) and status.st_size and is_trainings:
                self._old[path] = open(path, "rb")  # noqa: SIM115
                link = self._probe.link
                link.send(KeepFile(request := link.new_id(), path))
                link.wait_for_reply(request, _WAIT_SECONDS)
                if is_truncated:
                    detach(path, status, truncating=True)

    def put_back_later(self, path: str, source: str) -> None:
        """Has the file get the source's contents, if this launch has written it."""
        written = os.path.getmtime(path)
        if written >= self._launched - _CLOCK_SECONDS and written != os.path.getmtime(source):
            self._old[os.path.realpath(path)] = open(source, "rb")  # noqa: SIM115

    def put_back(self, open_files: list[Any]) -> None:
        """Writes into the same files, which the job may have open. It goes on at their ends."""
        self._listeners.stop()
        self.appends.end()
        for file in open_files if self._old else ():
            with suppress(OSError, ValueError):
                file.flush()
        for path, old in self._old.items():
            with old, self._probe.own_writes():
                if path not in self._may_stay_away or os.path.exists(path):
                    _write_back(old, path)
        for each in descriptors() if self._old else ():
            if path_of(each) in self._old and flags_of(each) & (os.O_WRONLY | os.O_RDWR):
                os.lseek(each, 0, os.SEEK_END)
        if self._old:
            self._probe.link.send(FilesPutBack())
        self._old = {}


def files_of_job(probe: Probe, folder: str) -> tuple[str, ...]:
    """Lists those in the folder and below it that the ledger has."""
    probe.link.send(ListFiles(request := probe.link.new_id(), folder))
    reply = probe.link.wait_for_reply(request, _WAIT_SECONDS)
    return reply.files if reply else ()


def _write_back(old: BinaryIO, path: str) -> None:
    status = os.fstat(old.fileno())
    if os.path.exists(path) and os.path.samestat(status, os.stat(path)):
        return  # the job has failed to replace it
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as new:
        shutil.copyfileobj(old, new)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
