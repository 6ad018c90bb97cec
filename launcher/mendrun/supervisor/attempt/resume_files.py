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
        self._old: defaultdict[Worker, dict[Path, BinaryIO]] = defaultdict(dict)
        self._of_job: set[Path] = set()  # those that the ledger had, before any was removed

    def see(self, worker: Worker, message: Message) -> None:
        match message:
            case protocol.KeepFile(request, path):
                self._keep(worker, Path(path))
                self._send(worker, Reply(request))
            case protocol.FilesPutBack():
                self._release(worker)
            case protocol.ListFiles(request, folder):
                files = self._checkpoints.ledger.files_in(Path(folder), nested=True)
                self._send(worker, Reply(request, files=tuple(map(str, files))))

    def _keep(self, worker: Worker, path: Path) -> None:
        with suppress(OSError):
            self._old[worker][path] = path.open("rb")
        if self._checkpoints.ledger.wrote(path):
            self._of_job.add(path)

    def _release(self, worker: Worker) -> None:
        self._checkpoints.read_ledger()
        for path, old in self._old.pop(worker, {}).items():
            old.close()
            if path in self._of_job:
                self._checkpoints.ledger.note_put_back(path)

    def on_exit(self, status: int | None) -> None:
        """A job that has succeeded without its snapshot has written its results."""
        for worker, files in list(self._old.items()):
            for path, old in files.items() if status != 0 else ():
                with suppress(OSError):
                    _put_back(old, path)
            self._release(worker)


def _put_back(old: BinaryIO, path: Path) -> None:
    status = os.fstat(old.fileno())
    if path.exists() and os.path.samestat(status, path.stat()):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as new:
        shutil.copyfileobj(old, new)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
