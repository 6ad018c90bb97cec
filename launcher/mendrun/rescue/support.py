"""Says whether a job can be rescued at all, and before which signals."""

import signal
from collections.abc import Collection

from mendrun.job.job import Job, Remedies
from mendrun.policy.schema import Policy
from mendrun.probe.protocol import Rescuable

NO_SNAPSHOTS = "the job has a training loop of its own, and rescue.snapshots is off"


def why_off(policy: Policy, remedies: Remedies, observe: bool) -> str:
    """Say why the run makes no rescues, whatever loop its job has. Empty if it does."""
    if observe:
        return "mendrun only observes the job"
    if not policy.rescue.enabled:
        return "rescue.enabled is off"
    return "the job could not resume from one" if remedies.no_rescue else ""


def loads_checkpoints(policy: Policy, job: Job) -> bool:
    """Say whether a framework's rescue could be of use to this job. A snapshot needs no loader."""
    return not (job.profile and job.profile.cannot_resume and not policy.checkpoints.resume)


def rescue_signals(policy: Policy, ending: Collection[int]) -> tuple[int, ...]:
    """List the `ending` signals before which the job saves. A Ctrl-C's user will not wait."""
    named = {int(signal.Signals[f"SIG{name}"]) for name in ("TERM", *policy.slurm.warnings)}
    return tuple(sorted(each for each in named if each in ending and each != signal.SIGINT))


def describe_support(loop: Rescuable, mid_step_obstacle: str = "", timed_obstacle: str = "") -> str:
    if timed_obstacle:
        return f"{describe_support(loop)} It gets no timed snapshots, since {timed_obstacle}."
    if loop.snapshots_of and mid_step_obstacle:
        return (
            f"A snapshot of {loop.snapshots_of} is taken when the job is told to stop. None can be"
            f" taken at a failure, since {mid_step_obstacle}."
        )
    if loop.snapshots_of:
        when = "fails" if loop.is_replicated else "raises one exception on all ranks"
        return (
            f"A snapshot of {loop.snapshots_of} is taken when the job is told to stop, or {when}."
        )
    if loop.is_replicated:
        return f"{loop.framework} is made to save when the job fails or is told to stop."
    return (
        f"{loop.framework} is made to save when the job is told to stop, or all ranks raise"
        " one exception. Its state is sharded, so only a timed save helps when a rank dies."
    )
