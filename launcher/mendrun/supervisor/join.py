"""Brings this node to the others' starting point: at first, after a requeue, or on its return."""

import time
from dataclasses import replace

from mendrun import exits
from mendrun.checkpoints.choose import close_saves, forget_deleted
from mendrun.cluster.messages import JoinRequest, RunProgress
from mendrun.job.job import Job
from mendrun.record.summary import AttemptSummary, Summary
from mendrun.recovery.decide import interruption
from mendrun.recovery.launch_rules import with_missed_rungs
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Decision, Restart, Stop
from mendrun.supervisor import before_launch
from mendrun.supervisor.outcome.resume_point import note_output_folders
from mendrun.supervisor.services import Services
from mendrun.text import display_path


def reopen_run(job: Job, services: Services) -> None:
    folder = display_path(services.journal.folder.path)
    services.journal.tell("reopened", f"Going on with the unfinished run in {folder}.")
    note_output_folders(job, services.checkpoints)
    close_saves(services.checkpoints, services.wait_for_verdict)
    forget_deleted(services.checkpoints)


def may_launch_early(job: Job, services: Services) -> bool:
    """Say whether the launcher would wait. An elastic job's would break into a running attempt."""
    rendezvous = services.cluster.rendezvous
    if rendezvous is None or rendezvous.is_elastic or rendezvous.is_port_taken():
        return False
    return before_launch.starts_as_given(job, services)


def leave_if_spare(unfit: str, services: Services) -> Stop | None:
    """Take this unfit node out of an elastic job, if the others can do without it."""
    cluster = services.cluster
    if not (cluster.rendezvous and cluster.rendezvous.is_elastic) or cluster.rendezvous.may_lead():
        return None
    cluster.go_alone()
    return _refuse(unfit, (cluster.name,))


def request_of(
    job: Job, state: RunState, services: Services, unfit: str | None = None
) -> JoinRequest:
    progress = RunProgress(
        causes=tuple(attempt.cause for attempt in services.journal.summary.attempts),
        applied=state.applied,
        history=state.history,
        failed_step=state.failed_step,
        numbers_failed=state.numbers_failed,
        nodes=state.nodes,
        progress_from=state.progress_from,
    )
    knows_job = bool(job.program.options) or job.observed.seen or job.observed.passes_per_step > 0
    return JoinRequest(
        bf16=services.hardware.bf16,
        progress=progress,
        knows_job=knows_job,
        unfit=unfit,
        faulty_nodes=(services.cluster.name,) if unfit else (),
    )


def without_answer(ending_signal: int | None) -> Stop:
    if ending_signal:
        return interruption(ending_signal)
    return Stop("stopped", exits.RETRY_ELSEWHERE, "This node has lost touch with the job.")


def catch_up(job: Job, state: RunState, answer: JoinRequest, services: Services) -> Decision:
    """Take over the attempts and the remedies that this node has missed."""
    if answer.unfit:
        return _refuse(answer.unfit, answer.faulty_nodes)
    progress = answer.progress
    _add_missed_attempts(services.journal.summary, progress)
    state = replace(
        state,
        bf16=answer.bf16,
        history=progress.history,
        failed_step=progress.failed_step,
        numbers_failed=progress.numbers_failed,
        nodes=progress.nodes,
        progress_from=progress.progress_from,
    )
    if progress.causes and not answer.knows_job and services.cluster.rendezvous:
        return Restart(replace(job, resume=None), state, is_rehearsal=True)
    missed = progress.applied[len(state.applied) :]
    job = with_missed_rungs(services.policy, job, missed, services.machine(state))
    return Restart(job, replace(state, applied=progress.applied))


def _refuse(unfit: str, faulty_nodes: tuple[str, ...]) -> Stop:
    text = f"Not launched: {unfit}. The job should be retried on other nodes."
    return Stop("stopped", exits.RETRY_ELSEWHERE, text, "gpu_hardware", faulty_nodes=faulty_nodes)


def _add_missed_attempts(summary: Summary, progress: RunProgress) -> None:
    for cause in progress.causes[len(summary.attempts) :]:
        text = "This node had no part in it."
        summary.attempts.append(AttemptSummary(cause, explanation=text, started=time.time()))
    for attempt, cause in zip(summary.attempts, progress.causes, strict=False):
        attempt.cause = cause
        summary.cause = cause or summary.cause
