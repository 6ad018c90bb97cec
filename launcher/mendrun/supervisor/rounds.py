"""Defines every round between the nodes, in the order in which `loop.py` starts them.

In a round each node reports, the leader merges the reports, and all get the same answer. With one
node the answer is its own report. A node that skips a round or adds one is dropped from the job.
"""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from operator import itemgetter
from pathlib import Path

from mendrun import exits
from mendrun.checkpoints.choose import choose
from mendrun.checkpoints.save import Save
from mendrun.checkpoints.verifying.shares import files_found_sound, take_on_the_rest
from mendrun.cluster.checkpoints import (
    Approval,
    FilesRead,
    Objection,
    RescueProposal,
    merge_approvals,
    merge_files_read,
    merge_proposals,
    merge_rescue_proposals,
)
from mendrun.cluster.cluster import Cluster
from mendrun.cluster.messages import (
    Barrier,
    JoinRequest,
    Readiness,
    Repair,
    merge_forecasts,
    merge_join_requests,
    merge_readiness,
    merge_repairs,
    merge_results,
)
from mendrun.cluster.spares import Departures, MemberRank, NodeOffer, merge_departures
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.job.job import Job
from mendrun.monitor.starts import MISLED_BY_OUTPUT
from mendrun.policy.ladders import Choice
from mendrun.process.ports import free_port
from mendrun.recovery.decide import decide, interruption, is_numeric
from mendrun.recovery.launch_rules import Forecast
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Decision, LeaderDecision, Restart, Stop
from mendrun.rescue.choice import unfit_for
from mendrun.supervisor import announce
from mendrun.supervisor.outcome.proposals import (
    adopt_saves_of_lost_nodes,
    agreed_choice,
    candidate_of,
    proposal_of,
)
from mendrun.supervisor.outcome.rescues import (
    as_seen_here,
    give_up_rescues,
    give_up_snapshots,
    usable_rescues,
)
from mendrun.supervisor.outcome.resume_point import AgreedChoice, gather_saves
from mendrun.supervisor.services import Services

_ALONE = (
    "The job has other nodes that this mendrun is not in touch with, and one node is never"
    " restarted alone. If a script hides the launcher, set cluster.nodes and cluster.host."
)


# Before the first launch, after a requeue, and when a node returns.


def ask_to_join(request: JoinRequest, services: Services) -> None:
    """Begin the round that lets nodes in, without waiting for it."""
    cluster = services.cluster
    place = MemberRank(cluster.key, cluster.machine, cluster.node_rank)
    request = replace(request, spare_ports=(free_port(), free_port()), place=place)
    offer = NodeOffer(
        machine=cluster.machine,
        is_spare=bool(cluster.rendezvous and (place.rank or 0) >= cluster.rendezvous.most),
        unfit=request.unfit,
        avoids=RunState(node_failures=request.progress.node_failures).bad_nodes,
    )
    cluster.arrive(request, merge_join_requests, offer)


def ask_to_join_launched(services: Services) -> None:
    """Ask for a node that has nothing to settle, and launches without the answer."""
    ask_to_join(JoinRequest(services.hardware.bf16, launched=True), services)


def wait_for_joining(services: Services) -> JoinRequest | None:
    """Wait for the answer to `ask_to_join`. None means that this node is cut off."""
    return services.cluster.arrivals(JoinRequest)


def confirm_joining(answer: JoinRequest, request: JoinRequest, services: Services) -> JoinRequest:
    """Bring the answer up to date, since a spare has been checked again and has read a record."""
    now = services.cluster.agree(request, merge_join_requests)
    knows_job = answer.knows_job or now.knows_job
    return replace(answer, knows_job=knows_job, unfit=now.unfit, faulty_nodes=now.faulty_nodes)


def wait_for_all(services: Services) -> None:
    services.cluster.agree(Barrier(), itemgetter(0))


def agree_on_forecast(own: Forecast, services: Services) -> Forecast:
    return services.cluster.agree(own, merge_forecasts)


# Before each launch, and before the exit.


