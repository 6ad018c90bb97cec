"""Puts off a signal that would end the rank with nothing saved, until the rescue is over."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..loops.training_loop import TrainingLoop
from ..protocol import GotSignal

_LIBC = ctypes.CDLL(None)
_Action = ctypes.c_void_p * 64  # a `struct sigaction`, which begins with the handler


class DeferredSignals:
    """Stands in for the handlers that save nothing. A job with a handler of its own keeps it."""

    def __init__(self, probe: Probe, loop: TrainingLoop) -> None:
        self._probe = probe
        self._previous: dict[int, Any] = {}
        self._actions: dict[int, Any] = {}  # as the kernel had them, where Python had no handler
        self._received: list[int] = []
        self._is_due = False
        self._delivered = 0
        is_main = threading.current_thread() is threading.main_thread()
        for number in (probe.orders.rescue_signals or ()) if is_main else ():
            handler = signal.getsignal(number)
            if handler in (signal.SIG_DFL, None) and _only_ends(number, action := _action(number)):
                self._actions[number] = action
            if number in self._actions or loop.only_exits_on(handler):
                self._previous[number] = signal.signal(number, self._receive) or signal.SIG_DFL
        probe.events.forked.listen(self._restore)
        self._unhook = _spare_loader_workers(probe, set(self._previous))

    def _is_installed(self, number: int) -> bool:
        return bool(signal.getsignal(number) == self._receive)

    def _receive(self, number: int, frame: Any) -> Any:
        previous = self._previous[number]
        if not self._is_installed(number):  # the job's later handler calls the one before it
            return previous(number, frame) if callable(previous) else None
        self.note(number)
        if self._is_due or self._probe.link.socket is None:
            self._put_back(number)
            return previous(number, frame) if callable(previous) else os.kill(os.getpid(), number)
        return None

    def note(self, number: int) -> None:
        """Notes a signal, from its handler or from the supervisor's word that it is on its way."""
        if self._is_installed(number) and not self._is_due and number not in self._received:
            self._received.append(number)
            self._probe.link.send(GotSignal(number))

    def postpone(self, handlers: dict[int, Any]) -> None:
        """Takes out the handlers that would replace these.

        A framework is about to put these back. Those taken out here are put back by `close`.
        """
        for number in filter(self._is_installed, self._previous):
            if handlers.get(number) not in (None, self._receive):
                self._previous[number] = handlers.pop(number)

    @property
    def is_waiting(self) -> bool:
        return bool(self._received)

    @property
    def hidden(self) -> tuple[int, ...]:
        """Those that have not reached the job's own code, whether or not they have come."""
        return () if self._is_due else tuple(filter(self._is_installed, self._previous))

    def deliver(self, is_stuck: bool) -> None:
        """Lets the signal take effect, from any thread, since a stuck one would run no handler."""
        received = self._received[:1]
        self._received = []
        for number in received:
            self._is_due = True
            self._delivered = number
            is_default = self._previous[number] == signal.SIG_DFL
            if self._is_installed(number) and (is_stuck or is_default):
                # Python lets only its main thread do this.
                action = self._actions.get(number) if is_default else None
                _LIBC.sigaction(number, action or _Action(), None)
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def note_quiet_exit(self) -> None:
        """Has a process that a signal has cut short end by that signal. Lightning would exit 0."""

        def end(number: int = self._delivered) -> None:
            _LIBC.signal(number, None)
            os.kill(os.getpid(), number)

        if self._delivered:
            self._probe.events.exit.listen(end)

    def close(self) -> None:
        self._probe.events.forked.remove(self._restore)
        self._unhook()
        if threading.current_thread() is threading.main_thread():
            self._restore()
        for number in self._received[:1]:
            os.kill(os.getpid(), number)

    def _restore(self) -> None:
        for number in filter(self._is_installed, self._previous):
            self._put_back(number)

    def _put_back(self, number: int) -> None:
        signal.signal(number, self._previous[number])
        if self._previous[number] == signal.SIG_DFL and number in self._actions:
            _LIBC.sigaction(number, self._actions[number], None)


def _action(number: int) -> Any:
    action = _Action()
    _LIBC.sigaction(number, None, action)
    return action


def _only_ends(number: int, action: Any) -> bool:
    """Tells whether the signal has no handler, or one that a compiled library cleans up in.

    LLVM and libfabric install those as MPI starts. One inside Python itself is faulthandler's.
    """
    handler = action[0]
    if not handler:
        return True
    python = _library_of(ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value)
    return number in (signal.SIGTERM, signal.SIGHUP) and _library_of(handler) not in (None, python)


def _library_of(address: int | None) -> int | None:
    info = (ctypes.c_void_p * 4)()  # a `Dl_info`, whose second field is the library's address
    return info[1] if _LIBC.dladdr(ctypes.c_void_p(address), info) else None


def _spare_loader_workers(probe: Probe, numbers: set[int]) -> Any:
    """Has the loaders' workers take these signals only from their rank.

    Slurm signals every process, and a loader's dead worker ends its rank. Returns an undo.
    """

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo(numbers).si_pid != os.getppid():
            pass
        os._exit(0)

    def in_worker(*_: Any) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=obey_only_the_rank, daemon=True).start()

    if not (numbers and "SLURM_JOB_ID" in os.environ):
        return lambda: None
    return probe.patcher.wrap(table.WORKER_SIGNALS, after=in_worker)
