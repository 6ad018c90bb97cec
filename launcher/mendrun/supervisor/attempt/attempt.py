"""One attempt: from the launch until none of its processes is left."""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from mendrun.hardware.memory import oom_kills
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.starts import KnownSaves
from mendrun.monitor.workers import Worker
from mendrun.policy.units import duration_text
from mendrun.process.attempt_log import AttemptLog
from mendrun.process.launched_job import LaunchedJob
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Restart
from mendrun.supervisor import announce
from mendrun.supervisor.attempt.cluster_monitor import ClusterMonitor
from mendrun.supervisor.attempt.dispatch import Dispatcher
from mendrun.supervisor.attempt.forwarding import SignalForwarder
from mendrun.supervisor.attempt.rank_comparison import RankComparison
from mendrun.supervisor.attempt.requested_saves import RequestedSaves
from mendrun.supervisor.attempt.rescue_driver import AttemptRescue
from mendrun.supervisor.attempt.rescue_ranks import RescueRanks
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.attempt.status_file import StatusFile
from mendrun.supervisor.launch.next_plan import next_plan
from mendrun.supervisor.launch.plan import Plan
from mendrun.supervisor.outcome.resume_point import note_output_folders
from mendrun.supervisor.services import Services
from mendrun.text import display_path

_TICK = 0.1
_RESCUE_TICK = 0.005  # the other nodes' answers do not wake this loop
# The launcher's own report is worth a short wait, but not its 30 s of grace for stuck ranks.
_AFTER_DEATH = 2.0
_AFTER_EXCEPTION = 30.0
_LEFTOVER_SECONDS = 3.0
_MOST_NAMED = 5


def run_attempt(restart: Restart, services: Services) -> "Attempt":
    journal = services.journal
    announce.begin_attempt(journal, restart)
    plan = next_plan(restart, services)
    announce.permanent_changes(journal, plan.job, plan.launch)
    attempt = Attempt(plan, restart.state, services.standby.launch(plan), services)
    note_output_folders(restart.job, services)
    services.state_file.store(restart.job, restart.state)
    attempt.run()
    journal.attempt.ended = time.time()
    announce.kept_files(journal, services.checkpoints.kept.take_changed())
    return attempt