def agree_to_launch(decision: Decision, services: Services) -> Decision:
    """Agree to launch or to end. No node launches until the last attempt is gone on all."""
    cluster = services.cluster
    ending = services.signals.first_ending
    announce.notes(services.journal, decision)
    if isinstance(decision, Restart) and ending:
        decision = interruption(ending)
    if isinstance(decision, Restart) and (lost := services.standby.why_input_is_lost()):
        decision = Stop("stopped", exits.HOPELESS, lost)
    if isinstance(decision, Stop):
        return cluster.agree(Readiness(decision), merge_readiness).end or decision
    if decision.is_early:
        return decision
    job = decision.job
    resume = decision.job.resume
    trainings = services.checkpoints.trainings
    # Earlier folds that are trained again begin with a first step of their own.
    is_resumed_first = resume and (resume.is_snapshot or not resume.model)
    own = Readiness(
        told=bool(resume and resume.told),
        parked=services.standby.suits(job) and services.standby.is_tied,
        bucket_orders=trainings.bucket_orders if is_resumed_first and job.observed.probed else None,
    )
    agreed = cluster.agree(own, merge_readiness)
    if own.parked and not agreed.parked:
        services.standby.drop("another node has none")
    if agreed.end:
        return agreed.end
    if not cluster.has_enough:
        text = f"Lost {', '.join(cluster.lost)} before the relaunch." if cluster.lost else _ALONE
        return Stop("stopped", exits.RETRY_ELSEWHERE, text, "node_lost" if cluster.lost else None)
    cluster.lost.clear()
    cluster.lost_machines.clear()
    trainings.bucket_orders |= agreed.bucket_orders or {}
    decision = replace(decision, replays_buckets=agreed.bucket_orders is not None)
    if resume and agreed.told:  # so that no node starts from step 0 beside the others
        decision = replace(decision, job=replace(job, resume=resume.as_told()))
    return decision if decision.is_rehearsal else _with_node_count(decision, services)


def _with_node_count(restart: Restart, services: Services) -> Restart:
    job = restart.job
    before = restart.state.nodes
    now = services.cluster.size
    if before not in (0, now):
        services.journal.warn(
            f"The job goes from {before} to {now} nodes, so its global batch is"
            f" {Fraction(now, before)} of what it was, unless the script derives its batch or"
            " accumulation from the world size. The learning rate is not changed."
        )
        job = job.with_remedies(numerics_changed=True).noting(f"nodes {before} -> {now}")
    return replace(restart, job=job, state=replace(restart.state, nodes=now))


# After each attempt.


def agree_on_result(own: AttemptResult | None, services: Services) -> AttemptResult:
    """Merge the results. `own` is None for a node that could not watch its part of the attempt."""
    cluster = services.cluster
    signals = services.signals
    if own and own.diagnosis:
        cluster.tell(halt=True)
    result = cluster.agree(own or AttemptResult(signal=signals.first_ending), merge_results)
    if result.signal and result.signal in signals.ending and not signals.first_ending:
        signals.relay(result.signal)
    result = replace(result, signal=result.signal and signals.first_ending)
    return replace(result, diagnosis=_node_loss(services), node="") if cluster.lost else result


def _node_loss(services: Services) -> Diagnosis:
    """Blame the lost nodes, since whatever the others saw is only an echo of that."""
    cluster = services.cluster
    lost = services.cluster.lost
    text = f"Lost {', '.join(lost[:8])}, which left or stopped answering."
    if cluster.is_cut_off:
        text = f"This node has lost touch with the job: {lost[-1]} left or stopped answering."
    details = frozenset({"enough_nodes"} if _goes_on_smaller(cluster) else ())
    return replace(services.catalogue().describe("node_lost"), explanation=text, details=details)


def _goes_on_smaller(cluster: Cluster) -> bool:
    return cluster.has_enough and not cluster.usable_spares


def agree_on_files_read(services: Services) -> None:
    """Share which files are sound, before a checkpoint is trusted or a run is verified."""
    saves = services.checkpoints.saves.own
    rescues = services.checkpoints.saves.rescues
    own = FilesRead(files_found_sound(saves) + files_found_sound(rescues))
    answer = services.cluster.agree(own, merge_files_read)
    take_on_the_rest(services.checkpoints.saves.candidates, set(answer.digests))


