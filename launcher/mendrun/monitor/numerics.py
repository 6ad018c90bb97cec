"""Raises an alarm when the job's own training has gone wrong: NaN, skipped updates or a climb.

One trial of a sweep may blow up. Where the script trains model after model, only the last one can
fail the job, and not if it is a trial that the script itself has given up.
"""

import math
from collections.abc import Iterator

from mendrun.causes import Cause
from mendrun.checkpoints.save import Baseline
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.evidence import Climb
from mendrun.monitor.actions import Action, Alarm, Detector, Usage, Warn
from mendrun.monitor.workers import Training, Worker, Workers
from mendrun.probe.protocol import FirstUpdate, Message, NonfiniteWeights, OptimizerCreated, Step

# The first model of a loop may be a sweep's first trial, or the only one. It gets this long to end.
FIRST_TRIAL_SECONDS = 300.0
_STEPS_FAR_ABOVE_AT_END = 5


class NumericsDetector(Detector):
    """Follows each rank's bad steps, and the loss range of the lowest rank that has a loss."""

    def __init__(self, workers: Workers, patience: int, climb_fails: bool) -> None:
        self._workers, self._patience = workers, patience
        self.climb_fails = climb_fails  # or else it only warns
        self.losses: list[
            tuple[int, float, float]
        ] = []  # step, time and loss, until they are taken
        self._owner: Worker | None = None
        self._repeats: set[Worker] = set()  # they run a program that has already trained once
        self._bad_since: dict[Training, float] = {}

    def on_message(self, worker: Worker, message: Message, now: float) -> Iterator[Action]:
        if worker.is_helper:
            return
        if isinstance(message, Step) and message.is_read:
            training = worker.trainings[message.model]
            self._follow_loss(worker, training, message)
            # Judged at once: several steps arrive together, and the run may be over by the last.
            if training is worker.main and training.bad_run.since:
                yield from self._judge(worker, training, now)
            elif training is worker.main and message.learns:
                yield Warn("The loss is NaN or infinite, but the gradients and weights are not.")
        elif isinstance(message, NonfiniteWeights) and worker.main:
            yield from self._judge(worker, worker.main, now)
        elif isinstance(message, FirstUpdate | OptimizerCreated):
            yield from self._begin_model(worker)

    def _follow_loss(self, worker: Worker, training: Training, step: Step) -> None:
        if not step.updated or step.loss is None:
            return
        owner = self._owner
        if owner is None or not owner.is_alive or (worker.rank or 0) < (owner.rank or 0):
            self._owner = worker if owner is None or worker in self._workers.ranks else owner
        if worker is not self._owner:
            return
        number = self._workers.base_of(training) + step.number
        if training is worker.main:
            self.losses.append((number, step.time, step.loss))
        dtypes = worker.first_update and worker.first_update.setup.dtypes
        if math.isfinite(step.loss) and not (dtypes and dtypes.hidden_scale):
            training.loss_range.see(number, step.loss)

    def _begin_model(self, worker: Worker) -> Iterator[Action]:
        finished = self._workers.finished_before(worker)
        if any(other.program == worker.program for other in finished):
            self._repeats.add(worker)
        earlier = [(other, other.main) for other in finished if other.main]
        if worker.earlier_models:
            earlier += [(worker, t) for t in worker.trainings.values() if t is not worker.main]
        if any(self._problem(owner, training, ended=True) for owner, training in earlier):
            yield Warn(
                "An earlier model of this job ended on NaN, and the job went on to the next."
            )

    def _judge(self, worker: Worker, training: Training, now: float) -> Iterator[Action]:
        if now < training.may_roll_back_until and not training.bad_run.cause(self._patience):
            return
        problem = self._problem(worker, training, ended=False)
        if problem and not self._may_be_trial(worker, training, now):
            yield Alarm(problem)

    def _may_be_trial(self, worker: Worker, training: Training, now: float) -> bool:
        if worker in self._repeats:
            return True
        if training.first_update.is_next_stage:
            return False
        is_alike = any(
            other is not training and other.first_update.shapes == training.first_update.shapes
            for other in worker.trainings.values()
        )
        if is_alike or (worker.earlier_models and training.first_update.in_loop):
            return True
        since = self._bad_since.setdefault(training, now)
        is_in_loop = training.first_update.in_loop or worker.is_in_shell_loop
        return is_in_loop and now - since < FIRST_TRIAL_SECONDS

    def _problem(self, worker: Worker, training: Training, ended: bool) -> Diagnosis | None:
        base, run = self._workers.base_of(training), training.bad_run
        # A script that rolls back by itself may have mended its weights since they were checked.
        is_poisoned = training.nonfinite_at and training.final_weights is not True
        if is_poisoned or (ended and training.final_weights is False):
            since = base + min(
                filter(None, (run.since, training.nonfinite_at, training.step, 1 << 62))
            )
            text = f"The weights are NaN or infinite; the first sign was on step {since}."
            return Diagnosis("nonfinite", text, rank=(self.first_bad or worker).rank)
        if ended and training.quit_at_nan and not _is_rejected_trial(worker, training):
            text = (
                f"The script ended its training at a NaN loss, on step {base + training.step + 1}."
            )
            return Diagnosis("nonfinite", text, rank=worker.rank)
        cause: Cause | None = run.cause(self._patience, ended)
        step = f"since step {base + (run.since or 0)}"
        if cause == "nonfinite":
            return Diagnosis(cause, f"The loss has been NaN or infinite {step}.", rank=worker.rank)
        scale = f", with the loss scale at {run.scale:g}" if run.scale else ""
        text = f"Every update {step} was skipped for non-finite gradients{scale}."
        return Diagnosis(cause, text, rank=worker.rank) if cause else None

    def on_tick(self, workers: Workers, usage: Usage, now: float) -> Iterator[Action]:
        worker, training = self._owner, self._followed
        if not (worker and training and training.loss_range.steps_far_above >= self._patience):
            return
        if self.climb_fails and not self._may_be_trial(worker, training, now):
            yield Alarm(Diagnosis("diverged", "The loss has stayed far above its earlier range."))
        else:
            yield Warn(
                f"The loss has been far above its earlier range since step"
                f" {training.loss_range.since}. If that is not by design, the learning rate is the"
                " likely cause."
            )

    def on_exit(self, workers: Workers, usage: Usage) -> Iterator[Action]:
        for worker in workers.main:
            if worker.main and (problem := self._problem(worker, worker.main, ended=True)):
                yield Alarm(problem)

    @property
    def _followed(self) -> Training | None:
        return self._owner.main if self._owner else None

    @property
    def first_bad(self) -> Worker | None:
        """The rank whose run of bad steps began first."""
        bad = {w: w.main.bad_run.since for w in self._workers.main if w.main}
        return min(filter(bad.get, bad), key=lambda worker: bad[worker] or 0, default=None)

    @property
    def first_bad_step(self) -> int | None:
        mains = [worker.main for worker in self._workers.main if worker.main]
        steps = [self._workers.base_of(t) + t.bad_run.since for t in mains if t.bad_run.since]
        steps += [self._workers.base_of(t) + t.step + 1 for t in mains if t.quit_at_nan]
        return min(steps, default=None)

    @property
    def trouble_since(self) -> int | None:
        """The first step of the bad run or the climb that the job is in."""
        climb = self._followed.loss_range.since if self._followed else None
        mains = [worker.main for worker in self._workers.main if worker.main]
        poisoned = [self._workers.base_of(t) + t.nonfinite_at for t in mains if t.nonfinite_at]
        return min(filter(None, (self.first_bad_step, climb, *poisoned)), default=None)

    @property
    def climb(self) -> Climb | None:
        """One that lasted long enough to be the cause of what followed."""
        losses = self._followed.loss_range if self._followed else None
        end = self.first_bad_step or self._workers.position[1]
        if losses and losses.since is not None and end - losses.since > 3:
            return Climb(losses.since, losses.low, losses.latest)
        return None

    @property
    def doubt(self) -> str | None:
        """Why a training that ran to its end cannot be called sound."""
        mains = [worker.main for worker in self._workers.main if worker.main]
        if any(each.bad_run.ends_on_nan or each.quit_at_nan for each in mains):
            return "its last loss was NaN or infinite"
        if any(each.bad_run.futile_skips > 1 and not each.bad_run.scale for each in mains):
            return "its last updates were dropped, since their gradients were not finite"
        followed = self._followed
        if followed and followed.loss_range.steps_above_first >= _STEPS_FAR_ABOVE_AT_END:
            return "its loss ended far above the lowest level that it had held"
        return None

    def baseline(self, model: int, step: int) -> Baseline:
        """For a save of this step."""
        worker = self._owner or next(iter(self._workers.ranks), None)
        training = worker.trainings.get(model) if worker else None
        if training is None:
            return Baseline()
        own = step - self._workers.base_of(training)
        losses = training.loss_range
        return Baseline(
            level=losses.level,
            limit=losses.limit,
            top=losses.top,
            far=losses.first_far,
            risen_at=losses.risen_at if (losses.since or 0) <= step else None,
            first_checksums=training.first_checksums,
            is_known=True,
            rate=training.rate_at(own),
        )


def _is_rejected_trial(worker: Worker, training: Training) -> bool:
    """Whether the script's loop has trained the same model soundly before, at another rate."""
    return training.first_update.in_loop and any(
        other.first_update.shapes == training.first_update.shapes
        and not math.isclose(other.first_rate, training.first_rate)
        and not (other.quit_at_nan or other.bad_run.since or other.nonfinite_at)
        for other in worker.trainings.values()
        if other.step and other.is_fresh and training.is_fresh
    )