class Attempt:
    """Follows one launch until it is over, and ends its processes."""

    def __init__(
        self, plan: Plan, state: RunState, launched: LaunchedJob, services: Services
    ) -> None:
        self.plan, self.launched, self.tree, self._services = (
            plan,
            launched,
            launched.tree,
            services,
        )
        policy, checkpoints, journal = services.policy, services.checkpoints, services.journal
        path = journal.folder.log(len(journal.summary.attempts))
        self.log = AttemptLog(path, policy.logs.max_size, services.catalogue)
        self.monitor = Monitor(
            policy,
            plan.job,
            KnownSaves(
                checkpoints.saves,
                checkpoints.ledger.reads,
                checkpoints.past_paths,
                checkpoints.rescues.saves,
                checkpoints.trainings,
            ),
            time.time(),
            numbers_failed=state.numbers_failed,
            is_rehearsal=plan.is_rehearsal,
            observe=services.observe,
        )
        self.workers = self.monitor.workers
        self.saves = AttemptSaves(state, self.monitor, services)
        self.dispatcher = Dispatcher(plan, launched, self.log, self.monitor, self.saves, services)
        self.nodes = ClusterMonitor(plan, self.workers, self.saves, services)
        status = StatusFile(plan.job, self.monitor, self.saves, services)
        self.comparison = RankComparison(self.monitor, self.dispatcher, status, self.tree, services)
        self.connections = self.dispatcher.connections
        ranks = RescueRanks(self.workers, self.connections, launched)
        self.rescue = AttemptRescue(ranks, self.monitor, self.dispatcher, self.saves, services)
        self._requests = RequestedSaves(self.rescue, self.workers, self.saves, services)
        self.dispatcher.listeners.append(self.rescue.on_message)
        # A shell script may go on after a failed launch; a launcher never does.
        self._is_direct = plan.job.launch.launcher.starts_ranks
        self._forwarder = SignalForwarder(
            launched, self.connections, self.workers, self._is_direct, services
        )
        self.oom_kills_before = oom_kills()
        self.exit_status: int | None = None  # the command's, if it ended by itself
        self.monitoring_failed = False  # after an error of mendrun's own
        self.drilled = False

    @property
    def wants_relaunch(self) -> bool:
        """An investigation that has passed the failure would slow the rest of the run."""
        investigation = self.plan.job.investigation
        is_slow = investigation is not None and investigation.kind != "nonfinite"
        return is_slow and self.saves.made_progress

    def run(self) -> None:
        self.launched.relay.start(self.log.keep)
        try:
            self._follow()
            self._watch(self._rescue_at_end)
        except Exception as error:  # mendrun's own bug must never kill a job
            self._stop_monitoring(error)
            self._follow()
        finally:
            self.exit_status = self.tree.status
            self._watch(self.rescue.close)
            self.nodes.note_end(self.exit_status)
            self._end_processes()
            self.launched.close()
            self.log.close()
        self._watch(lambda: self.dispatcher.on_exit(self.exit_status))
        self._watch(self.comparison.on_exit)

    def _follow(self) -> None:
        while True:
            # First, so that the newest save is held before a signal's handler can harm it.
            self._poll()
            for number in self._services.signals.take():
                self._forwarder.forward(number, self._living_ranks)
            if self.rescue.is_busy:
                self._forwarder.restart_grace()
            if self._is_over():
                return self._poll()  # a process's last words come before its exit
            if not self.monitoring_failed and self._forwarder.ending_since is None:
                self._services.standby.poll(self.plan, self.workers)
                self._drill_if_due()
            self._wait()

    def _rescue_at_end(self) -> None:
        """The ranks that are left live on for as long as a rescue needs them."""
        if self.tree.status != 0 or self._living_ranks:
            self.rescue.at_end(self.nodes.was_halted)
            self.rescue.poll()
        while self.rescue.is_busy and not self.monitoring_failed:
            self._wait()
            self._poll()
            self._services.signals.take()  # they count, but must not reach a rank that saves

    def _poll(self) -> None:
        self.tree.poll()
        self._watch(self.dispatcher.poll)
        self._watch(self.rescue.poll)
        self._watch(self._requests.poll)
        self._watch(self.nodes.meet_other_tasks)
        self._watch(self.comparison.poll)

    def _watch(self, watch: Callable[[], None]) -> None:
        try:
            if not self.monitoring_failed:
                watch()
        except Exception as error:  # mendrun's own bug must never kill a job
            self._stop_monitoring(error)

    def _stop_monitoring(self, error: Exception) -> None:
        self.monitoring_failed = True
        with suppress(Exception):
            self.rescue.close()
        self.launched.drop_probes()
        self._services.standby.drop()
        self._services.checkpoints.release_all()
        self._services.journal.internal_error(error, "The job goes on, unwatched")

    def _wait(self) -> None:
        sources: list[Any] = [self._services.signals, self.launched.channel]
        sources += [] if self.tree.is_empty else [self.tree.socket]
        is_agreeing = self.rescue.is_active and self._services.cluster.rendezvous
        seconds = _RESCUE_TICK if is_agreeing else _TICK
        select.select([source for source in sources if source], [], [], seconds)

    @property
    def _living_ranks(self) -> list[Worker]:
        return [] if self.monitoring_failed else [w for w in self.workers.ranks if w.is_alive]

    def _drill_if_due(self) -> None:
        save, ranks = self.saves.newest_good, self.workers.living
        is_due = self.saves.state.drill and not (self.drilled or self._services.observe)
        if is_due and save and ranks:
            self.rescue.is_drill = True
            self.drilled, path = True, display_path(save.main.path)
            text = f"Drill: killing one rank, to prove a resume from {path}."
            self._services.journal.tell("drill", text)
            self.connections.signal(ranks[-1:], signal.SIGKILL)

    def _is_over(self) -> bool:
        living = self._living_ranks
        if self._forwarder.ending_since is not None:
            return self._forwarder.has_waited_enough(bool(living))
        if self.tree.status is not None:
            # Workers can outlive a launcher that was killed, or that put them in the background.
            return self.tree.status != 0 or not living or self.nodes.ends_attempt()
        if self.monitoring_failed or self._services.observe:
            return False
        has_lost_a_rank = any(map(self._is_lost, self.workers.ranks))
        if self.dispatcher.alarm or self.wants_relaunch or has_lost_a_rank:
            return True
        return self.nodes.ends_attempt()

    def _is_lost(self, rank: Worker) -> bool:
        if rank.status and rank.failed and self._is_direct:
            was_killed = rank.status < 0 and rank.status != -signal.SIGTERM
            return was_killed or time.time() > rank.gone_at + _AFTER_DEATH
        # Stuck on its way out; but at a terminal, it may be sitting in a debugger.
        is_stuck = rank.is_alive and time.time() > rank.crashed_at + _AFTER_EXCEPTION
        is_stuck = is_stuck and time.time() > self.rescue.ended_at + _AFTER_EXCEPTION
        is_stuck = is_stuck and not self.rescue.is_busy
        return is_stuck and not (os.isatty(0) or self.workers.driver_of(rank))

    def _end_processes(self) -> None:
        if self.tree.status == 0:
            self._wait_for_background()
        elif not self.monitoring_failed:
            self._cut_short()

    def _wait_for_background(self) -> None:
        """A copy or an upload that the command left running may be the job's whole result."""
        journal, limit = self._services.journal, self._services.policy.signals.background
        self._linger(min(_LEFTOVER_SECONDS, limit))
        is_unhurried = not (self._services.signals.first_ending or self.nodes.was_halted)
        if is_unhurried and limit > _LEFTOVER_SECONDS and (left := self._process_names()):
            text = f"The command has ended. Waiting up to {duration_text(limit)} for: {left}."
            journal.tell("background", text)
            self._linger(limit - _LEFTOVER_SECONDS)
        if left := self._process_names():
            journal.warn(
                f"Ended what the command had left running in the background: {left}. To give it"
                " more time, raise signals.background."
            )
            self.tree.signal_all(signal.SIGTERM)
            self._linger(_LEFTOVER_SECONDS)

    def _process_names(self) -> str:
        names = []
        for process in [] if self.tree.is_empty else self.tree.processes():
            with suppress(psutil.Error):
                names += [" ".join(process.cmdline()[:2])] if process.cmdline() else []
        return ", ".join(list(dict.fromkeys(names))[:_MOST_NAMED])

    def _cut_short(self) -> None:
        """No TERM for workers: a save in its handler could write NaN over a good checkpoint."""
        if self.dispatcher.alarm:
            self.connections.flush_output()
        ranks = [worker.os_pid for worker in self.workers.ranks]
        if not self._is_direct and self.tree.root not in ranks:  # let a shell script's traps run
            self.tree.signal_command(signal.SIGTERM, whole_group=False)
            self.connections.signal(self.workers.living, signal.SIGKILL)
            self._linger(0.5 if self.tree.status is None else 0, watching=False)
        if self.tree.is_empty:  # the guard is gone, perhaps before its work was done
            self.connections.signal(self.workers.all, signal.SIGKILL)

    def _linger(self, seconds: float, watching: bool = True) -> None:
        """Until the processes are gone, the time is up, or a new signal tells mendrun to end."""
        end, signals = time.monotonic() + seconds, self._services.signals
        endings = signals.endings
        while not self.tree.is_empty and time.monotonic() < end and signals.endings == endings:
            select.select([self.tree.socket], [], [], _TICK)
            self.tree.poll()
            if watching:
                self._poll()
