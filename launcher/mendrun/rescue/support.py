"""Says whether a job can be rescued at all, and before which signals."""

import signal
from collections.abc import Collection

from mendrun.job.job import Job, Remedies
from mendrun.policy.schema import Policy
from mendrun.probe.protocol import Rescuable

PLAIN_LOOP = (
    "a rescue needs Trainer, Lightning's Trainer or Composer, and the job trains in another way,"
    " such as a training loop of its own"
)


def why_off(policy: Policy, remedies: Remedies, observe: bool) -> str:
    """Say why the run makes no rescues, whatever loop its job has. Empty if it does."""
    if observe:
        return "mendrun only observes the job"
    if not policy.rescue.enabled:
        return "rescue.enabled is off"
    return "the job could not resume from one" if remedies.no_rescue else ""


def could_resume(policy: Policy, job: Job) -> bool:
    """Say whether a rescue could be of any use to this job."""
    is_known_to_fail = job.profile and job.profile.cannot_resume and not policy.checkpoints.resume
    return not (is_known_to_fail or job.remedies.no_rescue)


def rescue_signals(policy: Policy, ending: Collection[int]) -> tuple[int, ...]:
    """List the `ending` signals before which the job saves. A Ctrl-C's user will not wait."""
    named = {int(signal.Signals[f"SIG{name}"]) for name in ("TERM", *policy.slurm.warnings)}
    return tuple(sorted(each for each in named if each in ending and each != signal.SIGINT))


def describe_support(loop: Rescuable) -> str:
    if loop.is_replicated:
        return f"{loop.framework} is made to save when the job fails or is told to stop."
    return (
        f"{loop.framework} is made to save when the job is told to stop, or all ranks raise"
        " one exception. Its state is sharded, so nothing is saved when a rank dies."
    )
