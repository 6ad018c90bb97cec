"""Points a restart at its checkpoint, or says why the job cannot go on from it."""

from dataclasses import replace

from mendrun import exits
from mendrun.errors import CannotApply
from mendrun.job.job import Job
from mendrun.policy.schema import Policy
from mendrun.policy.units import duration_text
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Decision, Restart, ResumeOptions, Stop
from mendrun.remedies.resume import resume_from
from mendrun.remedies.types import Machine
from mendrun.text import display_path


def resuming(
    policy: Policy, job: Job, checkpoints: ResumeOptions, work: float, form: int = 0
) -> Job:
    """Raises CannotApply where a restart from step 0 would throw too much `work` away."""
    reason = "there is no checkpoint to resume from"
    if checkpoints.point:
        try:
            return resume_from(job, checkpoints.point, policy.checkpoints.resume, form)
        except CannotApply as why:
            if not (job.profile and job.profile.cannot_resume):
                raise
            reason = str(why)
    limit = policy.restarts.max_lost_work
    if work > limit:
        raise CannotApply(
            f"{reason}, and {duration_text(round(work))} of training is more than"
            f" restarts.max_lost_work ({duration_text(limit)}) allows to be redone"
        )
    return replace(job, resume=None)


def after_progress(policy: Policy, state: RunState, checkpoints: ResumeOptions) -> RunState:
    point = checkpoints.point
    if point is None or not checkpoints.is_progress:
        return state
    return state.after_save(policy, (checkpoints.model, point.step))


def resume_run(
    policy: Policy, restart: Restart, checkpoints: ResumeOptions, machine: Machine
) -> Decision:
    """Go on with a run that no failure has stopped: after a requeue, or with another node."""
    try:
        job = resuming(policy, restart.job, checkpoints, work=0.0)
    except CannotApply as why:
        return Stop("stopped", exits.HOPELESS, f"The unfinished run cannot go on: {why}.")
    state = after_progress(policy, restart.state, checkpoints)
    return check_resumable(replace(restart, job=job, state=state), checkpoints, machine)


def check_resumable(decision: Decision, checkpoints: ResumeOptions, machine: Machine) -> Decision:
    """A resume point that these nodes cannot use ends the run."""
    if isinstance(decision, Stop):
        return decision
    if checkpoints.refusal:
        return Stop("stopped", exits.HOPELESS, f"The job was not restarted: {checkpoints.refusal}.")
    point, saved_on = checkpoints.point, decision.state.nodes
    if point and checkpoints.world_size and machine.nodes and saved_on not in (0, machine.nodes):
        text = (
            f"{display_path(point.path)} is sharded for {checkpoints.world_size} ranks on"
            f" {saved_on} nodes, and cannot be resharded for the {machine.nodes} that the job has"
            f" now. Run it again on {saved_on} nodes."
        )
        return Stop("stopped", exits.RETRY_ELSEWHERE, text)
    work = checkpoints.work if decision.job.resume else 0.0
    return replace(decision, state=replace(decision.state, work=work))
