"""Looks after the training's files while the job's code runs again on the way to a snapshot."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mendrun.checkpoints.manager import CheckpointManager
from mendrun.monitor.workers import Worker
from mendrun.probe import protocol
from mendrun.probe.protocol import Message, Reply


class ResumeFiles:
    """A rank puts back what that code replaces. This does so for one that never gets that far."""

    def __init__(self, checkpoints: CheckpointManager, send: Callable[[Worker, Reply], None]):
        self._checkpoints = checkpoints
        self._send = send
        self._old: defaultdict[Worker, dict[str, BinaryIO]] = defaultdict(dict)

    def see(self, worker: Worker, message: Message) -> None:
        match message:
            case protocol.KeepFile(request, path):
                with suppress(OSError):
                    self._old[worker][path] = open(path, "rb")  # noqa: SIM115
                self._send(worker, Reply(request))
            case protocol.FilesPutBack():
                for old in self._old.pop(worker, {}).values():
                    old.close()
            case protocol.ListFiles(request, folder):
                self._send(worker, Reply(request, files=self._written_in(Path(folder))))

    def _written_in(self, folder: Path) -> tuple[str, ...]:
        ledger = self._checkpoints.ledger
        return tuple(str(path) for path in ledger.files_in(folder, nested=True))

    def on_exit(self, status: int | None) -> None:
        """A job that has succeeded without its snapshot has written its results."""
        for files in self._old.values():
            for path, old in files.items():
                with old, suppress(OSError):
                    if status != 0:
                        _put_back(old, Path(path))
        self._old.clear()


def _put_back(old: BinaryIO, path: Path) -> None:
    status = os.fstat(old.fileno())
    if path.exists() and os.path.samestat(status, path.stat()):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as new:
        shutil.copyfileobj(old, new)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
