"""Passes mendrun's signals on to the job, and gives it time to save after one that ends it."""

import math
import os
import signal
import time

from mendrun.checkpoints.manager import CheckpointManager
from mendrun.monitor.workers import Worker, Workers
from mendrun.policy.schema import Policy
from mendrun.probe.protocol import SignalSent
from mendrun.process.launched_job import LaunchedJob
from mendrun.process.signals import Signals
from mendrun.record.journal import Journal
from mendrun.rescue.support import rescue_signals
from mendrun.supervisor.attempt.connections import Connections
from mendrun.supervisor.attempt.interrupts import Interrupts

_GRACES_WHILE_SAVING = 10
_NOTICE_SECONDS = 3.0
_STILL_RUNNING = "The job is still running after Ctrl-C. Press Ctrl-C again to end it at once."


class SignalForwarder:
    """Gets each signal to the job's processes once."""

    def __init__(
        self,
        launched: LaunchedJob,
        connections: Connections,
        workers: Workers,
        is_direct: bool,
        *,
        policy: Policy,
        journal: Journal,
        checkpoints: CheckpointManager,
        signals: Signals,
    ) -> None:
        self._policy = policy
        self._journal = journal
        self._checkpoints = checkpoints
        self._signals = signals
        self._launched = launched
        self._tree = launched.tree
        self._connections = connections
        self._is_direct = is_direct
        self._interrupts = Interrupts(launched, connections, workers)
        self._endings: list[int] = []  # the ending signals that were passed on
        self._notice_at = math.inf
        self._reached_ranks = False
        self.ending_since: float | None = None

    def forward(self, number: int, ranks: list[Worker]) -> None:
        if number == signal.SIGINT and self._give_to_debugger():
            return
        if number in self._signals.ending and self._launched.channel:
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
        is_saved_for = number in rescue_signals(self._policy, self._signals.ending)
        for rank in ranks if is_saved_for else ():
            self._connections.send(rank, SignalSent(number))
        if number in self._signals.ending:
            self._note_ending(number, bool(ranks))

    def _give_to_debugger(self) -> bool:
        """Pass a Ctrl-C to the workers that are in a debugger, where it does not end the run."""
        self._interrupts.ask()
        # With no terminal, it was sent by someone who cannot use the debugger.
        debugged = self._interrupts.debugged if os.isatty(0) else []
        if debugged:
            self._signals.withdraw(signal.SIGINT)
            self._connections.signal(debugged, signal.SIGINT)
        return bool(debugged)

    def _note_ending(self, number: int, has_ranks: bool) -> None:
        self._endings.append(number)
        if self.ending_since is None:
            self.ending_since = time.monotonic()
            self._reached_ranks = has_ranks
            self._journal.event("signal", name=signal.Signals(number).name)
            if number == signal.SIGINT:
                self._notice_at = self.ending_since + _NOTICE_SECONDS

    def _deliver(self, number: int, ranks: list[Worker]) -> None:
        """Signal the workers directly: launchers die of USR1, and cut a save short after TERM."""
        self._connections.signal(ranks, number)
        is_wrapped = not self._is_direct and self._tree.root not in [w.os_pid for w in ranks]
        if not ranks:
            self._tree.signal_command(number)
        elif is_wrapped and number not in (signal.SIGUSR1, signal.SIGUSR2):
            self._tree.signal_command(number, whole_group=False)

    def restart_grace(self) -> None:
        """Count the grace from now, as while the ranks have put the signal off."""
        self.ending_since = self.ending_since and time.monotonic()

    def has_waited_enough(self, ranks_alive: bool) -> bool:
        assert self.ending_since is not None
        grace = self._policy.signals.grace
        if self._endings.count(signal.SIGINT) > 1:
            return True
        only_launcher_left = self._is_direct and self._reached_ranks
        if not ranks_alive and (self._tree.status is not None or only_launcher_left):
            return True
        if time.monotonic() > self._notice_at:
            self._notice_at = math.inf
            self._journal.tell("still_running", _STILL_RUNNING)
        if self._endings == [signal.SIGINT] and self._interrupts.is_handled:
            self.restart_grace()  # it begins when a worker fails, or with another signal
            return False
        if self._checkpoints.is_saving:
            grace *= _GRACES_WHILE_SAVING
        return time.monotonic() > self.ending_since + grace
