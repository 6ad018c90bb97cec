"""The supervising loop. Every node goes through it alike, and each `agree_` call is a round."""

from dataclasses import replace

from mendrun.job.job import Changes, Job
from mendrun.monitor.starts import JOB_CHANGED
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Decision, Restart, Stop
from mendrun.supervisor import announce, join
from mendrun.supervisor.afresh import start_afresh
from mendrun.supervisor.attempt.attempt import Attempt, run_attempt
from mendrun.supervisor.attempt.learn import learn
from mendrun.supervisor.execute import execute
from mendrun.supervisor.outcome.evidence import stale_padding
from mendrun.supervisor.outcome.rescues import with_rescue_in_place
from mendrun.supervisor.outcome.result import result_of, success, unwatched_end
from mendrun.supervisor.rounds import (
    agree_on_checkpoint,
    agree_on_decision,
    agree_on_result,
    agree_to_launch,
)
from mendrun.supervisor.services import Services
from mendrun.supervisor.state_file import with_stored


def supervise(job: Job, state: RunState, services: Services) -> Stop:
    decision = join.join(job, state, services)
    while isinstance(decision := agree_to_launch(decision, services), Restart):
        attempt = run_attempt(decision, services)
        decision = _after_attempt(decision, attempt, services)
    known = services.state_file.job
    return with_rescue_in_place(decision, with_stored(job, known) if known else job, services)


def _after_attempt(launch: Restart, attempt: Attempt, services: Services) -> Decision:
    # With other nodes, only a checkpoint that all of them agree on counts as progress.
    state = launch.state if services.cluster.rendezvous else attempt.saves.state
    if launch.is_early or attempt.nodes.has_met_tasks:
        joined = join.after_early_launch(state, services)
        if joined is None:
            return join.start_together(launch.job, state, services)
        state = joined
    if attempt.monitoring_failed:
        return unwatched_end(agree_on_result(None, services), attempt.exit_status)

    job = replace(launch.job, since_trail=attempt.plan.job.since_trail)
    job = replace(learn(job, attempt.workers), changes=(), investigation=None)
    services.state_file.update(job, state)
    if launch.is_rehearsal:
        return join.after_rehearsal(job, state, services)

    result = agree_on_result(result_of(attempt, job, services), services)
    attempt.comparison.write_last_status(result.succeeded)
    if services.cluster.rendezvous:
        attempt.dispatcher.conclude_resume(result.diagnosis)
    if result.succeeded:
        return success(result, services)
    if result.regroup and not (result.diagnosis or result.signal):
        return join.admit_nodes(job, state, services)
    if result.diagnosis and JOB_CHANGED in result.diagnosis.details and not result.signal:
        return start_afresh(job, result, state, services)
    if result.trained and not attempt.monitor.check.has_failed:
        job = replace(job, since_trail=Changes(is_forced=job.since_trail.is_forced))
    choice = agree_on_checkpoint(job, result, services)
    decision = agree_on_decision(job, result, choice, state, services)
    announce.failure(services.journal, services.policy, result, decision, services.cluster.name)
    if services.observe:
        return announce.observed_end(result, decision)
    stale = stale_padding(attempt.workers, job, services)
    execute(
        decision, choice, services, attempt.monitor.hangs.stale_lock, stale.own if stale else ()
    )
    return decision
