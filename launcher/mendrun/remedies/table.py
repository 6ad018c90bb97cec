"""The remedies, in the order in which a rung's are applied. A new one is one file and one row."""

from mendrun.job.job import Job
from mendrun.policy.schema import Rung
from mendrun.remedies import (
    allocator,
    investigate,
    learning_rate,
    loader_workers,
    micro_batch,
    padding,
    passed,
    port,
    precision,
    skip_steps,
    unused_parameters,
)
from mendrun.remedies.types import CheckResult, Machine, Remedy, TrainingStart

REMEDIES = (
    Remedy("precision", precision.apply, precision.check),
    Remedy("padding_side", padding.apply, padding.check),
    Remedy("micro_batch", micro_batch.apply, micro_batch.check),
    Remedy("loader_workers", loader_workers.apply, loader_workers.check),
    Remedy("allocator", allocator.apply, allocator.check),
    Remedy("port", port.apply, port.check),
    Remedy("find_unused_parameters", unused_parameters.apply, unused_parameters.check),
    Remedy("scale_lr", learning_rate.apply, learning_rate.check),
    Remedy("investigate", investigate.apply, investigate.check),
    Remedy("skip_steps", skip_steps.apply, skip_steps.check),
    Remedy("env", passed.apply_variables, passed.check),
    Remedy("args", passed.apply_arguments, passed.check),
)


def apply_rung(job: Job, rung: Rung, machine: Machine) -> Job:
    """Raises CannotApply unless every action of the rung fits the job."""
    for remedy in REMEDIES:
        if getattr(rung, remedy.key):
            job = remedy.apply(job, rung, machine)
    return job


def check_remedies(job: Job, start: TrainingStart) -> list[CheckResult]:
    return [remedy.check(job, start) for remedy in REMEDIES]
