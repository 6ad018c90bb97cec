"""Proves a resume: which save each training goes on from, and that it repeats that save's trail."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mendrun.checkpoints.save import Save
from mendrun.checkpoints.trainings import KnownTraining, Trail, Trainings
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.job.job import Job
from mendrun.monitor.actions import (
    Action,
    Alarm,
    Confirm,
    Exactness,
    HandOver,
    Resumed,
    ResumedByItself,
    ResumedInRange,
    ResumeKind,
    Send,
    Warn,
)
from mendrun.monitor.fingerprints import optimizer_is_back, same_weights
from mendrun.monitor.identity import Identifier, Recognition
from mendrun.monitor.losses import LossRange
from mendrun.monitor.position import judge_write, starts_at_first_epoch
from mendrun.monitor.replay import Difference, Replay
from mendrun.monitor.workers import Worker, Workers
from mendrun.policy.units import duration_text
from mendrun.probe.protocol import (
    TRAIL_STEPS,
    AboutToWrite,
    FileEvent,
    Fingerprint,
    FirstUpdate,
    Reply,
    Step,
    TrailStep,
    TrainingBegins,
)
from mendrun.text import display_path

# Details of the alarms, which recovery answers.
RESUME_FAILED = "resume_failed"
JOB_CHANGED = "job_changed"
BETTER_SAVE = "better_save"  # another save, or step 0, may give an exact run
OTHER_OBJECTIVE = "other_objective"

_LOAD_CURE = "Make the script load its checkpoint, or say how it resumes in checkpoints.resume."
_WEIGHTS_CURE = (
    "Make the script load every weight that it trains: look for strict=False, renamed keys, or"
    " layers that are initialised after the load."
)
_COURSE_CURE = (
    "Make the script restore its step, its epoch and its learning rate scheduler. To go on from"
    " that checkpoint as it is, run the command again with --mend-resume."
)


@dataclass(frozen=True)
class KnownSaves:
    """The tracker's own lists, which the proof reads. It registers trainings as they begin."""

    saves: Sequence[Save] = ()
    reads: Sequence[FileEvent] = ()
    past_paths: Mapping[str, int | None] | None = None
    rescues: Sequence[Save] = ()
    trainings: Trainings = field(default_factory=Trainings)


@dataclass
class Start:
    """How one training began in this attempt."""

    training: KnownTraining | None
    trail: Trail | None  # the steps that it has to repeat
    save: Save | None = None
    kind: ResumeKind | None = None
    is_placed: bool = True  # the step that it began at is known
    differences: list[Difference] = field(default_factory=list)
    is_open: bool = True  # the verdict is still to come
    has_position: bool = False  # its next save has shown that its loop went on

    @property
    def source(self) -> str:
        if self.save:
            return display_path(self.save.main.path)
        return f"step {self.trail.step if self.trail else 0}"


