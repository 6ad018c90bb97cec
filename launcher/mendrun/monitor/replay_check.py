"""Judges the first steps of each training that has begun again: exact, not exact, or to stop."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from mendrun.checkpoints.save import Save
from mendrun.job.job import Job
from mendrun.monitor.actions import (
    Action,
    Confirm,
    Exactness,
    Resumed,
    ResumedInRange,
    Warn,
)
from mendrun.monitor.position import judge_write
from mendrun.monitor.replay import Difference, Replay, show_position, started_again
from mendrun.monitor.starts import (
    BETTER_SAVE,
    MISLED_BY_OUTPUT,
    OTHER_OBJECTIVE,
    RESUME_FAILED,
    KnownSaves,
    Start,
    alarm,
    if_doubtful,
    job_changed,
)
from mendrun.monitor.workers import Worker, Workers
from mendrun.probe.protocol import (
    TRAIL_STEPS,
    AboutToWrite,
    Step,
    TrailStep,
)
from mendrun.text import display_path

_COURSE_CURE = (
    "Make the script restore its step, its epoch and its learning rate scheduler. To go on from"
    " that checkpoint as it is, run the command again with --mend-resume."
)
_OUTPUT_CURE = (
    "Make the script load its weights along with its step. Or remove its unfinished output, and"
    " start it again."
)


class ReplayCheck:
    """Gives each Start its verdict."""

    def __init__(
        self,
        job: Job,
        workers: Workers,
        known: KnownSaves,
        wanted: Save | None,
        max_lost_work: float,
    ) -> None:
        self._job = job
        self._workers = workers
        self._known = known
        self.wanted = wanted
        self._max_lost_work = max_lost_work
        self.starts: dict[int, Start] = {}  # by the trainings' numbers
        self.new_optimizers: dict[int, str] = {}  # for each, a rank that loaded none
        self.with_other_draws: set[int] = set()  # those whose resume left torch's generator behind
        self._steps: dict[tuple[Worker, int], list[TrailStep]] = {}
        self._has_unproven = False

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
        has_position = start.save is None or show_position(replays)
        if replays and is_whole and has_position and self._has_all_ranks(start, replays):
            yield from self._conclude(start, step.model)

    def on_state_at_end(self, worker: Worker, now: TrailStep) -> Iterator[Action]:
        """A training that was resumed at its last step still has its EMA and the like to show."""
        save = self.wanted
        known = self._known.trainings.known.get(save.model) if save else None
        if save and known and (trail := known.trail_at(save.step)):
            for each in Replay(known, trail, worker.rank or 0, [now]).in_copies():
                source = display_path(save.main.path)
                yield Exactness(False, f"The resume from {source} is not exact: {each.text}.")

    def _has_all_ranks(self, start: Start, replays: list[Replay]) -> bool:
        here = start.recorded_ranks.intersection(worker.rank or 0 for worker in self._workers.ranks)
        return here <= {replay.rank for replay in replays}

    def _replays(self, model: int) -> list[Replay]:
        start = self.starts[model]
        if start.training is None or start.trail is None:
            return []
        first = next((each for each in self._known.trainings.known.values() if each.opening), None)
        is_snapshot = start.save is not None and start.save.is_snapshot
        return [
            Replay(start.training, start.trail, worker.rank or 0, steps, first, is_snapshot)
            for (worker, number), steps in self._steps.items()
            if number == model and (worker.rank or 0) in start.recorded_ranks
        ]

    def _differences(self, model: int) -> list[Difference]:
        start = self.starts[model]
        replays = self._replays(model)
        found = [difference for replay in replays for difference in replay.differences()]
        firsts = [worker.first_update for worker in self._workers.ranks]
        if any(first and first.setup.has_batch_norm for first in firsts):
            # It changes a smaller micro-batch's loss by any amount, and was named for that.
            found = [Difference("state", d.text) if d.kind == "objective" else d for d in found]
        return list(dict.fromkeys([*start.differences, *found]))

    def _act_on_differences(self, start: Start, model: int) -> Iterator[Action]:
        """Stop the attempt, if a difference is of a kind that must not be trained on."""
        since = self._job.since_trail
        differences = self._differences(model)
        by_kind = {each.kind: each for each in differences[::-1]}
        if found := by_kind.get("objective"):
            start.is_open = False
            yield alarm(found.text, "", OTHER_OBJECTIVE)
        elif since.is_forced:
            return
        elif not start.is_resume:
            yield from self._check_first_steps(start, model)
        elif differences and since.needs_replay and self._is_chosen(start):
            start.is_open = False
            yield job_changed(f"{since.description}, and {differences[0].text}")
        elif self._is_trained_further(start, model):
            details = self._if_retrainable(start)
            yield from self.stop(start, "its training had ended there, and it trains on", *details)
        elif (found := by_kind.get("course")) and not _starts_again_by_design(start, found):
            yield from self.stop(start, found.text, *self._if_better(start, math.inf))
        elif (found := by_kind.get("samples")) and start.save and start.save.rescue:
            yield from self.stop(start, found.text)
        elif differences and (better := self._if_better(start, self._max_lost_work)):
            yield from self.stop(start, differences[0].text, *better)
        elif differences and self._can_do_without_snapshot(start):
            yield from self.stop(start, differences[0].text)

    def _check_first_steps(self, start: Start, model: int) -> Iterator[Action]:
        """Some scripts take their step from the name of their last save, and load nothing."""
        place = next(filter(None, (each.place_of_write for each in self._replays(model))), "")
        if place and start.has_first_weights:
            text = f"The relaunched job has its first weights, but passes over steps: {place}."
            yield from _stopped(start, text, _OUTPUT_CURE, MISLED_BY_OUTPUT)

    def _can_do_without_snapshot(self, start: Start) -> bool:
        """Say whether it has resumed from one, and an earlier start would redo little."""
        save = start.save
        most = self._max_lost_work
        if save is None or not save.is_snapshot:
            return False
        return save.work <= most or self._has_earlier(save, self._known.saves.own, most)

    def _is_chosen(self, start: Start) -> bool:
        """Say whether it resumes because mendrun told it to, and not as it would have anyway."""
        resume = self._job.resume
        return start.save is self.wanted and resume is not None and resume.told

    def _is_trained_further(self, start: Start, model: int) -> bool:
        loops = {steps[0].loop for (_, number), steps in self._steps.items() if number == model}
        return start.had_ended and bool(start.last_loop) and start.last_loop in loops

    def _has_earlier(self, own: Save, saves: Sequence[Save], most: float) -> bool:
        """Say whether one of these is of its training, and would redo at most that many seconds."""
        usable = [save for save in saves if save.is_sound and save.available and not save.refused]
        earlier = [save for save in usable if save.model == own.model and save.step < own.step]
        return any(own.work - save.work <= most for save in earlier)

    def _if_retrainable(self, start: Start) -> list[str]:
        """From an earlier save, or from step 0, it comes to its end by itself."""
        save = start.save
        most = self._max_lost_work
        if save is None or save is not self.wanted:
            return []
        is_cheap = save.work <= most or self._has_earlier(save, self._known.saves.own, most)
        return [BETTER_SAVE] if is_cheap else []

    def _if_better(self, start: Start, most: float) -> list[str]:
        if start.save is None or start.save is not self.wanted:
            return []
        saves = self._known.saves
        if start.save.rescue:
            snapshots = [save for save in saves.rescues if save.is_snapshot]
            # A failure may have come while the job had changed its weights for a moment.
            may_be_worse = start.save.rescue.is_at_end or not start.save.is_snapshot
            is_better = may_be_worse and self._has_earlier(start.save, snapshots, most)
            return [BETTER_SAVE] if is_better else []
        exact = [*saves.rescues, *(save for save in saves.own if save.is_exact)]
        if self._has_earlier(start.save, exact, most):
            return [BETTER_SAVE]
        return if_doubtful(start.save, self._max_lost_work)

    def stop(self, start: Start, problem: str, *details: str) -> Iterator[Action]:
        text = f"The job loaded {start.source}, but {problem}."
        yield from _stopped(start, text, _COURSE_CURE, *details)

    def on_write(self, worker: Worker, write: AboutToWrite) -> Iterator[Action]:
        for model, start in list(self.starts.items()):
            if start.is_open and worker.main and worker.main.number != model:
                yield from self._conclude(start, model) if worker.main.number > model else ()
            elif start.is_open:
                yield from self._check_write(start, model, write)

    def _check_write(self, start: Start, model: int, write: AboutToWrite) -> Iterator[Action]:
        """Where the replay cannot show the loop's position, the next save does."""
        if start.save is None or start.kind == "weights-only":
            return
        past_paths = self._known.past_paths or {}
        verdict = judge_write(start.save, Path(write.path), write.counters, past_paths)
        is_shown = show_position(self._replays(model))
        if verdict.problem and not is_shown:
            found = started_again(verdict.problem)
            if not self._job.since_trail.is_forced:
                yield from self.stop(start, found.text, *self._if_better(start, math.inf))
                return
            start.differences.append(found)
        elif verdict.is_redone and not is_shown:
            text = f"it does the work of {start.source} a second time"
            start.differences.append(Difference("state", text))
        if verdict.is_next_save and start.is_open:
            start.has_position = True
            yield from self._conclude(start, model)

    def begin(self, model: int, start: Start) -> Iterator[Action]:
        """A job whose files have changed goes on only if it can show that it is the same."""
        self.starts[model] = start
        since = self._job.since_trail
        trail = start.trail
        is_due = since.needs_replay and since.files and start.training and self._is_chosen(start)
        if not is_due or (trail and any(trail.steps.values())):
            return
        save = start.save
        if save and save.rescue and self._has_earlier(save, self._known.saves.own, math.inf):
            yield from self.stop(start, f"{since.description}, and it has no replay", BETTER_SAVE)
        else:
            yield job_changed(f"{since.description}, and no recorded step can show it to be alike")

    def on_good_save(self, save: Save) -> Iterator[Action]:
        """Conclude the starts that it lies beyond. An earlier fold's may be verified this late."""
        for model, start in self.starts.items():
            began_at = start.save.step if start.save else 0
            if start.is_open and (save.model, save.step) > (model, began_at):
                yield from self._conclude(start, model)

    def conclude_all(self) -> Iterator[Action]:
        """The attempt, or a stage of it, is over: judge by what there is."""
        for model, start in self.starts.items():
            if start.is_open:
                yield from self._conclude(start, model)

    def _conclude(self, start: Start, model: int) -> Iterator[Action]:
        start.is_open = False
        saved = [f for own in start.save.fingerprints.values() for f in own] if start.save else []
        label = self.new_optimizers.get(model)
        if start.kind == "full" and label and any(each.has_state for each in saved):
            start.kind = "weights-only"
            text = f"unlike other ranks, {label} did not load its optimizer's state"
            start.differences.append(Difference("state", text))
            yield Resumed(start.save, start.kind)
        replays = self._replays(model)
        differences = self._differences(model) + self._if_loop_was_left(start, replays)
        if differences:
            what = f"The resume from {start.source}" if start.is_resume else "The start from step 0"
            texts = "; ".join(each.text for each in differences[:3])
            yield Exactness(False, f"{what} is not exact: {texts}.")
            return
        has_position = start.has_position or show_position(replays)
        is_exact = has_position and any(replay.shows_sameness for replay in replays)
        since = self._job.since_trail
        # A few steps do not read all of the data, so they cannot show that it is the same.
        self._has_unproven |= start.is_resume and not set(since.files) <= set(since.code)
        if is_exact:
            yield Exactness(None if self._has_unproven else True, save=start.save)
        else:
            yield self.unproven()
        if start.is_resume and since.files and since.needs_replay:
            yield Warn(
                f"{since.description}. The next steps are as before, so the job goes on from"
                f" {start.source}, which was trained before that change. To start afresh, stop it"
                " and remove its output folder."
            )
        if start.is_resume and any(each.has_other_draws for each in replays):
            self.with_other_draws.add(model)
        if start.kind == "full" and (start.save or is_exact):
            yield Resumed(start.save, "full", start.trail)
            step = start.save.step if start.save else start.trail and start.trail.step
            how = (
                "and repeats its recorded steps" if is_exact else "with no replay to prove it exact"
            )
            yield Confirm(f"Confirmed: resumed at step {step} (full), {how}.", "full")

    def unproven(self) -> Exactness:
        """One training that cannot be compared keeps the attempt from being called exact."""
        self._has_unproven = True
        return Exactness(None)

    def _if_loop_was_left(self, start: Start, replays: list[Replay]) -> list[Difference]:
        """It may have ended its training there, or only paused."""
        is_inside = any(replay.steps[0].loop == start.last_loop for replay in replays)
        text = "it had left its loop at that step, and now trains on"
        return [Difference("state", text)] if start.had_left_loop and is_inside else []


def _stopped(start: Start, text: str, cure: str, *details: str) -> Iterator[Action]:
    start.is_open = False
    start.is_stopped = True
    yield Resumed(None, "none")
    yield Exactness(False)
    yield alarm(f"{text} It was stopped before it saved.", cure, RESUME_FAILED, *details)


def _starts_again_by_design(start: Start, difference: Difference) -> bool:
    """A script that loads only weights means to begin a loop with them."""
    return start.kind == "weights-only" and difference.has_started_again
