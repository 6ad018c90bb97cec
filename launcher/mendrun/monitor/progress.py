"""Notes how far each training has come, and fails a job that exits with 0 short of that."""

from collections.abc import Iterator
from copy import copy

from mendrun.checkpoints.trainings import KnownTraining, Trainings
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.job.job import Changes
from mendrun.monitor.actions import Action, Alarm, Detector, Usage
from mendrun.monitor.resume_proof import ResumeProof
from mendrun.monitor.workers import Training, Worker, Workers
from mendrun.probe.protocol import Message, TrainingEnded, changed_aspects

_CURE = (
    "Make the script resume, and not skip its training, when it finds its own unfinished output."
    " Or remove that output, and start it again."
)


class ProgressDetector(Detector):
    """Keeps each KnownTraining's progress up to date."""

    def __init__(
        self, workers: Workers, trainings: Trainings, proof: ResumeProof, changes: Changes
    ) -> None:
        self._workers = workers
        self._trainings = trainings
        self._proof = proof
        self._changes = changes
        # Each with a copy, which stays as the earlier attempts left it.
        self._before = [(known, copy(known)) for known in trainings.known.values()]

    def on_message(self, worker: Worker, message: Message, now: float) -> Iterator[Action]:
        if isinstance(message, TrainingEnded) and not worker.is_helper:
            known = self._trainings.known.get(message.model)
            if known and self._trainings.interrupted_by in (None, *message.hidden_signals):
                self._note_steps(worker)
                known.has_ended = True
                known.ends_at = message.step
        yield from ()

    def on_tick(self, workers: Workers, usage: Usage, now: float) -> Iterator[Action]:
        self.note_progress()
        yield from ()

    def note_progress(self, trouble_since: int | None = None) -> None:
        """Steps from `trouble_since` on are void, so a job that ends before them may be done."""
        for worker in self._workers.ranks:
            self._note_steps(worker)
        known = self._trainings.known.get(self._workers.position[0])
        if known and trouble_since is not None:
            known.reached = min(known.reached, max(1, trouble_since - 1))
            known.has_ended = False
            known.ends_at = None
            known.has_left_loop = False

    def _note_steps(self, worker: Worker) -> None:
        main = worker.main
        for training in worker.trainings.values() if main else ():
            known = self._trainings.known.get(training.number)
            is_before = main is not None and _is_followed_by(training, main)
            start = self._proof.starts.get(training.number)
            is_void = start and (start.is_stopped or (start.is_open and start.had_ended))
            if known and (training is main or is_before) and not is_void:
                step = self._workers.base_of(training) + training.step
                if step > known.reached:
                    known.reached = step
                    known.work = step * training.seconds_per_step
                    known.has_ended = known.ends_at is not None
                known.has_ended |= is_before

    def on_exit(self, workers: Workers, usage: Usage) -> Iterator[Action]:
        live = self._trainings.known
        earlier = [then for known, then in self._before if live.get(known.number) is known]
        unended = [t for t in earlier if t.reached and not (t.has_ended or t.has_left_loop)]
        if (wanted := self._proof.wanted) and wanted.is_snapshot:  # it is of a later training
            unended = [each for each in unended if each.number >= wanted.model]
        for known in unended[-1:] if not (self._changes.is_forced or self._changes.code) else ():
            step = self._step_of(known)
            if step is not None and step < known.reached:
                made = f"at step {step}" if step else "without going on with its training"
                text = (
                    f"The relaunched job exited with 0 {made}, although it had come to step"
                    f" {known.reached} before. It has not finished."
                )
                details = frozenset(() if step else ["left_at_once"])
                yield Alarm(Diagnosis("user_error", text, _CURE, details=details))

    def _step_of(self, known: KnownTraining) -> int | None:
        """Find the step that it is at now. None if that is not known, or cannot be compared."""
        proof = self._proof
        number = known.number
        trainings = [w.trainings[number] for w in self._workers.all if number in w.trainings]
        if trainings:
            start = proof.starts.get(number)
            is_comparable = start and start.is_placed and not self._has_other_length(known)
            steps = (self._workers.base_of(each) + each.step for each in trainings)
            return max(steps) if is_comparable else None
        wanted = proof.wanted
        if wanted and wanted.model == number and (proof.has_read(wanted) or number in proof.begun):
            # A later stage may go on from it with another optimizer, and count for itself.
            has_next = any(
                worker.main and worker.main.number > number for worker in self._workers.all
            )
            return None if has_next else wanted.step
        is_unreadable = wanted is None and known.trail_at(known.reached) is not None
        has_set_up = any(worker.has_optimizer for worker in self._workers.all)
        return None if (is_unreadable and has_set_up) or self._workers.some_unprobed else 0

    def _has_other_length(self, known: KnownTraining) -> bool:
        """A rule's own arguments, or more nodes, may make the training shorter."""
        begins = self._proof.begun.get(known.number)
        now = begins.identity.remedies if begins else ()
        return not changed_aspects(known.first_remedies, now).isdisjoint(("settings", "nodes"))


def _is_followed_by(training: Training, main: Training) -> bool:
    """Say whether the script has gone on to its next fold or stage, and not to a linear probe."""
    update = main.first_update
    is_next = not update.beside_earlier or update.shapes == training.first_update.shapes
    return training.was_main and training.number < main.number and is_next
