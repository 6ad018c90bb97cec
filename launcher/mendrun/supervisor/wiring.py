"""Puts the parts of an attempt together, and gives each only the services that it needs."""

import time
from collections.abc import Callable
from functools import partial

from mendrun.job.job import Job
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.starts import KnownSaves
from mendrun.policy.ladders import log_patterns
from mendrun.process.attempt_log import AttemptLog
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Restart
from mendrun.rescue.support import loads_checkpoints, rescue_signals
from mendrun.supervisor import announce, before_launch
from mendrun.supervisor.attempt.attempt import Attempt
from mendrun.supervisor.attempt.cleanup import ProcessCleanup
from mendrun.supervisor.attempt.cluster_monitor import ClusterMonitor
from mendrun.supervisor.attempt.dispatch import Dispatcher
from mendrun.supervisor.attempt.forwarding import SignalForwarder
from mendrun.supervisor.attempt.rank_comparison import RankComparison
from mendrun.supervisor.attempt.requested_saves import RequestedSaves
from mendrun.supervisor.attempt.rescue_driver import RescueDriver
from mendrun.supervisor.attempt.rescue_work import AttemptRescueWork
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.attempt.status_file import StatusFile
from mendrun.supervisor.attempt.timed_saves import TimedSaves
from mendrun.supervisor.launch.next_plan import next_plan
from mendrun.supervisor.launch.plan import Plan
from mendrun.supervisor.outcome.result import EndedAttempt
from mendrun.supervisor.outcome.resume_point import note_output_folders
from mendrun.supervisor.services import Services


def run_attempt(restart: Restart, services: Services, ask_to_join: Callable[[], None]) -> Attempt:
    """Launch the job and follow it. `ask_to_join` is called if other tasks prove to be ranks."""
    journal = services.journal
    announce.begin_attempt(journal, restart)
    plan = _plan(restart, services)
    announce.permanent_changes(journal, plan.job, plan.launch)
    attempt = _launch(plan, restart.state, services, ask_to_join)
    note_output_folders(restart.job, services.checkpoints)
    services.state_file.store(restart.job, restart.state)
    attempt.run()
    journal.attempt.ended = time.time()
    announce.kept_files(journal, services.checkpoints.kept.take_changed())
    return attempt


def result_of(attempt: Attempt, job: Job, services: Services) -> AttemptResult:
    ended = EndedAttempt(
        attempt=attempt,
        job=job,
        log_patterns=log_patterns(services.policy),
        journal=services.journal,
        cluster=services.cluster,
        checkpoints=services.checkpoints,
        wait_for_verdict=services.wait_for_verdict,
        health=services.health,
        run_check=partial(before_launch.failed_check, services),
        hardware=services.hardware,
        catalogue=services.catalogue,
    )
    result = ended.result()
    services.history.note_end(result, attempt.workers)
    return result


def _plan(restart: Restart, services: Services) -> Plan:
    policy = services.policy
    is_off = services.why_no_rescue() or restart.is_rehearsal or restart.job.remedies.no_rescue
    is_of_use = policy.rescue.snapshots or loads_checkpoints(policy, restart.job)
    may_rescue = is_of_use and not is_off
    return next_plan(
        restart,
        policy=policy,
        hardware=services.hardware,
        journal=services.journal,
        checkpoints=services.checkpoints,
        cluster=services.cluster,
        rescue_signals=rescue_signals(policy, services.signals.ending) if may_rescue else None,
    )


def _monitor(plan: Plan, state: RunState, services: Services) -> Monitor:
    checkpoints = services.checkpoints
    known = KnownSaves(
        saves=checkpoints.saves,
        reads=checkpoints.ledger.reads,
        past_paths=checkpoints.past_paths,
        trainings=checkpoints.trainings,
    )
    return Monitor(
        services.policy,
        plan.job,
        known,
        time.time(),
        numbers_failed=state.numbers_failed,
        is_rehearsal=plan.is_rehearsal,
        observe=services.observe,
    )


def _launch(
    plan: Plan, state: RunState, services: Services, ask_to_join: Callable[[], None]
) -> Attempt:
    policy = services.policy
    journal = services.journal
    checkpoints = services.checkpoints
    nodes = services.nodes
    signals = services.signals

    launched = services.standby.launch(plan)
    log_path = journal.folder.log(len(journal.summary.attempts))
    log = AttemptLog(log_path, policy.logs.max_size, services.catalogue)
    monitor = _monitor(plan, state, services)
    workers = monitor.workers
    saves = AttemptSaves(
        state,
        monitor,
        policy=policy,
        journal=journal,
        checkpoints=checkpoints,
        nodes=nodes,
        state_file=services.state_file,
    )
    dispatcher = Dispatcher(
        plan,
        launched,
        log,
        monitor,
        saves,
        journal=journal,
        checkpoints=checkpoints,
        nodes=nodes,
        signals=signals,
        catalogue=services.catalogue,
        history=services.history,
        observe=services.observe,
    )
    connections = dispatcher.connections
    status = StatusFile(
        plan.job,
        monitor,
        saves,
        policy=policy,
        journal=journal,
        checkpoints=checkpoints,
        nodes=nodes,
    )
    rescue_work = AttemptRescueWork(
        launched,
        monitor,
        dispatcher,
        saves,
        journal=journal,
        checkpoints=checkpoints,
        nodes=nodes,
        remedies=plan.basic_orders.remedies,
        has_rescue_dir=bool(policy.rescue.dir),
    )
    rescue = RescueDriver(monitor, dispatcher, rescue_work, policy=policy, signals=signals)
    return Attempt(
        plan=plan,
        launched=launched,
        log=log,
        monitor=monitor,
        dispatcher=dispatcher,
        saves=saves,
        nodes=ClusterMonitor(
            plan,
            workers,
            saves,
            journal=journal,
            nodes=nodes,
            signals=signals,
            observe=services.observe,
            ask_to_join=ask_to_join,
        ),
        comparison=RankComparison(
            monitor,
            dispatcher,
            status,
            launched.tree,
            policy=policy,
            hardware=services.hardware,
            journal=journal,
            nodes=nodes,
        ),
        rescue=rescue,
        requests=RequestedSaves(
            rescue.node,
            workers,
            saves,
            TimedSaves(
                rescue.node,
                policy=policy,
                journal=journal,
                checkpoints=checkpoints,
            ),
            policy=policy,
            journal=journal,
            checkpoints=checkpoints,
            signals=signals,
            uploads=services.uploads,
            why_off=services.why_no_rescue,
        ),
        forwarder=SignalForwarder(
            launched,
            connections,
            workers,
            plan.is_direct,
            policy=policy,
            journal=journal,
            checkpoints=checkpoints,
            signals=signals,
        ),
        cleanup=ProcessCleanup(
            launched.tree,
            connections,
            workers,
            background_seconds=policy.signals.background,
            journal=journal,
            signals=signals,
        ),
        standby=services.standby,
        signals=signals,
        journal=journal,
        observe=services.observe,
    )
