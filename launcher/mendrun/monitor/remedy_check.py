"""Proves that the remedies took effect, and that the same run goes on.

A worker waits at its first update, and before it writes, until it has a Reply from here. One that
fails a check gets none, so it saves nothing.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mendrun.checkpoints.save import Save
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.job.job import Job
from mendrun.monitor.actions import (
    Action,
    Alarm,
    Confirm,
    Detector,
    Resumed,
    ResumedByItself,
    ResumedInRange,
    ResumeKind,
    Send,
    Warn,
)
from mendrun.monitor.fingerprints import optimizer_is_back, same_weights
from mendrun.monitor.losses import LossRange
from mendrun.monitor.position import judge_write, schedule_problem, starts_at_first_epoch
from mendrun.monitor.workers import COMPARED_RATES, Worker, Workers
from mendrun.policy.units import duration_text
from mendrun.probe.protocol import (
    AboutToWrite,
    FileEvent,
    FirstUpdate,
    Message,
    OptimizerReplaced,
    Reply,
    Step,
)
from mendrun.remedies.table import check_remedies
from mendrun.remedies.types import TrainingStart
from mendrun.text import display_path

RESUME_FAILED = "resume_failed"
_LOAD_CURE = "Make the script load its checkpoint, or say how it resumes in checkpoints.resume."
_WEIGHTS_CURE = (
    "Make the script load every weight that it trains: look for strict=False, renamed keys, or"
    " layers that are initialised after the load."
)
_POSITION_CURE = "Make the script restore its step, its epoch and its learning rate scheduler."


@dataclass(frozen=True)
class KnownSaves:
    """The tracker's own lists, which the check only reads."""

    saves: Sequence[Save] = ()
    reads: Sequence[FileEvent] = ()
    past_paths: Mapping[str, int | None] | None = None
    rescues: Sequence[Save] = ()


