"""Points a restart at its checkpoint, or says why the job cannot go on from it."""

from dataclasses import replace

from mendrun import exits
from mendrun.errors import CannotApply
from mendrun.job.job import Job
from mendrun.policy.schema import Policy
from mendrun.policy.units import duration_text
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Decision, Restart, ResumeOptions, Stop
from mendrun.remedies.resume import resume_from
from mendrun.remedies.types import Machine
from mendrun.text import display_path


def resuming(
    policy: Policy, job: Job, checkpoints: ResumeOptions, work: float, form: int = 0
) -> Job:
    """Point the job at its checkpoint. Raises CannotApply if step 0 would redo too much `work`.

    Any other may resume by itself from a save that mendrun cannot read, which its relaunch shows.
    """
    reason = job.profile.cannot_resume if job.profile else None
    if checkpoints.point:
        try:
            return resume_from(job, checkpoints.point, policy.checkpoints.resume, form)
        except CannotApply:
            if not reason:
                raise
    limit = policy.restarts.max_lost_work
    if reason and work > limit:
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


def refusal_to_start_afresh(policy: Policy, job: Job, result: AttemptResult) -> Stop | None:
    """The job has turned out not to be the one that was interrupted."""
    assert result.diagnosis is not None
    limit = policy.restarts.max_lost_work
    work = result.work if job.resume else 0.0
    why = "Its code was edited while it ran, so it was not restarted."
    if job.since_trail.is_rerun or not job.since_trail.code:
        if work <= limit:
            return None
        why = (
            f"Starting afresh would leave {duration_text(round(work))} of training behind, which"
            f" is more than restarts.max_lost_work ({duration_text(limit)})."
        )
    cure = (
        "Cure: To go on from the last checkpoint all the same, run the command again with"
        " --mend-resume. Without that option it starts afresh."
    )
    text = "\n".join([result.diagnosis.explanation, why, cure])
    return Stop("stopped", exits.HOPELESS, text, "user_error")


def check_resumable(decision: Decision, checkpoints: ResumeOptions, machine: Machine) -> Decision:
    """A resume point that these nodes cannot use ends the run."""
    if isinstance(decision, Stop):
        return decision
    if checkpoints.refusal:
        return Stop("stopped", exits.HOPELESS, f"The job was not restarted: {checkpoints.refusal}.")
    point = checkpoints.point
    saved_on = decision.state.nodes
    if point and checkpoints.world_size and machine.nodes and saved_on not in (0, machine.nodes):
        text = (
            f"{display_path(point.path)} is sharded for {checkpoints.world_size} ranks on"
            f" {saved_on} nodes, and cannot be resharded for the {machine.nodes} that the job has"
            f" now. Run it again on {saved_on} nodes."
        )
        return Stop("stopped", exits.RETRY_ELSEWHERE, text)
    work = checkpoints.work if decision.job.resume else 0.0
    return replace(decision, state=replace(decision.state, work=work))
