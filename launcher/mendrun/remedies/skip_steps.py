"""Steps over a bad batch: after the rollback, the probe makes its update a no-op."""

from mendrun.errors import CannotApply
from mendrun.job.job import Job
from mendrun.policy.schema import Rung
from mendrun.remedies.types import CheckResult, Machine, TrainingStart
from mendrun.text import number_ranges

# The model is wrecked by a spike's first step, so the loss cannot show where the spike ends.
AUTO_STEPS = 10


def apply(job: Job, rung: Rung, machine: Machine) -> Job:
    """After a NaN, `auto` names no step: the gradients show which ones are bad."""
    if not job.observed.probed:
        raise CannotApply("the probe does not reach the workers")
    is_nan = machine.cause in ("nonfinite", "loss_scale_collapse")
    if is_nan and machine.max_skipped and not job.remedies.live.drops_nonfinite:
        change = f"dropping updates whose gradients are not finite, {machine.max_skipped} at most"
        job = job.with_live(drops_nonfinite=True).noting(change)
    if is_nan and rung.skip_steps == "auto":
        return job
    if not machine.failed_step:
        raise CannotApply("no step has failed")
    first = machine.bad_since if machine.cause == "diverged" else None
    first = first or machine.failed_step
    steps = range(
        first, first + (AUTO_STEPS if rung.skip_steps == "auto" else rung.skip_steps or 0)
    )
    live = job.remedies.live
    earlier = live.skipped_steps if live.skipped_model == machine.model else ()
    job = job.with_live(
        skipped_steps=tuple(sorted({*earlier, *steps})), skipped_model=machine.model
    )
    return job.with_remedies(numerics_changed=True).noting(f"skipping {_named(steps)}")


def check(job: Job, start: TrainingStart) -> CheckResult:
    """Each skipped update is checked when it comes."""
    return CheckResult()


def _named(steps: range) -> str:
    return f"step{'s' * (len(steps) > 1)} {number_ranges(steps)}"