class RemedyCheck(Detector):
    """Checks each model's first update, and a resumed model's first steps and first save."""

    def __init__(
        self, job: Job, workers: Workers, known: KnownSaves, max_lost_work: float, releases: bool
    ) -> None:
        """Unless it `releases`, workers stay at their first update, as in a rehearsal."""
        self._job, self._workers, self._known = job, workers, known
        self._max_lost_work, self._releases = max_lost_work, releases
        paths = [Path(job.resume.path)] if job.resume else []
        saves = [*known.saves, *known.rescues]
        self.wanted = next((s for p in paths for s in saves[::-1] if s.contains(p)), None)
        self._save: Save | None = None  # the one that a model did resume from
        self._model: int | None = None  # the one that the resume was settled for
        self._kind: ResumeKind | None = None
        self._position_is_open = False
        self._new_optimizers: dict[int, str] = {}  # for each model, a rank that loaded none
        self._has_announced = self._has_failed = False
        if job.resume and job.resume.sole and self.wanted:
            workers.bases[self.wanted.model] = job.resume.step

    def on_message(self, worker: Worker, message: Message, now: float) -> Iterator[Action]:
        is_checked = worker.is_mended and not worker.is_helper and not self._has_failed
        if isinstance(message, Step):
            if is_checked and message.number <= COMPARED_RATES and message.model == self._model:
                yield from self._check_step(worker, message)
        elif isinstance(message, FirstUpdate):
            yield from self._check_first_update(worker, message) if is_checked else ()
            if message.id is not None and self._releases and not self._has_failed:
                yield Send(worker, Reply(message.id))
        elif isinstance(message, OptimizerReplaced) and is_checked and worker.step:
            yield from self.settle()  # a new stage has its own counters and file names
        elif isinstance(message, AboutToWrite):
            has_moved_on = worker.main is not None and worker.main.number != self._model
            yield from self.settle() if is_checked and has_moved_on else ()
            yield from self._check_write(message) if is_checked else ()
            is_settled = not is_checked or (self._model is not None and not self._position_is_open)
            if not self._has_failed:
                yield Send(worker, Reply(message.id, is_settled))

    def _fail(self, text: str, cure: str, *details: str) -> Iterator[Action]:
        self._has_failed, self._position_is_open = True, False
        yield Alarm(Diagnosis("user_error", text, cure, details=frozenset(details)))

    def _check_first_update(self, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        confirmed: list[str] = []
        if update is worker.first_update:
            start = TrainingStart(
                worker.label, update.setup, update.batches, tuple(worker.settings)
            )
            results = check_remedies(self._job, start)
            if problem := next((result.problem for result in results if result.problem), None):
                text = f"A remedy did not take effect: {problem}."
                yield from self._fail(text, "Make this change in the script itself.")
                return
            confirmed = [result.confirmed for result in results if result.confirmed]
        has_state = update.optimizer_loaded or any(each.has_state for each in update.fingerprints)
        if update.fingerprints and not has_state:
            self._new_optimizers.setdefault(update.model, worker.label)
        if self.wanted is None:
            yield from self._note_own_start(worker, update)
        else:
            yield from self._check_resume(self.wanted, worker, update)
        if self._save and update.model == self._model:
            self._carry_over(self._save, update.model)
        if confirmed and not (self._has_announced or self._has_failed):
            self._has_announced = True
            yield Confirm(f"Confirmed: {', '.join(confirmed)}.")

    def _note_own_start(self, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        if self._model is None and update.loaded_from and _loaded_optimizer(update):
            self._model = update.model
            step = max((each.updates for each in update.fingerprints), default=0)
            self._workers.bases[update.model] = step
            yield ResumedByItself(worker, update, step)
        if update.model == self._model:
            worker.trainings[update.model].is_fresh = False

    def _check_resume(self, wanted: Save, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        same = _compare(wanted, worker, update)
        if self._model is not None:
            yield from self._check_later(wanted, worker, update, same)
            return
        resume = self._job.resume
        assert resume is not None
        # The ranks that wrote the save can tell best, so the first of them speaks for all.
        writers = {each.rank or 0 for each in self._workers.ranks}.intersection(wanted.fingerprints)
        if writers and (worker.rank or 0) not in writers:
            return
        is_its_model = update.model == wanted.model or (resume.sole and not update.beside_earlier)
        is_its_model &= update.model >= wanted.model
        has_read = any(wanted.contains(Path(read.path)) for read in self._known.reads)
        has_loaded = has_read or _loaded_optimizer(update)
        other = next((s for s in self._known.saves[::-1] if _compare(s, worker, update)), None)
        if same or (is_its_model and same is None and has_loaded and not other):
            yield from self._resumed(wanted, worker, update, same)
        elif is_its_model and has_read and wanted.ends_stage:
            yield from self._next_stage(wanted, update)
        elif is_its_model and other and not resume.told:
            yield from self._resumed(other, worker, update, True)
        elif is_its_model and same is None and resume.told and wanted.fingerprints:
            yield from self._resumed(wanted, worker, update, None)  # another rank loads for it
        elif is_its_model:
            yield from self._not_resumed(wanted, update, has_read, is_new=not has_loaded)
        elif other and update.model == other.model:
            self._workers.bases[update.model] = other.step  # an earlier fold that resumes by itself
        elif not (resume.told or resume.sole or has_loaded) and wanted.work > self._max_lost_work:
            yield from self._not_resumed(wanted, update, has_read, is_new=True)

    def _next_stage(self, wanted: Save, update: FirstUpdate) -> Iterator[Action]:
        """The save's own fold or stage was over, so other weights are what to expect."""
        self._model = update.model
        self._workers.bases.clear()
        yield Resumed(None, None)
        yield Warn(
            f"The job read {display_path(wanted.main.path)} and began its next model or stage, as"
            " it had before. That resume cannot be confirmed. The job goes on."
        )

    def _check_later(
        self, wanted: Save, worker: Worker, update: FirstUpdate, same: bool | None
    ) -> Iterator[Action]:
        """Another rank of the resumed model, or the next model of the script."""
        resume, path = self._job.resume, display_path(wanted.main.path)
        if update.model == self._model and self._save is wanted and same is False:
            yield Resumed(None, "none")
            text = f"The job did not resume from {path}: {worker.label} has other weights."
            yield from self._fail(text, _WEIGHTS_CURE, RESUME_FAILED)
        elif update.model != self._model and same and resume and resume.edits:
            text = (
                f"The job's next model has loaded {path} too, which is the checkpoint of the one"
                " before it. It was stopped before it saved."
            )
            yield from self._fail(
                text, "Make the script resume each model from its own checkpoint."
            )

    def _resumed(
        self, save: Save, worker: Worker, update: FirstUpdate, same: bool | None
    ) -> Iterator[Action]:
        if starts_at_first_epoch(self._job, save, update.loop_start):
            yield from self._lost_position(save, "it is in its first epoch", "first_epoch_again")
            return
        self._save, self._model = save, update.model
        self._workers.bases[update.model] = save.step
        saved = save.fingerprints.get(worker.rank or 0) or next(
            iter(save.fingerprints.values()), []
        )
        has_optimizer = _loaded_optimizer(update) and optimizer_is_back(saved, update.fingerprints)
        self._position_is_open = has_optimizer
        self._kind = None if not same else "full" if has_optimizer else "weights-only"
        start = save.loop_start
        if (
            self._kind == "full"
            and self._job.remedies.sets_start_epoch
            and start
            and start.is_midway
        ):
            self._kind = None
            yield Resumed(save, None)
            yield Warn(
                f"{display_path(save.main.path)} was saved inside the loop over an epoch's batches."
                " The script can only start with a whole epoch, so it trains on that one again."
            )
            return
        # It is not called full until the loop's position is known too.
        yield Resumed(save, None if self._kind == "full" else self._kind)
        if self._kind == "weights-only":
            yield Confirm(f"Confirmed: resumed at step {save.step} (weights-only).", self._kind)
        elif self._kind is None:
            yield Warn(
                f"The resume from {display_path(save.main.path)} is not confirmed, since there is"
                " no fingerprint of its weights that this node could compare. The job goes on."
            )

    def _carry_over(self, save: Save, model: int) -> None:
        """The model goes on with what was known of it at the save."""
        for worker in self._workers.ranks:
            training = worker.trainings.get(model)
            if training and training.is_fresh:
                training.is_fresh = False
                training.first_rates = save.baseline.first_rates
                training.first_checksums = save.baseline.first_checksums
                is_same_run = self._kind != "weights-only"
                training.loss_range = LossRange(save.baseline if is_same_run else None)

    def _not_resumed(
        self, wanted: Save, update: FirstUpdate, has_read: bool, is_new: bool
    ) -> Iterator[Action]:
        resume = self._job.resume
        assert resume is not None
        self._model = update.model
        self._workers.bases.pop(wanted.model, None)
        yield Resumed(None, "none")
        text = f"The job did not resume from {display_path(resume.path)}: "
        if has_read:
            text += "it read the checkpoint, but its weights are not the ones that were saved."
            yield from self._fail(text, _WEIGHTS_CURE, RESUME_FAILED)
            return
        text += "it started from step 0." if is_new else "it loaded another state."
        # An earlier stage of the same model is not handed a later one's checkpoint.
        calls = max((worker.trainer_calls for worker in self._workers.ranks), default=0)
        is_early = 0 < calls < self._job.observed.trainings and not (resume.edits or wanted.rescue)
        if (resume.told and not is_early) or resume.drill or not is_new:
            yield from self._fail(text, _LOAD_CURE, RESUME_FAILED, "not_resumed")
        elif wanted.work > self._max_lost_work:
            limit = duration_text(self._max_lost_work)
            text += f" That would redo more than restarts.max_lost_work ({limit})."
            yield from self._fail(text, _LOAD_CURE, RESUME_FAILED)
        else:
            yield Warn(f"{text} mendrun knows no option that would make it. {_LOAD_CURE}")

    def _check_step(self, worker: Worker, step: Step) -> Iterator[Action]:
        save, training = self._save, worker.trainings[step.model]
        if save is None:
            return
        has_range = math.isfinite(save.baseline.limit) and save.baseline.risen_at is None
        is_in_range = step.loss is not None and step.loss <= save.baseline.limit
        if step.number == 1 and step.is_read and has_range and is_in_range:
            yield ResumedInRange(save)
        if self._position_is_open and worker is self._workers.ranks[0]:
            rates = [training.rate_at(number) for number in range(1, step.number + 1)]
            if problem := schedule_problem(save, rates):
                yield from self._lost_position(save, problem)

    def _check_write(self, write: AboutToWrite) -> Iterator[Action]:
        save = self._save
        if save is None or not self._position_is_open:
            return
        verdict = judge_write(save, Path(write.path), write.counters, self._known.past_paths or {})
        if verdict.problem:
            yield from self._lost_position(save, verdict.problem)
            return
        if verdict.is_redone:
            yield Warn(f"The job does the work of {display_path(save.main.path)} a second time.")
        if verdict.is_next_save:
            yield from self.settle()

    def _lost_position(self, save: Save, problem: str, *details: str) -> Iterator[Action]:
        yield Resumed(None, "none")
        text = f"The job loaded {display_path(save.main.path)}, but its loop has started again"
        text += f": {problem}. It was stopped before it saved."
        yield from self._fail(text, _POSITION_CURE, RESUME_FAILED, *details)

    def settle(self) -> Iterator[Action]:
        """Nothing has spoken against the position up to the next save, or the attempt's end."""
        was_open, self._position_is_open = self._position_is_open, False
        if not (was_open and self._save and self._kind == "full"):
            return
        if label := self._new_optimizers.get(self._model or 0):
            self._kind = "weights-only"
            yield Warn(f"Unlike other ranks, {label} did not load its optimizer's state.")
        yield Resumed(self._save, self._kind)
        yield Confirm(f"Confirmed: resumed at step {self._save.step} ({self._kind}).", self._kind)


def _loaded_optimizer(update: FirstUpdate) -> bool:
    """A loader may fill the state in place, after one dummy update has made it."""
    return update.optimizer_loaded or any(each.updates > 1 for each in update.fingerprints)


def _compare(save: Save, worker: Worker, update: FirstUpdate) -> bool | None:
    """A rank that wrote nothing may hold a shard, so only a match with another rank counts."""
    untrained = save.baseline.first_checksums
    if own := save.fingerprints.get(worker.rank or 0):
        return same_weights(own, update.fingerprints, untrained)
    others = save.fingerprints.values()
    return any(same_weights(each, update.fingerprints, untrained) for each in others) or None
