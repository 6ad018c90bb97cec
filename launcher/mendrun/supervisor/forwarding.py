"""Passes mendrun's signals on to the job, and gives it time to save after one that ends it."""

import os
import signal
import time

from mendrun.monitor.workers import Worker
from mendrun.process.launched_job import LaunchedJob
from mendrun.supervisor.connections import Connections
from mendrun.supervisor.services import Services

_GRACES_WHILE_SAVING = 10


class SignalForwarder:
    """Gets each signal to the job's processes once."""

    def __init__(
        self, launched: LaunchedJob, connections: Connections, is_direct: bool, services: Services
    ) -> None:
        self._launched, self._tree, self._connections = launched, launched.tree, connections
        self._is_direct, self._services = is_direct, services
        self._reached_ranks = False
        self.ending_since: float | None = None

    def forward(self, number: int, ranks: list[Worker]) -> None:
        if number in self._services.signals.ending and self._launched.channel:
            self._launched.channel.note_ending()
        if number == signal.SIGWINCH:
            self._launched.relay.copy_window_size()
            self._tree.signal_all(number)
        elif number == signal.SIGTSTP:
            self._tree.signal_all(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._tree.signal_all(signal.SIGCONT)
        elif not self._tree.got_from_slurm(number):
            self._deliver(number, ranks)
        if number in self._services.signals.ending and self.ending_since is None:
            self.ending_since, self._reached_ranks = time.monotonic(), bool(ranks)
            self._services.journal.event("signal", name=signal.Signals(number).name)

    def _deliver(self, number: int, ranks: list[Worker]) -> None:
        """Straight to the workers: launchers die of USR1, and cut a save short after TERM."""
        self._connections.signal(ranks, number)
        is_wrapped = not self._is_direct and self._tree.root not in [w.os_pid for w in ranks]
        if not ranks:
            self._tree.signal_command(number)
        elif is_wrapped and number not in (signal.SIGUSR1, signal.SIGUSR2):
            self._tree.signal_command(number, whole_group=False)

    def restart_grace(self) -> None:
        """The ranks have put the signal off, so their handlers have had no time yet."""
        self.ending_since = self.ending_since and time.monotonic()

    def has_waited_enough(self, ranks_alive: bool) -> bool:
        assert self.ending_since is not None
        signals, grace = self._services.signals, self._services.policy.signals.grace
        if signals.endings > 1 and signals.first_ending == signal.SIGINT:
            return True
        only_launcher_left = self._is_direct and self._reached_ranks
        if not ranks_alive and (self._tree.status is not None or only_launcher_left):
            return True
        if self._services.tracker.is_saving:
            grace *= _GRACES_WHILE_SAVING
        return time.monotonic() > self.ending_since + grace