class ResumeProof:
    """Follows each training from its beginning to the verdict on its first steps."""

    def __init__(self, job: Job, workers: Workers, known: KnownSaves, max_lost_work: float) -> None:
        self._job = job
        self._workers = workers
        self._known = known
        self._max_lost_work = max_lost_work
        self._identifier = Identifier(known.trainings, job.since_trail)
        self._earlier = dict(known.trainings.known)
        paths = [Path(job.resume.path)] if job.resume else []
        saves = [*known.saves, *known.rescues]
        self.wanted = next((s for p in paths for s in saves[::-1] if s.contains(p)), None)
        self.starts: dict[int, Start] = {}
        self._steps: dict[tuple[Worker, int], list[TrailStep]] = {}
        self._new_optimizers: dict[int, str] = {}  # for each model, a rank that loaded none
        self._unrestored: TrainingBegins | None = None  # its resume left torch's generator behind
        self._begun: dict[int, TrainingBegins] = {}
        if self.wanted and job.observed.trainings <= 1:
            workers.bases[self.wanted.model] = self.wanted.step

    @property
    def is_settled(self) -> bool:
        awaits_wanted = self.wanted is not None and self.wanted.model not in self.starts
        return not (awaits_wanted or any(start.is_open for start in self.starts.values()))

    # Identity.

    def on_begin(self, worker: Worker, begins: TrainingBegins, is_checked: bool) -> Iterator[Action]:
        """Unless it ends in an Alarm, it sends the training its number."""
        found = Recognition(begins.model)
        if is_checked and begins.id is not None:
            found = self._identifier.recognise(
                worker, begins, lambda number: bool(self._save_with(worker, begins, number))
            )
        change = self._change(found) if is_checked else ""
        if change and not self._job.since_trail.is_forced:
            yield _alarm(f"The job is not the one that was interrupted: {change}.", "", JOB_CHANGED)
            return
        if not worker.is_helper:
            self._register(worker, begins, found)
        resumes = is_checked and self.wanted is not None and self.wanted.model == found.number
        if resumes and begins.by_framework and self.wanted:
            self._workers.bases[found.number] = self.wanted.step
            yield HandOver(self.wanted)
        yield from self._check_later_draws(begins)
        self._begun.setdefault(found.number, begins)
        if begins.id is not None:
            ends_at = found.known.ends_at if found.known and not change else None
            reply = Reply(begins.id, training=found.number, resumes=resumes, ends_at=ends_at)
            yield Send(worker, reply)

    def _change(self, found: Recognition) -> str:
        """Edited code may not even get to the training that was interrupted."""
        wanted = self._earlier.get(self.wanted.model) if self.wanted else None
        is_awaited = wanted and not wanted.has_ended and wanted.number not in self._begun
        if found.known is None and is_awaited and (edited := self._job.since_trail.code):
            return f"{display_path(edited[0])} has changed, and begins another training"
        return found.change

    def _register(self, worker: Worker, begins: TrainingBegins, found: Recognition) -> None:
        rank, now = worker.rank or 0, begins.identity
        training = self._known.trainings.register(found.number, rank, now)
        if found.change or training.identities[rank].remedies != now.remedies:
            training.identities[rank] = now._replace(weights="") if now.is_after_load else now
        if found.change:
            training.has_ended, training.ends_at = False, None

    def _check_later_draws(self, begins: TrainingBegins) -> Iterator[Action]:
        """A generator that one training had no use for makes the next one's initial weights."""
        earlier, now = self._unrestored and self._unrestored.identity, begins.identity
        is_next = earlier and earlier.lines == now.lines and earlier.calls != now.calls
        if earlier and is_next and earlier.seed == now.seed and earlier.weights != now.weights:
            self._unrestored = None
            yield Exactness(
                False,
                "The run is not exact: the resume did not restore torch's random state, from which"
                " the job's next model takes its initial weights.",
            )

    # The weights.

    def on_first_update(self, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        if update.fingerprints and not _has_state(update):
            self._new_optimizers.setdefault(update.model, worker.label)
        wanted, start = self.wanted, self.starts.get(update.model)
        if start is not None:
            yield from self._check_other_rank(start, worker, update)
        elif wanted and wanted.model == update.model:
            yield from self._check_wanted(wanted, worker, update)
        elif wanted and self._job.resume and self._job.resume.edits and _has(wanted, worker, update):
            text = (
                f"Another model of the job has loaded {display_path(wanted.main.path)}, which is"
                " not its own checkpoint. It was stopped before it saved."
            )
            yield _alarm(text, "Make the script resume each model from its own checkpoint.")
        else:
            yield from self._check_unbidden(worker, update)
        if start := self.starts.get(update.model):
            self._carry_over(start, update.model)

    def reply_to(self, worker: Worker, update: FirstUpdate, request: int) -> Reply:
        """With the schedulers' recorded state, which only the worker can compare."""
        start, rank = self.starts.get(update.model), worker.rank or 0
        trail = start and start.trail
        if not (trail and trail.step):
            return Reply(request)
        steps = [step for step in trail.steps.get(rank, ())[:1] if not step.is_partial]
        before = next(iter(steps), trail.writes.get(rank, TrailStep()))
        return Reply(request, schedulers=before.schedulers, schedulers_may_lag=before.is_write)

    def _check_other_rank(
        self, start: Start, worker: Worker, update: FirstUpdate
    ) -> Iterator[Action]:
        is_other = start.save and start.kind and _has(start.save, worker, update) is False
        if is_other and not update.has_saved_weights:
            yield Resumed(None, "none")
            text = f"The job did not resume from {start.source}: {worker.label} has other weights."
            yield _alarm(text, _WEIGHTS_CURE, RESUME_FAILED)

    def _check_wanted(self, wanted: Save, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        resume = self._job.resume
        assert resume is not None
        # The ranks that wrote the save can tell best, so the first of them speaks for all.
        writers = {each.rank or 0 for each in self._workers.ranks}.intersection(wanted.fingerprints)
        if writers and (worker.rank or 0) not in writers:
            return
        same, has_read = _has(wanted, worker, update), self.has_read(wanted)
        other = self._save_with(worker, update, update.model)
        has_loaded = has_read or _loaded_optimizer(update)
        is_loaded_for_it = resume.told and bool(wanted.fingerprints) and not other  # by another rank
        if same or (same is None and ((has_loaded and not other) or is_loaded_for_it)):
            yield from self._resumed(wanted, worker, update, same)
        elif has_read and wanted.ends_stage and not self._is_by_framework(update):
            yield from self._next_stage(wanted, update)
        elif update.has_saved_weights and not self._has_first_weights(update):
            text = "it goes on from other weights that the checkpoint holds, such as an EMA"
            yield from self._resumed(wanted, worker, update, None, Difference("state", text))
        elif not resume.told and (other or self._trail_with(update)):
            yield from self._check_unbidden(worker, update)
        else:
            yield from self._not_resumed(wanted, update, has_read, is_new=not has_loaded)

    def _check_unbidden(self, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        """It was told of no checkpoint, so only its weights show where it is."""
        model, known = update.model, self._earlier.get(update.model)
        if save := self._save_with(worker, update, model):
            yield from self._resumed(save, worker, update, True)
        elif trail := self._trail_with(update):
            self._workers.bases[model] = trail.step
            self.starts[model] = Start(known, trail, kind="full")
            yield Resumed(None, None, trail)
        elif update.loaded_from and _loaded_optimizer(update):
            step = max((each.updates for each in update.fingerprints), default=0)
            self._workers.bases[model] = step
            self.starts[model] = Start(known, None, is_placed=False, is_open=False)
            if not any(start.save or not start.is_placed for start in self._others(model)):
                yield ResumedByItself(worker, update, step)
        elif known and not self._may_have_started_over(known, update):
            self.starts[model] = Start(known, None, is_placed=False, is_open=False)
            yield Warn(
                "The job did not start from its first weights, nor from any that mendrun saw it"
                " save. If it has resumed by itself, that is not confirmed."
            )
        else:
            yield from self._started_over(update, "there is no checkpoint to resume from")

    def _others(self, model: int) -> list[Start]:
        return [start for number, start in self.starts.items() if number != model]

    def _is_by_framework(self, update: FirstUpdate) -> bool:
        return update.model in self._begun and self._begun[update.model].by_framework

    def _has_first_weights(self, update: FirstUpdate) -> bool:
        known = self._earlier.get(update.model)
        return known is not None and known.first_weights == update.weights

    def _may_have_started_over(self, known: KnownTraining, update: FirstUpdate) -> bool:
        """Other first weights may also come of a remedy, a seed, or a training that was skipped."""
        begins = self._begun.get(update.model)
        if self._has_first_weights(update) or not (known.first_weights and update.weights and begins):
            return True
        first = known.opening and next(iter(known.opening.steps.values()), [None])[0]
        is_remedied = first is not None and first.remedies != begins.identity.remedies
        has_other_seed = begins.identity.seed not in {i.seed for i in known.identities.values()}
        is_explained = is_remedied or has_other_seed or known.number > 0
        return is_explained and not _has_state(update)

    def _started_over(self, update: FirstUpdate, why: str) -> Iterator[Action]:
        known, since = self._earlier.get(update.model), self._job.since_trail
        self._workers.bases.pop(update.model, None)
        opening = known and known.opening
        self.starts[update.model] = Start(known, opening, is_open=opening is not None)
        if training := self._known.trainings.known.get(update.model):
            training.first_weights = training.first_weights or update.weights
        is_lost = known and not (known.has_ended or since.is_rerun)
        if known and is_lost and known.work > self._max_lost_work:
            text = (
                f"The relaunched job started from step 0, since {why}. That would redo"
                f" {duration_text(round(known.work))} of training, which is more than"
                f" restarts.max_lost_work ({duration_text(self._max_lost_work)}) allows. It was"
                " stopped before it saved."
            )
            yield Resumed(None, "none")
            yield _alarm(text, f"{_LOAD_CURE} Or raise restarts.max_lost_work.", RESUME_FAILED)

    def _next_stage(self, wanted: Save, update: FirstUpdate) -> Iterator[Action]:
        """The save's own stage was over, so other weights are what to expect."""
        self.starts[update.model] = Start(None, None, is_placed=False, is_open=False)
        self._workers.bases.clear()
        yield Resumed(None, None)
        yield Warn(
            f"The job read {display_path(wanted.main.path)} and began its next model or stage, as"
            " it had before. That resume cannot be confirmed. The job goes on."
        )

    def _resumed(
        self,
        save: Save,
        worker: Worker,
        update: FirstUpdate,
        same: bool | None,
        *differences: Difference,
    ) -> Iterator[Action]:
        known = self._earlier.get(update.model)
        start = Start(known, known and known.trail_at(save.step), save, differences=[*differences])
        if starts_at_first_epoch(self._job, save, update.loop_start):
            problem = "its loop has started again: it is in its first epoch"
            yield from self._stop(start, problem, "first_epoch_again")
            return
        self.starts[update.model], self._workers.bases[update.model] = start, save.step
        saved = save.fingerprints.get(worker.rank or 0) or next(iter(save.fingerprints.values()), [])
        is_back = optimizer_is_back(saved, update.fingerprints)
        if same:
            start.kind = "full" if is_back and _loaded_optimizer(update) else "weights-only"
            start.differences += _known_differences(self._job, save, is_back)
        start.is_placed = bool(save.fingerprints)
        # It is not called full until its first steps have been judged too.
        yield Resumed(save, None if start.kind == "full" else start.kind)
        if start.kind == "weights-only":
            yield Confirm(f"Confirmed: resumed at step {save.step} (weights-only).", start.kind)
        elif not (same or differences):
            yield Warn(
                f"The resume from {start.source} is not confirmed, since there is no fingerprint"
                " of its weights that this node could compare. The job goes on."
            )

    def _carry_over(self, start: Start, model: int) -> None:
        """The model goes on with what was known of it at the save."""
        for worker in self._workers.ranks if start.save else ():
            training = worker.trainings.get(model)
            if start.save and training and training.is_fresh:
                training.is_fresh = False
                training.first_checksums = start.save.baseline.first_checksums
                is_same_run = start.kind != "weights-only"
                training.loss_range = LossRange(start.save.baseline if is_same_run else None)

    def _not_resumed(
        self, wanted: Save, update: FirstUpdate, has_read: bool, is_new: bool
    ) -> Iterator[Action]:
        resume = self._job.resume
        assert resume is not None
        self._workers.bases.pop(wanted.model, None)
        yield Resumed(None, "none")
        text = f"The job did not resume from {display_path(resume.path)}: "
        if has_read:
            text += "it read the checkpoint, but its weights are not the ones that were saved."
            yield _alarm(text, _WEIGHTS_CURE, RESUME_FAILED, *self._if_doubtful(wanted))
            return
        text += "it started from step 0." if is_new else "it loaded another state."
        if resume.told or resume.drill or not is_new:
            yield _alarm(text, _LOAD_CURE, RESUME_FAILED, "not_resumed", *self._if_doubtful(wanted))
        elif wanted.work > self._max_lost_work:
            limit = duration_text(self._max_lost_work)
            text += f" That would redo more than restarts.max_lost_work ({limit})."
            yield _alarm(text, _LOAD_CURE, RESUME_FAILED)
        else:
            yield Warn(f"{text} mendrun knows no option that would make it. {_LOAD_CURE}")
            yield from self._started_over(update, "it did not load its checkpoint")

    def has_read(self, save: Save) -> bool:
        return any(save.contains(Path(read.path)) for read in self._known.reads)

    def _save_with(
        self, worker: Worker, update: FirstUpdate | TrainingBegins, model: int
    ) -> Save | None:
        saves = (save for save in self._known.saves[::-1] if save.model == model and save.parts)
        return next((save for save in saves if _has(save, worker, update)), None)

    def _trail_with(self, update: FirstUpdate) -> Trail | None:
        known = self._earlier.get(update.model)
        is_trained = known and not self._has_first_weights(update)
        return known.trail_with(update.weights) if known and is_trained else None

    # The replay.

    def on_step(self, step: Step) -> Iterator[Action]:
        start = self.starts.get(step.model)
        if start and start.save and step.number == 1 and step.is_read and step.loss is not None:
            baseline = start.save.baseline
            has_range = math.isfinite(baseline.limit) and baseline.risen_at is None
            if has_range and step.loss <= baseline.limit:
                yield ResumedInRange(start.save)

    def on_trail_step(self, worker: Worker, step: TrailStep) -> Iterator[Action]:
        self._steps.setdefault((worker, step.model), []).append(step)
        start = self.starts.get(step.model)
        if start is None or not start.is_open:
            return
        replays = self._replays(step.model)
        yield from self._act_on_differences(start, step.model)
        is_whole = all(len(replay.steps) >= TRAIL_STEPS for replay in replays)
        has_position = start.save is None or (replays and all(r.shows_position for r in replays))
        if replays and is_whole and has_position and self._has_all_ranks(start, replays):
            yield from self._conclude(start, step.model)

    def _has_all_ranks(self, start: Start, replays: list[Replay]) -> bool:
        recorded = {*start.trail.steps, *start.trail.writes} if start.trail else set()
        here = recorded.intersection(worker.rank or 0 for worker in self._workers.ranks)
        return here <= {replay.rank for replay in replays}

    def _replays(self, model: int) -> list[Replay]:
        start = self.starts[model]
        if start.training is None or start.trail is None:
            return []
        recorded = {*start.trail.steps, *start.trail.writes}
        return [
            Replay(start.training, start.trail, worker.rank or 0, steps)
            for (worker, number), steps in self._steps.items()
            if number == model and (worker.rank or 0) in recorded
        ]

    def _differences(self, model: int) -> list[Difference]:
        start, replays = self.starts[model], self._replays(model)
        found = [difference for replay in replays for difference in replay.differences()]
        return list(dict.fromkeys([*start.differences, *found]))

    def _act_on_differences(self, start: Start, model: int) -> Iterator[Action]:
        """Stop the attempt, if a difference is of a kind that must not be trained on."""
        since, differences = self._job.since_trail, self._differences(model)
        by_kind = {each.kind: each.text for each in differences[::-1]}
        is_resume = bool(start.trail and start.trail.step) or start.save is not None
        if text := by_kind.get("objective"):
            start.is_open = False
            yield _alarm(text, "", OTHER_OBJECTIVE)
        elif since.is_forced or not is_resume:
            return
        elif differences and since.needs_replay and self._is_chosen(start):
            start.is_open = False
            text = f"{since.description}, and {differences[0].text}"
            yield _alarm(f"The job is not the one that was interrupted: {text}.", "", JOB_CHANGED)
        elif self._is_trained_further(start, model):
            is_cheap = start.save is not None and start.save.work <= self._max_lost_work
            details = [BETTER_SAVE] if is_cheap or self._has_earlier_save(start) else []
            yield from self._stop(start, "its training had ended there, and it trains on", *details)
        elif (text := by_kind.get("course")) and not _starts_again_by_design(start, text):
            yield from self._stop(start, text, *self._if_better(start, math.inf))
        elif (text := by_kind.get("samples")) and start.save and start.save.rescue:
            yield from self._stop(start, text)
        elif differences and (better := self._if_better(start, self._max_lost_work)):
            yield from self._stop(start, differences[0].text, *better)

    def _is_chosen(self, start: Start) -> bool:
        """Whether it resumes because mendrun told it to, and not as it would have anyway."""
        resume = self._job.resume
        return start.save is self.wanted and resume is not None and resume.told

    def _is_trained_further(self, start: Start, model: int) -> bool:
        known = start.training
        if not (known and known.has_ended and known.loop and start.trail):
            return False
        loops = {steps[0].loop for (_, number), steps in self._steps.items() if number == model}
        return start.trail.step >= known.reached and known.loop in loops

    def _has_earlier_save(self, start: Start) -> bool:
        return any(self._costs(start, self._known.saves, self._max_lost_work))

    def _costs(self, start: Start, saves: Sequence[Save], most: float) -> Iterator[Save]:
        """The earlier saves of its training that would redo at most that many seconds."""
        own = start.save
        for save in saves if own and own is self.wanted else ():
            assert own is not None
            is_usable = save.is_sound and save.available and not save.refused
            if is_usable and save.model == own.model and save.step < own.step:
                yield from [save] if own.work - save.work <= most else ()

    def _if_better(self, start: Start, most: float) -> list[str]:
        if start.save is None or start.save is not self.wanted or start.save.rescue:
            return []
        exact = [*self._known.rescues, *(save for save in self._known.saves if save.is_exact)]
        return [BETTER_SAVE] if any(self._costs(start, exact, most)) else self._if_doubtful(start.save)

    def _if_doubtful(self, save: Save) -> list[str]:
        """The job may have died before it wrote the rest of that save."""
        return [BETTER_SAVE] if save.may_lack_files and save.work <= self._max_lost_work else []

    def _stop(self, start: Start, problem: str, *details: str) -> Iterator[Action]:
        start.is_open = False
        yield Resumed(None, "none")
        yield Exactness(False)
        text = f"The job loaded {start.source}, but {problem}. It was stopped before it saved."
        yield _alarm(text, _COURSE_CURE, RESUME_FAILED, *details)

    def on_write(self, worker: Worker, write: AboutToWrite) -> Iterator[Action]:
        for model, start in list(self.starts.items()):
            if start.is_open and worker.main and worker.main.number != model:
                yield from self._conclude(start, model) if worker.main.number > model else ()
            elif start.is_open:
                yield from self._check_write(start, model, write)

    def _check_write(self, start: Start, model: int, write: AboutToWrite) -> Iterator[Action]:
        """Where the replay cannot show the loop's position, the next save does."""
        yield from self._check_has_replay(start)
        if start.save is None or start.kind == "weights-only":
            return
        past_paths = self._known.past_paths or {}
        verdict = judge_write(start.save, Path(write.path), write.counters, past_paths)
        is_shown = (replays := self._replays(model)) and all(r.shows_position for r in replays)
        if verdict.problem and not is_shown:
            problem = f"its loop has started again: {verdict.problem}"
            if not self._job.since_trail.is_forced:
                yield from self._stop(start, problem, *self._if_better(start, math.inf))
                return
            start.differences.append(Difference("course", problem))
        elif verdict.is_redone and not is_shown:
            text = f"it does the work of {start.source} a second time"
            start.differences.append(Difference("state", text))
        if verdict.is_next_save and start.is_open:
            start.has_position = True
            yield from self._conclude(start, model)

    def _check_has_replay(self, start: Start) -> Iterator[Action]:
        since, trail = self._job.since_trail, start.trail
        is_due = since.needs_replay and since.files and self._is_chosen(start) and start.training
        if is_due and not (trail and any(trail.steps.values())):
            start.is_open = False
            text = f"{since.description}, and no step was recorded that could show it to be the same"
            yield _alarm(f"The job may not be the one that was interrupted: {text}.", "", JOB_CHANGED)

    def settle(self) -> Iterator[Action]:
        """The attempt, or a stage of it, is over: judge by what there is."""
        for model, start in self.starts.items():
            if start.is_open:
                yield from self._conclude(start, model)

    def _conclude(self, start: Start, model: int) -> Iterator[Action]:
        start.is_open = False
        if start.kind == "full" and (label := self._new_optimizers.get(model)) and start.save:
            if any(f.has_state for own in start.save.fingerprints.values() for f in own):
                start.kind = "weights-only"
                text = f"unlike other ranks, {label} did not load its optimizer's state"
                start.differences.append(Difference("state", text))
                yield Resumed(start.save, start.kind)
        replays = self._replays(model)
        differences = self._differences(model) + self._if_loop_was_left(start, replays)
        is_resume = start.save is not None or bool(start.trail and start.trail.step)
        if differences:
            what = f"The resume from {start.source}" if is_resume else "The start from step 0"
            texts = "; ".join(each.text for each in differences[:3])
            yield Exactness(False, f"{what} is not exact: {texts}.")
            return
        has_position = start.has_position or all(each.shows_position for each in replays)
        is_exact = has_position and any(replay.shows_sameness for replay in replays)
        if is_exact:
            yield Exactness(True, save=start.save)
        if is_resume and any(each.has_other_draws for each in replays):
            self._unrestored = self._begun.get(model)
        if start.kind == "full" and (start.save or is_exact):
            yield Resumed(start.save, "full", start.trail)
            step = start.save.step if start.save else start.trail and start.trail.step
            how = "and repeats its recorded steps" if is_exact else "with no replay to prove it exact"
            yield Confirm(f"Confirmed: resumed at step {step} (full), {how}.", "full")

    def _if_loop_was_left(self, start: Start, replays: list[Replay]) -> list[Difference]:
        """It may have ended its training there, or only paused."""
        known = start.training
        was_left = known and known.number in self._left_loops and start.trail
        if known and was_left and start.trail and start.trail.step >= self._left_loops[known.number]:
            if any(replay.steps[0].loop == known.loop for replay in replays):
                return [Difference("state", "it had left its loop at that step, and now trains on")]
        return []


def _alarm(text: str, cure: str, *details: str) -> Alarm:
    return Alarm(Diagnosis("user_error", text, cure, details=frozenset(details)))


def _starts_again_by_design(start: Start, problem: str) -> bool:
    """A script that loads only weights means to begin a loop with them."""
    return start.kind == "weights-only" and problem.startswith("its loop has started again")


def _known_differences(job: Job, save: Save, has_optimizer: bool) -> Iterator[Difference]:
    """Those that need no replay to be seen."""
    rescue, loop = save.rescue, save.loop_start
    if not has_optimizer:
        yield Difference("state", "its optimizer's state is not restored")
    if job.remedies.sets_start_epoch and loop and loop.is_midway:
        yield Difference("state", "the script can only start with a whole epoch, and trains on that one again")
    if rescue and rescue.without_random:
        yield Difference("state", "the random state of a lost rank is gone")
    if rescue and rescue.leaves_out in ("the evaluation", "the validation"):
        yield Difference("state", f"{rescue.leaves_out} that was due at that step is left out")


def _has_state(update: FirstUpdate) -> bool:
    return update.optimizer_loaded or any(each.has_state for each in update.fingerprints)


def _loaded_optimizer(update: FirstUpdate) -> bool:
    """A loader may fill the state in place, after one dummy update has made it."""
    return update.optimizer_loaded or any(each.updates > 1 for each in update.fingerprints)


def _has(save: Save, worker: Worker, update: FirstUpdate | TrainingBegins) -> bool | None:
    """Whether the worker has the save's weights. None if there is nothing to compare.

    A rank that wrote nothing may hold a shard, so only a match with another rank counts.
    """
    untrained = save.baseline.first_checksums
    now: Sequence[Fingerprint] = update.fingerprints
    if own := save.fingerprints.get(worker.rank or 0):
        return same_weights(own, now, untrained)
    return any(same_weights(each, now, untrained) for each in save.fingerprints.values()) or None
