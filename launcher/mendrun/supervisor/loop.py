"""Takes a run through its attempts. Every node goes through this loop alike.

Nothing else starts a round, so the calls to `rounds` here are all that the nodes must keep in step.
"""

from dataclasses import replace
from functools import partial

from mendrun.checkpoints.choose import close_saves
from mendrun.job.job import Changes, Job
from mendrun.monitor.starts import JOB_CHANGED
from mendrun.recovery import verified
from mendrun.recovery.launch_rules import Forecast, decide_at_launch
from mendrun.recovery.resume import resume_run
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Decision, Restart, Stop
from mendrun.supervisor import announce, before_launch, execute, join, rounds
from mendrun.supervisor.afresh import start_afresh
from mendrun.supervisor.attempt.attempt import Attempt
from mendrun.supervisor.attempt.learn import learn
from mendrun.supervisor.outcome.evidence import stale_padding
from mendrun.supervisor.outcome.final_files import FinalCheck
from mendrun.supervisor.outcome.rescues import drop_unfit_snapshots, with_rescue_in_place
from mendrun.supervisor.outcome.resume_point import AgreedChoice
from mendrun.supervisor.services import Services
from mendrun.supervisor.state_file import with_stored
from mendrun.supervisor.wiring import result_of, run_attempt


def supervise(job: Job, state: RunState, services: Services) -> Stop:
    decision = _join(job, state, services)
    while isinstance(decision := rounds.agree_to_launch(decision, services), Restart):
        attempt = run_attempt(decision, services, partial(rounds.ask_to_join_launched, services))
        decision = _after_attempt(decision, attempt, services)
    if known := services.state_file.job:
        job = with_stored(job, known)
    template = services.policy.checkpoints.resume
    return with_rescue_in_place(decision, job, template, services.checkpoints, services.journal)


# Before the first launch, after a requeue, and when a node returns.


def _join(job: Job, state: RunState, services: Services) -> Decision:
    """Meet the other nodes. One with nothing to settle launches at once, as its launcher waits."""
    unfit = before_launch.gpu_fault(services)
    if services.journal.summary.attempts:
        join.reopen_run(job, services)
    elif not unfit and join.may_launch_early(job, services):
        rounds.ask_to_join_launched(services)
        before_launch.warn_of_findings(job, services)
        return Restart(job, state, is_early=True)
    if unfit and (stop := join.leave_if_spare(unfit, services)):
        return stop
    if rendezvous := services.cluster.rendezvous:
        services.journal.tell("waiting", f"Waiting for the other nodes at {rendezvous.address}.")
    rounds.ask_to_join(join.request_of(job, state, services, unfit), services)
    return _start_together(job, state, services)


def _start_together(
    job: Job, state: RunState, services: Services, reason: str = "the run was unfinished"
) -> Decision:
    """Wait for the nodes that have asked to join, and decide on their first launch."""
    answer = rounds.wait_for_joining(services)
    if answer is None:
        return join.without_answer(services.signals.first_ending)
    services.cluster.tell(halt=True)  # for those that launched early
    rounds.wait_for_all(services)
    launch = join.catch_up(job, state, answer, services)
    if isinstance(launch, Stop) or launch.is_rehearsal:
        return launch
    decision = _first_launch(launch, services)
    if isinstance(decision, Stop) or not answer.progress.causes:
        return decision
    choice = rounds.agree_on_checkpoint(decision.job, AttemptResult(), services)
    restart = replace(decision, reason=reason)
    machine = services.machine(launch.state)
    decision = resume_run(services.policy, restart, choice.checkpoints, machine)
    _restore(decision, choice, services)
    execute.prepare_restart(decision, choice, services)
    return decision


def _first_launch(launch: Restart, services: Services) -> Decision:
    """Apply the launch rules, and then answer each failure that any node knows will come."""
    policy = services.policy
    machine = services.machine(launch.state)
    decision = decide_at_launch(policy, launch, Forecast(), machine, services.observe)
    answered: list[Forecast] = []
    while True:
        certain = []
        if isinstance(decision, Restart):
            certain = before_launch.warn_of_findings(decision.job, services)
        own = next((forecast for forecast in certain if forecast not in answered), Forecast())
        forecast = rounds.agree_on_forecast(own, services)
        if forecast.cause is None:
            return decision
        answered.append(forecast)
        if isinstance(decision, Restart):
            services.journal.tell("finding", forecast.text, cause=forecast.cause)
            decision = decide_at_launch(policy, decision, forecast, machine)


