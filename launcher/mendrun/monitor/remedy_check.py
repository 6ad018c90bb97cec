"""Proves that the remedies took effect, and that the same run goes on.

A worker waits as a training begins, at its first update and before it writes, until it has a Reply
from here. One that fails a check gets none, so it saves nothing.
"""

from collections.abc import Iterable, Iterator

from mendrun.checkpoints.save import Save
from mendrun.job.job import Job
from mendrun.monitor.actions import Action, Alarm, Confirm, Detector, Exactness, Send
from mendrun.monitor.resume_proof import ResumeProof
from mendrun.monitor.starts import OTHER_OBJECTIVE, KnownSaves, alarm
from mendrun.monitor.workers import Worker, Workers
from mendrun.probe.protocol import (
    AboutToWrite,
    FirstUpdate,
    Message,
    OptimizerReplaced,
    Reply,
    ResumedTwice,
    SnapshotRefused,
    Step,
    TrailStep,
    TrainingBegins,
)
from mendrun.remedies.table import check_remedies
from mendrun.remedies.types import TrainingStart


class RemedyCheck(Detector):
    """Lets the workers go on for as long as neither a remedy's check nor the proof has failed."""

    def __init__(
        self, job: Job, workers: Workers, known: KnownSaves, max_lost_work: float, releases: bool
    ) -> None:
        """Unless it `releases`, workers stay at their first update, as in a rehearsal."""
        self._job = job
        self._workers = workers
        self._releases = releases
        self.proof = ResumeProof(job, workers, known, max_lost_work)
        self._has_announced = False
        self.has_failed = False

    @property
    def wanted(self) -> Save | None:
        return self.proof.wanted

    def on_message(self, worker: Worker, message: Message, now: float) -> Iterator[Action]:
        if self.has_failed:
            return
        if isinstance(message, Step):
            if message.number == 1 and self._is_checked(worker):
                yield from self.proof.replay.on_step(message)
            return
        yield from self._until_alarm(self._check(worker, message))

    def on_attempt_end(self) -> Iterator[Action]:
        """The attempt is over: judge its resume by what there is."""
        yield from () if self.has_failed else self.proof.replay.conclude_all()

    def on_good_save(self, save: Save) -> Iterator[Action]:
        yield from () if self.has_failed else self.proof.replay.on_good_save(save)

    def _until_alarm(self, actions: Iterable[Action]) -> Iterator[Action]:
        for action in actions:
            self.has_failed = isinstance(action, Alarm)
            yield action
            if self.has_failed:
                return

    def _is_checked(self, worker: Worker) -> bool:
        """One that the job has started in a lost worker's place goes on from where the job says."""
        is_later = any(
            other.first_update and not other.is_helper and other.gone_at < worker.started
            for other in self._workers.all
        )
        return worker.is_mended and not (worker.is_helper or is_later)

    def _check(self, worker: Worker, message: Message) -> Iterator[Action]:
        proof = self.proof
        match message:
            case TrainingBegins():
                yield from proof.on_begin(worker, message, self._is_checked(worker))
            case FirstUpdate():
                if self._is_checked(worker):
                    yield from self._check_first_update(worker, message)
                if message.id is not None and self._releases:
                    yield Send(worker, proof.reply_to(worker, message, message.id))
            case TrailStep(is_write=True) if self._is_checked(worker):
                yield from proof.replay.on_state_at_end(worker, message)
            case TrailStep() if self._is_checked(worker):
                yield from proof.replay.on_trail_step(worker, message)
            case OptimizerReplaced() if worker.step and self._is_checked(worker):
                # A new stage has its own counters and file names.
                yield from proof.replay.conclude_all()
            case ResumedTwice():
                yield from proof.on_resumed_twice() if self._is_checked(worker) else ()
                yield Send(worker, Reply(message.id))
            case SnapshotRefused():
                yield from proof.on_snapshot_refused(message.reason)
            case AboutToWrite():
                is_checked = self._is_checked(worker)
                yield from proof.replay.on_write(worker, message) if is_checked else ()
                yield Send(worker, Reply(message.id, proof.is_settled or not is_checked))

    def _check_first_update(self, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        results = []
        if update is worker.first_update:
            settings = tuple(worker.settings)
            start = TrainingStart(worker.label, update.setup, update.batches, settings)
            results = check_remedies(self._job, start)
        for result in results:
            if result.problem:
                text = f"A remedy did not take effect: {result.problem}."
                yield alarm(text, "Make this change in the script itself.")
            elif result.other_objective:
                yield alarm(result.other_objective, "", OTHER_OBJECTIVE)
            elif result.difference:
                yield Exactness(False, f"The run is not exact: {result.difference}.")
        yield from self.proof.on_first_update(worker, update)
        confirmed = [result.confirmed for result in results if result.confirmed]
        if confirmed and not self._has_announced:
            self._has_announced = True
            yield Confirm(f"Confirmed: {', '.join(confirmed)}.")
