"""Shrinks the micro-batch and accumulates more, so that the global batch stays the same."""

from math import isqrt

import re2

from mendrun.errors import CannotApply
from mendrun.job.batches import Batch, find_batch
from mendrun.job.job import Job
from mendrun.policy.schema import Rung
from mendrun.remedies.types import CheckResult, Machine, TrainingStart

CURE = (
    "Keep the batch whole: use a loss with gradient caching (such as"
    " CachedMultipleNegativesRankingLoss), turn on activation checkpointing, or shorten the inputs."
)
_COMPARES = "its loss compares the samples of a micro-batch with each other"
_BATCH_NORM = "BatchNorm takes its statistics from the smaller micro-batch"


def apply(job: Job, rung: Rung, machine: Machine) -> Job:
    return halve_micro_batch(job)


def check(job: Job, start: TrainingStart) -> CheckResult:
    """An epoch's last step can be short, so the loaders and frameworks may vouch for it too."""
    if not job.remedies.micro_batch:
        return CheckResult()
    size, passes_before = job.remedies.micro_batch
    if start.setup.compares_samples:
        return CheckResult(other_objective=_COMPARES)
    if why := _known_batch_loss(job, start.setup.modules):
        return CheckResult(other_objective=why)
    settings = [item for each in start.settings for item in each.values.items()]
    is_declared = any("batch_size" in key and value == size for key, value in settings)
    if start.batches > max(passes_before, 1) or size in start.setup.batch_sizes or is_declared:
        difference = _BATCH_NORM if start.setup.has_batch_norm else ""
        return CheckResult(f"{start.batches} micro-batches a step", difference=difference)
    return CheckResult(problem=f"{start.label} does not use a micro-batch of {size}")


def halve_micro_batch(job: Job) -> Job:
    if job.profile and job.profile.fixed_micro_batch:
        raise CannotApply(job.profile.fixed_micro_batch)
    if why := job.remedies.fixed_micro_batch or _known_batch_loss(job, job.observed.modules):
        raise CannotApply(f"that would be another objective, since {why}. {CURE[:-1]}")
    batch = find_batch(job)
    size = size_of(job, batch)
    if size < 2:
        raise CannotApply("the micro-batch is already 1")
    if not batch.accumulations and not batch.totals:
        raise CannotApply("the job has no gradient accumulation, so its global batch would change")
    # An odd size cannot be halved without changing the global batch.
    factor = next((n for n in range(2, isqrt(size) + 1) if size % n == 0), size)
    for setting in batch.sizes:
        if setting.number == size:
            job = job.set(setting, size // factor)
    for setting in batch.accumulations:
        if setting.number in (batch.accumulation, None):
            job = job.set(setting, batch.accumulation * factor)
    proof = (size // factor, job.observed.passes_per_step)
    return job.with_remedies(micro_batch=proof, numerics_changed=True)


def _known_batch_loss(job: Job, modules: tuple[str, ...]) -> str:
    patterns = job.spellings.batch_losses
    known = (name for name in modules if any(re2.fullmatch(p, name.lower()) for p in patterns))
    return next((f"{name} compares the samples of a micro-batch" for name in known), "")


def with_whole_batch(job: Job, why: str) -> Job:
    """Take the smaller micro-batch back, for good."""
    batch = find_batch(job)
    ours = {setting.address for setting in (*batch.sizes, *batch.accumulations)}
    edits = tuple(edit for edit in job.remedies.edits if edit.address not in ours)
    job = job.with_remedies(edits=edits, micro_batch=None, fixed_micro_batch=why)
    live = job.remedies.live
    is_changed = job.remedies.precision or live.lr_scale or live.skipped_steps
    return job.with_remedies(numerics_changed=bool(is_changed)).noting(
        "the micro-batch is as given"
    )


def size_of(job: Job, batch: Batch) -> int:
    if batch.sizes:
        return batch.sizes[0].number or 0
    if not (batch.totals and batch.accumulations):
        raise CannotApply("no setting for the micro-batch was found")
    # The program works it out from the other two.
    per_pass = (batch.totals[0].number or 0) // batch.accumulation
    return per_pass if per_pass in job.observed.batch_sizes else per_pass // (job.ranks or 1)
