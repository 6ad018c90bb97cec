"""Finds out what a Ctrl-C means to the job's processes."""

import os
import time
from contextlib import suppress
from itertools import product

from mendrun.monitor.workers import Worker, Workers
from mendrun.probe import protocol
from mendrun.process.launched_job import LaunchedJob
from mendrun.supervisor.attempt.connections import Connections

_ANSWER_SECONDS = 0.3
_ANSWERS = (protocol.IN_DEBUGGER, protocol.IN_SCRIPT)


class Interrupts:
    """Asks the workers before each Ctrl-C is passed on, and follows what they do with it."""

    def __init__(self, launched: LaunchedJob, connections: Connections, workers: Workers) -> None:
        self._folder = launched.channel.folder if launched.channel else ""
        self._connections = connections
        self._workers = workers
        self._asked: list[Worker] = []

    def ask(self) -> None:
        """Wait briefly for the answers. A worker in compiled code gives its own later."""
        self._asked = self._workers.living
        for worker, answer in product(self._asked, _ANSWERS):
            with suppress(OSError):
                os.unlink(self._file_of(worker, answer))
        self._connections.signal(self._asked, protocol.INTERRUPT_QUESTION)
        end = time.monotonic() + _ANSWER_SECONDS
        while not all(map(self._answer_of, self._asked)) and time.monotonic() < end:
            time.sleep(0.005)

    @property
    def debugged(self) -> list[Worker]:
        return [each for each in self._asked if self._answer_of(each) == protocol.IN_DEBUGGER]

    @property
    def is_handled(self) -> bool:
        """Say whether the script has seen the signal, and none of its workers has failed since."""
        has_failed = any(each.failed or each.died_unseen for each in self._asked)
        # One that leaves its process group with the exception may be stuck there.
        active = [each for each in self._running or self._asked if not each.leaves_with]
        return not has_failed and any(map(self._answer_of, active))

    @property
    def _running(self) -> list[Worker]:
        return [worker for worker in self._asked if worker.is_alive]

    def _answer_of(self, worker: Worker) -> str:
        return next((each for each in _ANSWERS if os.path.exists(self._file_of(worker, each))), "")

    def _file_of(self, worker: Worker, answer: str) -> str:
        return protocol.interrupt_file(self._folder, worker.hello.pid, answer)