def agree_on_checkpoint(job: Job, result: AttemptResult, services: Services) -> AgreedChoice:
    checkpoints = services.checkpoints
    if result.snapshot_failed:
        give_up_snapshots(job, checkpoints, services.journal)
    elif result.rescue_failed:
        give_up_rescues(job, checkpoints, services.journal)
    elif result.diagnosis and MISLED_BY_OUTPUT in result.diagnosis.details:
        checkpoints.refuse_abandoned(result.model, "the job takes only its step from it")
    elif result.refuses_save and job.resume:
        checkpoints.refuse(Path(job.resume.path), "the job did not resume from it exactly")
    gather_saves(
        checkpoints,
        services.cluster,
        services.wait_for_verdict,
        declared=services.policy.checkpoints.dir,
        since=services.journal.attempt.started,
    )
    agree_on_files_read(services)
    choice = _agree_on_own_save(job, result, services)
    choice.rescue = _agree_on_rescue(job, result, choice.good, services)
    return choice


def _agree_on_own_save(job: Job, result: AttemptResult, services: Services) -> AgreedChoice:
    """Agree in one round, and one more for each save that some node cannot use."""
    checkpoints = services.checkpoints
    cluster = services.cluster
    adopt_saves_of_lost_nodes(job, checkpoints, cluster)
    before = result.trouble_since if is_numeric(result) else None
    vetoes: dict[int, Objection] = {}
    while True:
        own = choose(checkpoints, before, services.wait_for_verdict, skip=vetoes)
        answer = cluster.agree(proposal_of(own, checkpoints, cluster), merge_proposals)
        checkpoints.trainings.adopt(answer.trainings)
        if answer.veto is None or answer.veto.step in vetoes:
            return agreed_choice(job, own, answer, [*vetoes.values()], checkpoints, cluster)
        vetoes[answer.veto.step] = answer.veto


def _agree_on_rescue(
    job: Job, result: AttemptResult, own: Save | None, services: Services
) -> Save | None:
    """Propose and approve rescues, until every node can reach one or none is left."""
    cluster = services.cluster
    checkpoints = services.checkpoints
    usable = usable_rescues(
        result,
        own,
        checkpoints,
        services.wait_for_verdict,
        services.journal,
        services.policy.restarts.max_lost_work,
    )
    if cluster.lost:
        usable = [save for save in usable if not (save.rescue and save.rescue.is_node_share)]
    if not cluster.lost or _goes_on_smaller(cluster):  # or else its next nodes are still unknown
        usable = [save for save in usable if not unfit_for(save, job.remedy_marks(cluster.size))]
    refused: set[int] = set()
    while True:
        mine = next(
            (candidate_of(s, cluster.node_id) for s in usable if s.step not in refused), None
        )
        best = cluster.agree(RescueProposal(mine), merge_rescue_proposals).best
        if best is None or best.step in refused:
            return None
        save = as_seen_here(best, usable, job, checkpoints, cluster.name)
        if cluster.agree(Approval(save is not None), merge_approvals).is_given:
            return save
        refused.add(best.step)
        text = f"The rescue of step {best.step} is not used: not every node can read it."
        services.journal.tell("not_rescued", text)


def agree_on_decision(
    job: Job,
    result: AttemptResult,
    choice: AgreedChoice,
    state: RunState,
    services: Services,
    failed_rungs: Mapping[Choice, str],
    repaired_by: Choice | None,
) -> Decision:
    """The leader goes by its rules, and the others by its decision."""
    machine = replace(services.machine(state), failed_rungs=failed_rungs)
    facts = (services.policy, job, result, choice.checkpoints, state, machine)
    if services.cluster.leads:
        decision = decide(*facts, LeaderDecision(choice=repaired_by) if repaired_by else None)
        services.cluster.agree(LeaderDecision.of(decision), itemgetter(0))
        return decision
    leader = services.cluster.agree(LeaderDecision(), itemgetter(0))
    return decide(*facts, None if services.cluster.is_cut_off else leader)


def agree_on_repair(problem: str, services: Services) -> str:
    """Say why a rung has failed on some node. If it has not, the two rounds above come again."""
    return services.cluster.agree(Repair(problem), merge_repairs).problem


# The loop then calls `wait_for_all` once, while the node that wrote the checkpoint moves files.


# Once the run has stopped in a way that it could go on from.


def agree_on_departures(own: Departures, services: Services) -> Departures:
    return services.cluster.agree(own, merge_departures)
