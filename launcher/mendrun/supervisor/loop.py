"""Takes a run through its attempts. Every node goes through this loop alike.

Nothing else starts a round, so the calls to `rounds` here are all that the nodes must keep in step.
"""

from dataclasses import replace
from functools import partial

from mendrun.checkpoints.choose import close_saves
from mendrun.job.job import Changes, Job
from mendrun.monitor.starts import JOB_CHANGED
from mendrun.policy.ladders import Choice
from mendrun.recovery import bad_nodes, verified
from mendrun.recovery.decide import is_numeric
from mendrun.recovery.launch_rules import Forecast, decide_at_launch
from mendrun.recovery.resume import resume_run
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Decision, Restart, Stop
from mendrun.supervisor import announce, before_launch, execute, join, repairs, replacement, rounds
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

_REPLACED = "a node was replaced"
_SPARE_POLL_SECONDS = 0.1


def supervise(job: Job, state: RunState, services: Services) -> Stop:
    decision: Decision = _join(job, state, services)
    while True:
        stop = _run_until_stop(decision, services)
        known = with_stored(job, services.state_file.job) if services.state_file.job else job
        template = services.policy.checkpoints.resume
        if not services.checkpoints.outage():
            stop = with_rescue_in_place(
                stop, known, template, services.checkpoints, services.journal
            )
        stop = services.uploads.finish(stop)
        if not (stop.is_resumable and services.cluster.session):
            return stop
        state = bad_nodes.given_up(services.state_file.state, stop.faulty_nodes)
        services.state_file.store(state=state)  # for the spare that may read it
        own = replacement.own_departure(stop, services)
        departures = rounds.agree_on_departures(own, services)
        if not replacement.goes_on(departures, services.cluster):
            return stop
        if own.leaving and not replacement.waits_unused(services):
            return replacement.leave(stop)
        replacement.disband(departures, services)
        unfit = "it has failed in this run" if own.leaving else None
        rounds.ask_to_join(join.request_of(known, state, services, unfit), services)
        decision = _start_together(known, state, services, _REPLACED, unfit)


def _run_until_stop(decision: Decision, services: Services) -> Stop:
    while isinstance(decision := rounds.agree_to_launch(decision, services), Restart):
        attempt = run_attempt(decision, services, partial(rounds.ask_to_join_launched, services))
        decision = _after_attempt(decision, attempt, services)
    return decision


# Before the first launch, after a requeue, and when a node returns or is replaced.


def _join(job: Job, state: RunState, services: Services) -> Decision:
    """Meet the other nodes. One with nothing to settle launches at once, as its launcher waits."""
    services.state_file.update(state=state)
    unfit = before_launch.node_fault(services)
    is_reopened = bool(services.journal.summary.attempts)
    if is_reopened:
        join.reopen_run(job, services)
    is_early = not (is_reopened or unfit) and join.may_launch_early(job, services)
    if is_early and not join.may_be_spare(job, services):
        rounds.ask_to_join_launched(services)
        return _launch_early(job, state, services)
    rounds.ask_to_join(join.request_of(job, state, services, unfit), services)
    if is_early and not services.cluster.wait_until_formed(services.policy.cluster.lost_after):
        return _launch_early(job, state, services)  # the job must run even if they never meet
    if not is_early and (rendezvous := services.cluster.rendezvous):
        services.journal.tell("waiting", f"Waiting for the other nodes at {rendezvous.address}.")
    return _start_together(job, state, services, unfit=unfit)


def _launch_early(job: Job, state: RunState, services: Services) -> Restart:
    before_launch.warn_of_findings(job, services)
    return Restart(job, state, is_early=True)


def _start_together(
    job: Job,
    state: RunState,
    services: Services,
    reason: str = "the run was unfinished",
    unfit: str | None = None,
) -> Decision:
    """Wait for the nodes that have asked to join, and decide on their first launch."""
    cluster = services.cluster
    cluster.wait_until_formed()
    if was_spare := cluster.is_spare:
        announce.spare(services.journal, unfit)
        reason = _REPLACED
    while not unfit and cluster.stays_spare(_SPARE_POLL_SECONDS):
        services.standby.poll_as_spare(job)
    answer = rounds.wait_for_joining(services)
    if answer is None:
        return join.without_answer(services.signals.first_ending)
    cluster.tell(halt=True)  # for those that launched early
    replacement.note_names(answer, cluster)
    job, state = replacement.take_rank(job, state, answer, services)
    unfit = unfit or (before_launch.node_fault(services) if was_spare else None)
    answer = rounds.confirm_joining(answer, join.request_of(job, state, services, unfit), services)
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
    if is_joining and services.cluster.is_spare:
        services.journal.summary.attempts.pop()
        return _start_together(launch.job, state, services)
    if is_joining and (answer := rounds.wait_for_joining(services)):
        if not answer.launched:  # another node had something to settle, so the launch met nobody
            services.journal.summary.attempts.pop()
            return _start_together(launch.job, state, services)
        replacement.note_names(answer, services.cluster)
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
    if services.cluster.rendezvous:
        lost = replacement.lost_machines(services.cluster)
        state = bad_nodes.after_failure(services.policy, state, result, lost)
        services.state_file.update(state=state)
    elif is_numeric(result):
        state = attempt.saves.state_before_trouble()
    announce.failure(services.journal, services.policy, result, services.cluster.name)
    choice, decision = _decide_and_repair(job, result, state, services)
    announce.lost_work(services.journal, result, decision)
    if services.observe:
        return announce.observed_end(result, decision)
    if choice is None:
        return decision if isinstance(decision, Stop) else repairs.without_storage(result)
    stale = stale_padding(attempt.workers, job, services.checkpoints.ledger)
    _restore(decision, choice, services)
    stale_lock = attempt.monitor.hangs.stale_lock
    execute.prepare_restart(decision, choice, services, stale_lock, stale.own if stale else ())
    return decision


def _decide_and_repair(
    job: Job, result: AttemptResult, state: RunState, services: Services
) -> tuple[AgreedChoice | None, Decision]:
    """Go up the ladder until a rung needs no repair, or its repair works on every node.

    No checkpoint is chosen for as long as the storage fails.
    """
    failed: dict[Choice, str] = {}
    choice = None if result.has_outage else rounds.agree_on_checkpoint(job, result, services)
    while True:
        decision = _decide(job, result, choice, state, services, failed)
        if services.observe or not repairs.needs_repair(decision, services.policy):
            return choice, decision
        assert isinstance(decision, Restart) and decision.choice
        problem = rounds.agree_on_repair(repairs.repair(decision, result, services), services)
        if not problem:
            choice = rounds.agree_on_checkpoint(job, result, services)
            repaired = _decide(job, result, choice, state, services, failed, decision.choice)
            if isinstance(repaired, Restart):
                repaired = replace(repaired, wait=0.0, notes=decision.notes)
            return choice, repaired
        failed[decision.choice] = problem
        result = replace(result, signal=services.signals.first_ending)


def _decide(
    job: Job,
    result: AttemptResult,
    choice: AgreedChoice | None,
    state: RunState,
    services: Services,
    failed: dict[Choice, str],
    repaired_by: Choice | None = None,
) -> Decision:
    choice = choice or AgreedChoice()
    facts = (job, result, choice, state, services, failed, repaired_by)
    decision = rounds.agree_on_decision(*facts)
    if isinstance(decision, Restart) and drop_unfit_snapshots(
        decision.job, services.cluster.size, choice, services.checkpoints, services.journal
    ):
        decision = rounds.agree_on_decision(*facts)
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
