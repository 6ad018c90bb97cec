"""Brings the nodes to one starting point: at first, after a requeue, and when a node returns."""

import time
from dataclasses import replace

from mendrun import exits
from mendrun.checkpoints.choose import close_saves, forget_deleted
from mendrun.cluster.messages import JoinRequest, RunProgress
from mendrun.job.job import Job
from mendrun.record.summary import AttemptSummary, Summary
from mendrun.recovery.decide import interruption
from mendrun.recovery.launch_rules import with_missed_rungs
from mendrun.recovery.resume import resume_run
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Decision, Restart, Stop
from mendrun.supervisor import before_launch
from mendrun.supervisor.execute import execute
from mendrun.supervisor.outcome.resume_point import note_output_folders, waiter
from mendrun.supervisor.rounds import agree_on_checkpoint, ask_to_join, wait_for_all
from mendrun.supervisor.services import Services
from mendrun.text import display_path


def join(job: Job, state: RunState, services: Services) -> Decision:
    """A node with nothing to settle launches at once: its launcher waits for the others."""
    journal, rendezvous = services.journal, services.cluster.rendezvous
    unfit = before_launch.gpu_fault(services)
    if journal.summary.attempts:
        folder = display_path(journal.folder.path)
        journal.tell("reopened", f"Going on with the unfinished run in {folder}.")
        note_output_folders(job, services)
        close_saves(services.checkpoints, waiter(services))
        forget_deleted(services.checkpoints)
    elif not unfit and _may_launch_early(job, services):
        ask_to_join(JoinRequest(services.hardware.bf16, launched=True), services)
        before_launch.warn_of_findings(job, services)
        return Restart(job, state, is_early=True)
    if unfit and rendezvous and rendezvous.is_elastic and not rendezvous.may_lead():
        services.cluster.go_alone()  # the others can do without it
        return _refuse(unfit, (services.cluster.name,))
    if rendezvous:
        journal.tell("waiting", f"Waiting for the other nodes at {rendezvous.address}.")
    request = _request(job, state, services)
    faulty = (services.cluster.name,) if unfit else ()
    ask_to_join(replace(request, unfit=unfit, faulty_nodes=faulty), services)
    return start_together(job, state, services)


def _may_launch_early(job: Job, services: Services) -> bool:
    """An elastic job's launcher would not wait: it would break into a running attempt."""
    rendezvous = services.cluster.rendezvous
    if rendezvous is None or rendezvous.is_elastic or rendezvous.is_port_taken():
        return False
    return before_launch.starts_as_given(job, services)


def after_early_launch(state: RunState, services: Services) -> RunState | None:
    """None if another node had something to settle, so that the early launch met nobody."""
    answer = services.cluster.arrivals(JoinRequest)
    if answer and not answer.launched:
        services.journal.summary.attempts.pop()
        return None
    return replace(state, bf16=answer.bf16, nodes=services.cluster.size) if answer else state


def after_rehearsal(job: Job, state: RunState, services: Services) -> Decision:
    """Nothing of it counts but what it showed of the script."""
    services.journal.summary.attempts.pop()
    services.cluster.tell(halt=True)
    ask_to_join(replace(_request(job, state, services), knows_job=True), services)
    return start_together(job, state, services, "the nodes have met again")


def admit_nodes(job: Job, state: RunState, services: Services) -> Decision:
    close_saves(services.checkpoints, waiter(services))
    ask_to_join(_request(job, state, services), services)
    return start_together(job, state, services, "a node has joined")


def _request(job: Job, state: RunState, services: Services) -> JoinRequest:
    causes = tuple(attempt.cause for attempt in services.journal.summary.attempts)
    progress = RunProgress(
        causes,
        state.applied,
        state.history,
        state.failed_step,
        state.numbers_failed,
        state.nodes,
        state.progress_from,
    )
    knows_job = bool(job.program.options) or job.observed.seen or job.observed.passes_per_step > 0
    return JoinRequest(services.hardware.bf16, progress, knows_job=knows_job)


def start_together(
    job: Job, state: RunState, services: Services, reason: str = "the run was unfinished"
) -> Decision:
    """Wait for the nodes that have asked to join, and decide on their first launch."""
    policy, cluster = services.policy, services.cluster
    answer = cluster.arrivals(JoinRequest)
    if answer is None:
        ending = services.signals.first_ending
        lost = Stop("stopped", exits.RETRY_ELSEWHERE, "This node has lost touch with the job.")
        return interruption(ending) if ending else lost
    cluster.tell(halt=True)  # for those that launched early
    wait_for_all(services)
    if answer.unfit:
        return _refuse(answer.unfit, answer.faulty_nodes)

    progress = answer.progress
    _catch_up(services.journal.summary, progress)
    state = replace(
        state,
        bf16=answer.bf16,
        history=progress.history,
        failed_step=progress.failed_step,
        numbers_failed=progress.numbers_failed,
        nodes=progress.nodes,
        progress_from=progress.progress_from,
    )
    if progress.causes and not answer.knows_job and cluster.rendezvous:
        return Restart(replace(job, resume=None), state, is_rehearsal=True)
    missed = progress.applied[len(state.applied) :]
    job = with_missed_rungs(policy, job, missed, services.machine(state))
    launch = Restart(job, replace(state, applied=progress.applied))
    decision = before_launch.first_launch(launch, services)
    if isinstance(decision, Stop) or not progress.causes:
        return decision

    choice = agree_on_checkpoint(decision.job, AttemptResult(), services)
    restart = replace(decision, reason=reason)
    decision = resume_run(policy, restart, choice.checkpoints, services.machine(state))
    execute(decision, choice, services)
    return decision


def _refuse(unfit: str, faulty_nodes: tuple[str, ...]) -> Stop:
    text = f"Not launched: {unfit}. The job should be retried on other nodes."
    return Stop("stopped", exits.RETRY_ELSEWHERE, text, "gpu_hardware", faulty_nodes=faulty_nodes)


def _catch_up(summary: Summary, progress: RunProgress) -> None:
    for cause in progress.causes[len(summary.attempts) :]:
        text = "This node had no part in it."
        summary.attempts.append(AttemptSummary(cause, explanation=text, started=time.time()))
    for attempt, cause in zip(summary.attempts, progress.causes, strict=False):
        attempt.cause, summary.cause = cause, cause or summary.cause
