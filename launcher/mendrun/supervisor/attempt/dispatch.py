"""Gives the probes' messages to the monitor, and does what the monitor asks."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.outages import passing_over_outages
from mendrun.checkpoints.restore import hand_over
from mendrun.diagnosis.catalogue import Catalogue
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.hardware.memory import return_freed_memory
from mendrun.job.settings import show
from mendrun.monitor import actions
from mendrun.monitor.actions import Action, Usage
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.starts import RESUME_FAILED
from mendrun.monitor.workers import Worker
from mendrun.probe import protocol
from mendrun.probe.protocol import Changed, Message, Reply, Step
from mendrun.process.attempt_log import AttemptLog
from mendrun.process.launched_job import LaunchedJob
from mendrun.process.signals import Signals
from mendrun.record.journal import Journal
from mendrun.supervisor import announce
from mendrun.supervisor.attempt.connections import Connections
from mendrun.supervisor.attempt.crash_stacks import CrashStacks
from mendrun.supervisor.attempt.learn import learn
from mendrun.supervisor.attempt.resume_files import ResumeFiles
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.attempt.usage import has_unprobed_python, is_stale_lock, measure
from mendrun.supervisor.launch.plan import Plan
from mendrun.supervisor.launch.sources import note_sources
from mendrun.supervisor.launch.tracker_runs import TrackerRuns
from mendrun.supervisor.nodes import Nodes
from mendrun.supervisor.outcome.resume_point import note_output_folders
from mendrun.supervisor.setup_history import SetupHistory

UNPROBED = (
    "The probe does not reach the job, so mendrun sees only its log and its exit code. Install"
    " mendrun in the job's own Python environment, or keep the old value where a script sets"
    " PYTHONPATH (PYTHONPATH=mine:$PYTHONPATH). Do not clear the variables, or start Python"
    " with -S."
)
_TICK_SECONDS = 0.05
_RECORD_SECONDS = 5.0


class Dispatcher:
    """Stands between the running job and the pure monitor."""

    def __init__(
        self,
        plan: Plan,
        launched: LaunchedJob,
        log: AttemptLog,
        monitor: Monitor,
        saves: AttemptSaves,
        *,
        journal: Journal,
        checkpoints: CheckpointManager,
        nodes: Nodes,
        signals: Signals,
        catalogue: Callable[[], Catalogue],
        history: SetupHistory,
        observe: bool,
    ) -> None:
        self._journal = journal
        self._checkpoints = checkpoints
        self._nodes = nodes
        self._signals = signals
        self._catalogue = catalogue
        self._history = history
        self._observe = observe
        self._plan = plan
        self._launched = launched
        self._log = log
        self._monitor = monitor
        self._saves = saves
        self._workers = monitor.workers
        self.connections = Connections(launched, monitor.workers)
        self._crash_stacks = CrashStacks(launched, self.connections)
        self._tracker_runs = TrackerRuns(self._journal, plan.basic_orders.tracker_runs)
        self._resume_files = ResumeFiles(checkpoints, self.connections.send)
        self.alarm: Diagnosis | None = None
        # These get all messages but steps.
        self.listeners: list[Callable[[Worker, Message], None]] = [self._resume_files.see]
        self._has_stored_job = False
        self._sources: protocol.Sources | None = None  # until they are noted
        self._next_tick = 0.0
        self._next_record = 0.0

    def poll(self) -> None:
        self._checkpoints.trainings.interrupted_by = self._signals.first_ending
        for worker, message, when in self.connections.read():
            with passing_over_outages():
                self._receive(worker, message, when)
        if time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + _TICK_SECONDS
            for save in self._saves.poll():
                self.perform(self._monitor.check.on_good_save(save))
            self._note_sources()
            self._crash_stacks.poll()
            self.perform(self._monitor.on_tick(self._usage(), time.time()))
        if time.monotonic() >= self._next_record:
            self.record()
            return_freed_memory()

    def on_exit(self, status: int | None) -> None:
        """Judge what is left to judge, now that every process has ended."""
        self._crash_stacks.close()
        self._resume_files.on_exit(status)
        self._saves.on_exit()
        if status == 0:
            self.perform(self._monitor.on_exit(self._usage()))
        self._monitor.progress.note_progress(self._monitor.numerics.first_bad_step)
        if self._nodes.cluster.rendezvous is None:
            self.conclude_resume(None)
        self._note_sources()
        self.record()

    def conclude_resume(self, failure: Diagnosis | None) -> None:
        """Give the resume its verdict, once any other nodes have said how the attempt ended."""
        if failure and RESUME_FAILED in failure.details:
            self._saves.resumed(actions.Resumed(None, "none"))
        else:
            self.perform(self._monitor.check.on_attempt_end())

    def _receive(self, worker: Worker, message: Message, when: float) -> None:
        if isinstance(message, Step):
            self._saves.stepped(when)
        elif isinstance(message, protocol.Hello):
            self._crash_stacks.see(worker, message)
            self._greet(worker)
        elif isinstance(message, Changed):
            self._note_change(message)
        elif isinstance(message, protocol.Sources):
            self._sources = self._sources or (None if worker.is_helper else message)
            self._note_sources()
            self._history.note_training(worker, message.code)
        elif isinstance(message, protocol.BucketOrder):
            self._checkpoints.trainings.bucket_orders.setdefault(message.model, message.order)
        elif isinstance(message, protocol.TrackerRun):
            self._tracker_runs.see(worker, message)
        else:
            self._crash_stacks.see(worker, message)
            with passing_over_outages():  # the monitor must still hear of it
                self._saves.before_message(worker, message, when)
            for listener in self.listeners:
                listener(worker, message)
        self.perform(self._monitor.on_message(worker, message, when))
        if isinstance(message, protocol.SaveFinished):
            self.connections.send(worker, Reply(message.id))
        elif isinstance(message, protocol.FirstUpdate):
            self._after_first_update(message)

    def _note_sources(self) -> None:
        """Once the job is accepted as the run's, its next launch is compared with this one."""
        check = self._monitor.check
        checkpoints = self._checkpoints
        is_first = not checkpoints.trainings.files
        since = self._plan.job.since_trail
        is_accepted = (since.files or since.is_rerun) and check.proof.is_settled
        if self._sources and not check.has_failed and (is_first or is_accepted):
            checkpoints.read_ledger()
            note_sources(self._sources, self._plan.job, checkpoints)
            self._sources = None

    def _greet(self, worker: Worker) -> None:
        is_later_stage = bool(self._workers.finished_before(worker))
        worker.is_mended = self._plan.is_for(worker) and not is_later_stage
        self._tracker_runs.forget(self._workers.finished_before(worker))
        if not self.connections.was_greeted(worker):
            self.connections.send(worker, self._plan.orders(worker))

    def _after_first_update(self, update: protocol.FirstUpdate) -> None:
        if self._journal.attempt.resume == "none" and not (self.alarm or self._has_stored_job):
            self._checkpoints.start_over()
        if not self._has_stored_job:  # a rerun after `kill -9` needs the script's options
            self._has_stored_job = True
            job = learn(self._plan.job, self._workers)
            note_output_folders(job, self._checkpoints)
            self._saves.store(job)
        elif update.id is not None:  # it may have moved the resume point
            self._saves.store()

    def _note_change(self, changed: Changed) -> None:
        change = f"{changed.what} {show(changed.old)} -> {show(changed.new)} (in-process)"
        attempts = self._journal.summary.attempts
        if not any(change in attempt.changes for attempt in attempts):
            attempts[-1].changes.append(change)
            self._journal.tell("change", f"Changed: {change}", change=change)

    def perform(self, wanted: Iterable[Action]) -> None:
        journal = self._journal
        for action in wanted:
            match action:
                case actions.Alarm(diagnosis):
                    self._raise_alarm(diagnosis)
                case actions.Warn(text):
                    journal.warn(text)
                case actions.Send(worker, command):
                    self.connections.send(worker, command)
                case actions.ForceStack(worker):
                    stack = self.connections.force_stack(worker)
                    self.perform(self._monitor.on_message(worker, stack, time.time()))
                case actions.ShowStacks(lines, ""):
                    journal.event("stacks", lines=lines)
                case actions.ShowStacks(lines, text):
                    journal.tell("stacks", "\n".join([text, *lines]), lines=lines)
                case actions.Confirm(text, resume):
                    journal.tell("proven", text, resume=resume)
                case actions.Skipped():
                    announce.skipped(journal, action)
                case actions.Resumed():
                    self._saves.resumed(action)
                case actions.ResumedByItself() if not self._plan.is_rehearsal:
                    self._saves.resumed_by_itself(action)
                case actions.Exactness():
                    announce.exactness(journal, action)
                case actions.HandOver(save):
                    announce.moves(journal, hand_over(self._checkpoints, save))
                    self._checkpoints.awaited = None
                case actions.ResumedInRange(save):
                    save.resumed_well = True

    def _raise_alarm(self, diagnosis: Diagnosis) -> None:
        if self.alarm:
            return
        cure = diagnosis.cure or self._catalogue().describe(diagnosis.cause).cure
        self.alarm = replace(diagnosis, cure=cure)
        if self._observe:
            self._journal.tell("alarm", f"Would stop the job now. {diagnosis.explanation}")

    def _usage(self) -> Usage:
        relay = self._launched.relay
        hangs = self._monitor.hangs
        is_active = relay.is_blocked or hangs.is_active(relay.last_output, time.time())
        usage = Usage(
            relay.last_output,
            relay.is_blocked,
            self._log.matched,
            self._log.nan_streak,
            any_node_is_active=self._nodes.cluster.share_activity(is_active),
        )
        if not hangs.wants_sample(time.time()):
            return usage
        started = self._journal.attempt.started
        stale = frozenset(lock for lock in hangs.awaited_locks if is_stale_lock(lock, started))
        return replace(usage, processes=measure(self._launched.tree.processes()), stale_locks=stale)

    def record(self) -> None:
        """Write down the losses and how far the attempt has come."""
        self._next_record = time.monotonic() + _RECORD_SECONDS
        journal = self._journal
        workers = self._workers
        losses = self._monitor.numerics.losses
        if losses:
            lines = "".join(f"{step},{when:.3f},{loss:.6g}\n" for step, when, loss in losses)
            journal.append(journal.folder.losses(len(journal.summary.attempts)), lines)
            losses.clear()
        attempt = journal.attempt
        (model, step) = workers.position
        if self._saves.last_step_at not in (0.0, attempt.last_step_at):
            attempt.first_step = workers.bases.get(model, 0) + 1
            attempt.last_step = step
            attempt.first_step_at = self._saves.timeline.first_step_at
            attempt.last_step_at = self._saves.last_step_at
            journal.save()
        is_seen = any(worker.trains for worker in workers.all)
        if not is_seen and has_unprobed_python(self._launched.tree.processes(), workers):
            workers.some_unprobed = True
            journal.warn(UNPROBED)
