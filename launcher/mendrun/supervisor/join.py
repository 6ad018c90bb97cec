"""Brings this node to the others' starting point: at first, after a requeue, or on its return."""

import time
from dataclasses import replace

from mendrun import exits
from mendrun.checkpoints.choose import close_saves, forget_deleted
from mendrun.cluster.cluster import RendezvousError
from mendrun.cluster.messages import JoinRequest, RunProgress
from mendrun.job.job import Job
from mendrun.record.folder import RunFolder
from mendrun.record.journal import Journal
from mendrun.record.summary import NO_PART, AttemptSummary, Summary
from mendrun.recovery.decide import interruption
from mendrun.recovery.launch_rules import with_missed_rungs
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Decision, Restart, Stop
from mendrun.supervisor import before_launch
from mendrun.supervisor.outcome.resume_point import note_output_folders
from mendrun.supervisor.services import Services
from mendrun.text import display_path

_NEVER_MET = (
    "The job's nodes have never met, so it is not retried.\nCure: Make the master address or the"
    " rendezvous endpoint name the job's first node, and not the host that it was submitted from."
    " Start mendrun on every node, and open that port between them."
)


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
    return not job.launch.has_spare_rank and before_launch.starts_as_given(job, services)


def may_be_spare(job: Job, services: Services) -> bool:
    """Say whether the launcher would take whichever nodes come first, as with c10d."""
    rendezvous = services.cluster.rendezvous
    return rendezvous is not None and rendezvous.rank is None and job.launch.nnodes[1] > 1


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
        node_failures=state.node_failures,
        replaced_at=state.replaced_at,
    )
    knows_job = bool(job.program.options) or job.observed.seen or job.observed.passes_per_step > 0
    return JoinRequest(
        bf16=services.hardware.bf16,
        progress=progress,
        knows_job=knows_job,
        unfit=unfit,
        faulty_nodes=(services.cluster.machine,) if unfit else (),
    )


def without_answer(ending_signal: int | None) -> Stop:
    if ending_signal:
        return interruption(ending_signal)
    return Stop("stopped", exits.RETRY_ELSEWHERE, "This node has lost touch with the job.")


def without_others(error: RendezvousError, journal: Journal) -> Stop:
    """Nodes that have never met would not meet after a requeue either."""
    if error.code == exits.SOUND:
        return Stop("succeeded", error.code, "The job has finished without this spare node.")
    top = RunFolder(journal.folder.root).read_summary()
    attempts = [*map(vars, journal.summary.attempts), *top.get("attempts", ())]
    if error.has_met_nobody and not any(attempt.get("last_step") for attempt in attempts):
        return Stop("stopped", exits.HOPELESS, f"{error}\n{_NEVER_MET}", "user_error")
    return Stop("stopped", error.code, str(error))


def catch_up(job: Job, state: RunState, answer: JoinRequest, services: Services) -> Decision:
    """Take over the attempts and the remedies that this node has missed."""
    if answer.unfit:
        return _refuse(answer.unfit, answer.faulty_nodes)
    progress = answer.progress
    if services.cluster.machine in state.bad_nodes and not services.cluster.leads:
        services.journal.warn("This node has failed before, and is used since there is no other.")
    _add_missed_attempts(services.journal.summary, progress)
    state = replace(
        state,
        bf16=answer.bf16,
        history=progress.history,
        failed_step=progress.failed_step,
        numbers_failed=progress.numbers_failed,
        nodes=progress.nodes,
        progress_from=progress.progress_from,
        node_failures=progress.node_failures,
        replaced_at=progress.replaced_at,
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
        summary.attempts.append(AttemptSummary(cause, explanation=NO_PART, started=time.time()))
    for attempt, cause in zip(summary.attempts, progress.causes, strict=False):
        attempt.cause = cause
        summary.cause = cause or summary.cause
