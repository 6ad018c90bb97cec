"""Verifies checkpoints in a helper process, so that the supervisor stays small and responsive.

The helper reads one JSON request a line. It answers with lines of progress, then one verdict.
"""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from queue import SimpleQueue

from mendrun.checkpoints.verdict import State, Verdict
from mendrun.interfaces import HelperProcess, StartHelper

_PROGRESS_SECONDS = 0.1
_PAUSE_SECONDS = 0.02
_HURRY = signal.SIGURG  # ignored by a helper that has no handler yet


@dataclass(frozen=True)
class _Question:
    """A checkpoint that waits for its verdict."""

    path: Path
    only: list[str] | None
    unread: list[str]
    is_urgent: bool
    verdict: Future[Verdict]


class Verifier:
    """Verifies one checkpoint at a time, in a helper that starts when it is first needed.

    With `partial`, a folder's other files may be on other nodes' disks. One that only lacks files
    is then judged by those that it has, and `Verdict.lacks` names one that it does not.

    It reads `rate` bytes a second at most, until it is told to hurry.
    """

    def __init__(self, start_helper: StartHelper, partial: bool = False, rate: int = 0) -> None:
        self.progress = (0, 0)  # bytes done and their total, of the checkpoint in hand
        self._requests: SimpleQueue[_Question | None] = SimpleQueue()
        self._start_helper = start_helper
        self.partial = partial
        self._rate = rate
        self._is_hurried = False
        self._helper: HelperProcess | None = None
        self._lock = threading.Lock()
        self._closed = False
        # A daemon, unlike an executor's thread, never holds up the supervisor's exit.
        self._thread = threading.Thread(target=self._work, name="verifier", daemon=True)

    @property
    def pid(self) -> int | None:
        helper = self._helper
        return helper.pid if helper else None

    def hurry(self, is_hurried: bool = True) -> None:
        """Read at full speed, since no job is running that this could slow."""
        self._is_hurried = is_hurried
        if is_hurried and (pid := self.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, _HURRY)

    def start(self) -> None:
        """Have the helper ready for a checkpoint that will be needed at once."""
        self.submit(Path(os.devnull))

    def submit(
        self,
        path: Path,
        only: Collection[str] | None = None,
        unread: Collection[str] = (),
        is_urgent: bool = False,
    ) -> Future[Verdict]:
        """For a folder, `only` has the relative names of the files that count as being in it.

        Those in `unread` are taken to be sound, since other nodes read them. One that
        `is_urgent` is read at full speed.
        """
        future: Future[Verdict] = Future()
        with self._lock:
            if self._closed:
                future.set_result(_unverified(path))
                return future
            names = None if only is None else [*only]
            self._requests.put(_Question(path.absolute(), names, [*unread], is_urgent, future))
            if self._thread.ident is None:
                self._thread.start()
        return future

    def close(self) -> None:
        """Ends the helper at once. What was not yet verified gets "cannot verify"."""
        with self._lock:
            self._closed = True
            self._requests.put(None)
        self._end_helper()
        if self._thread.ident not in (None, threading.get_ident()):
            self._thread.join(timeout=2)

    def _work(self) -> None:
        while question := self._requests.get():
            if question.verdict.set_running_or_notify_cancel():
                verdict = self._ask(question)
                self.progress = (0, 0)
                question.verdict.set_result(verdict)

    def _ask(self, question: _Question) -> Verdict:
        path = question.path
        rate = 0 if self._is_hurried or question.is_urgent else self._rate
        with suppress(OSError):  # the helper could not start
            if helper := self._running_helper():
                helper.send(
                    json.dumps([str(path), question.only, question.unread, self.partial, rate])
                )
                while line := helper.receive():
                    message = json.loads(line)
                    if isinstance(message, dict):
                        return Verdict(**{**message, "state": State(message["state"])})
                    self.progress = (message[0], message[1])
        self._end_helper()
        return _unverified(path)

    def _running_helper(self) -> HelperProcess | None:
        """Return the helper, and start it if need be. None means that this is closed."""
        if (helper := self._helper) and not helper.is_running:
            self._end_helper()
        with self._lock:
            if not (self._helper or self._closed):
                self._helper = self._start_helper(_serve)
            return None if self._closed else self._helper

    def _end_helper(self) -> None:
        with self._lock:
            helper = self._helper
            self._helper = None
        if helper:
            helper.close()


def _unverified(path: Path) -> Verdict:
    return Verdict(State.UNKNOWN, f"the verifier ended before it had read {path.name}")


def _serve(requests: Iterator[str], answer: Callable[[str], None]) -> None:
    """Verify what the supervisor asks for, in the helper process."""
    os.nice(10)
    from mendrun.checkpoints.formats.sharing import Remembered, Share
    from mendrun.checkpoints.verifying.verify import verify  # brings numpy with it

    reported = 0.0
    began = 0.0
    rate = 0.0
    remembered: Remembered = {}

    def hurry(*_: object) -> None:
        nonlocal rate
        rate = 0.0

    def report(done: int, total: int) -> None:
        nonlocal reported
        while (limit := rate) and done < total and time.monotonic() < began + done / limit:
            time.sleep(_PAUSE_SECONDS)
        if done == 0 or time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            answer(json.dumps([done, total]))

    signal.signal(_HURRY, hurry)
    for request in requests:
        (path, only, unread, partial, rate) = json.loads(request)
        began = time.monotonic()
        share = Share([Path(path, name) for name in unread], remembered if partial else None)
        answer(json.dumps(asdict(verify(Path(path), report, only, partial, share))))
