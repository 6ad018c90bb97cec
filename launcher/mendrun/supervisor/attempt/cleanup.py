"""Ends the processes of an attempt that is over."""

import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from mendrun.monitor.workers import Workers
from mendrun.policy.units import duration_text
from mendrun.process.signals import Signals
from mendrun.process.tree import ProcessTree
from mendrun.record.journal import Journal
from mendrun.supervisor.attempt.connections import Connections

_TICK = 0.1
_LEFTOVER_SECONDS = 3.0
_MOST_NAMED = 5


class ProcessCleanup:
    """Waits for what a finished command has left running, or cuts a failed one short."""

    def __init__(
        self,
        tree: ProcessTree,
        connections: Connections,
        workers: Workers,
        *,
        background_seconds: float,
        journal: Journal,
        signals: Signals,
    ) -> None:
        self._tree = tree
        self._connections = connections
        self._workers = workers
        self._background_seconds = background_seconds
        self._journal = journal
        self._signals = signals

    def wait_for_background(self, was_halted: bool, poll: Callable[[], None]) -> None:
        """Give time to a copy or an upload, which may be the job's whole result."""
        limit = self._background_seconds
        self._linger(min(_LEFTOVER_SECONDS, limit), poll)
        is_unhurried = not (self._signals.first_ending or was_halted)
        if is_unhurried and limit > _LEFTOVER_SECONDS and (left := self._process_names()):
            text = f"The command has ended. Waiting up to {duration_text(limit)} for: {left}."
            self._journal.tell("background", text)
            self._linger(limit - _LEFTOVER_SECONDS, poll)
        if left := self._process_names():
            self._journal.warn(
                f"Ended what the command had left running in the background: {left}. To give it"
                " more time, raise signals.background."
            )
            self._tree.signal_all(signal.SIGTERM)
            self._linger(_LEFTOVER_SECONDS, poll)

    def cut_short(self, has_alarm: bool, is_direct: bool) -> None:
        """Send workers no TERM: a save in its handler could write NaN over a good checkpoint."""
        if has_alarm:
            self._connections.flush_output()
        ranks = [worker.os_pid for worker in self._workers.ranks]
        if not is_direct and self._tree.root not in ranks:  # let a shell script's traps run
            self._tree.signal_command(signal.SIGTERM, whole_group=False)
            self._connections.signal(self._workers.living, signal.SIGKILL)
            self._linger(0.5 if self._tree.status is None else 0)
        if self._tree.is_empty:  # the guard is gone, perhaps before its work was done
            self._connections.signal(self._workers.all, signal.SIGKILL)

    def _process_names(self) -> str:
        names = []
        for process in [] if self._tree.is_empty else self._tree.processes():
            with suppress(psutil.Error):
                names += [" ".join(process.cmdline()[:2])] if process.cmdline() else []
        return ", ".join(list(dict.fromkeys(names))[:_MOST_NAMED])

    def _linger(self, seconds: float, poll: Callable[[], None] | None = None) -> None:
        """Wait until the processes are gone, the time is up, or a new signal ends mendrun."""
        end = time.monotonic() + seconds
        tree = self._tree
        endings = self._signals.endings
        while not tree.is_empty and time.monotonic() < end and self._signals.endings == endings:
            select.select([tree.socket], [], [], _TICK)
            tree.poll()
            if poll:
                poll()