def _after_rehearsal(job: Job, state: RunState, services: Services) -> Decision:
    """Meet again. Nothing of a rehearsal counts but what it showed of the script."""
    services.journal.summary.attempts.pop()
    services.cluster.tell(halt=True)
    rounds.ask_to_join(replace(join.request_of(job, state, services), knows_job=True), services)
    return _start_together(job, state, services, "the nodes have met again")


def _admit_nodes(job: Job, state: RunState, services: Services) -> Decision:
    close_saves(services.checkpoints, services.wait_for_verdict)
    rounds.ask_to_join(join.request_of(job, state, services), services)
    return _start_together(job, state, services, "a node has joined")


# After each attempt.


def _after_attempt(launch: Restart, attempt: Attempt, services: Services) -> Decision:
    # With other nodes, only a checkpoint that all of them agree on counts as progress.
    state = launch.state if services.cluster.rendezvous else attempt.saves.state
    is_joining = launch.is_early or attempt.nodes.has_met_tasks
    if is_joining and (answer := rounds.wait_for_joining(services)):
        if not answer.launched:  # another node had something to settle, so the launch met nobody
            services.journal.summary.attempts.pop()
            return _start_together(launch.job, state, services)
        state = replace(state, bf16=answer.bf16, nodes=services.cluster.size)
    if attempt.monitoring_failed:
        return verified.unwatched_end(rounds.agree_on_result(None, services), attempt.exit_status)

    job = replace(launch.job, since_trail=attempt.plan.job.since_trail)
    job = replace(learn(job, attempt.workers), changes=(), investigation=None)
    services.state_file.update(job, state)
    if launch.is_rehearsal:
        return _after_rehearsal(job, state, services)

    result = rounds.agree_on_result(result_of(attempt, job, services), services)
    attempt.comparison.write_last_status(result.succeeded)
    if services.cluster.rendezvous:
        attempt.dispatcher.conclude_resume(result.diagnosis)
    if result.succeeded:
        return _finish(result, services)
    if result.regroup and not (result.diagnosis or result.signal):
        return _admit_nodes(job, state, services)
    if result.diagnosis and JOB_CHANGED in result.diagnosis.details and not result.signal:
        afresh = start_afresh(job, result, state, services)
        return _first_launch(afresh, services) if isinstance(afresh, Restart) else afresh
    return _recover(job, result, state, attempt, services)


def _recover(
    job: Job, result: AttemptResult, state: RunState, attempt: Attempt, services: Services
) -> Decision:
    """Agree on a checkpoint and on a decision, and carry that out."""
    if result.trained and not attempt.monitor.check.has_failed:
        job = replace(job, since_trail=Changes(is_forced=job.since_trail.is_forced))
    choice = rounds.agree_on_checkpoint(job, result, services)
    decision = rounds.agree_on_decision(job, result, choice, state, services)
    if isinstance(decision, Restart) and drop_unfit_snapshots(
        decision.job, services.cluster.size, choice, services.checkpoints, services.journal
    ):
        decision = rounds.agree_on_decision(job, result, choice, state, services)
    announce.failure(services.journal, services.policy, result, decision, services.cluster.name)
    if services.observe:
        return announce.observed_end(result, decision)
    stale = stale_padding(attempt.workers, job, services.checkpoints.ledger)
    _restore(decision, choice, services)
    stale_lock = attempt.monitor.hangs.stale_lock
    execute.prepare_restart(decision, choice, services, stale_lock, stale.own if stale else ())
    return decision


def _restore(decision: Decision, choice: AgreedChoice, services: Services) -> None:
    """Have one node move the shared files first, so the others find only those on their disks."""
    goes_on = isinstance(decision, Restart)
    execute.restore_shared_files(choice, goes_on, services)
    rounds.wait_for_all(services)
    execute.restore_own_files(choice, goes_on, services)


def _finish(result: AttemptResult, services: Services) -> Stop:
    """Give the verdict on a run whose command has exited with 0 on every node."""
    journal = services.journal
    check = FinalCheck(services.checkpoints, services.wait_for_verdict, journal)
    check.read_own_share(has_other_nodes=services.cluster.rendezvous is not None)
    rounds.agree_on_files_read(services)
    files = check.read_the_rest()
    for doubt in verified.doubts(files):
        journal.warn(doubt)
    is_verified = verified.is_verified(result, files, services.observe)
    services.checkpoints.release_all()
    causes = [attempt.cause for attempt in journal.summary.attempts]
    has_difference = any(attempt.difference for attempt in journal.summary.attempts)
    return verified.success(is_verified, causes, has_difference)
