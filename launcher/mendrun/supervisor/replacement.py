"""Has a spare, or a new node, take the place of one that is lost or given up.

The run first stops as for a requeue. The nodes that remain then meet again, without exiting.
"""

import os
import shutil
import signal
from contextlib import suppress
from dataclasses import replace

from mendrun.checkpoints.manager import CheckpointManager, StoredCheckpoints
from mendrun.cluster.cluster import UNNAMED, Cluster
from mendrun.cluster.messages import JoinRequest
from mendrun.cluster.spares import Departures
from mendrun.job.job import Job
from mendrun.policy.units import duration_text
from mendrun.record.folder import RunFolder
from mendrun.record.node_ranks import last_holder
from mendrun.record.requests import open_requests
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Stop
from mendrun.supervisor.services import Services
from mendrun.supervisor.state_file import read_state, with_stored


def own_departure(stop: Stop, services: Services) -> Departures:
    signals = services.signals
    leaves = signals.has_own_ending or services.cluster.machine in stop.faulty_nodes
    is_asked = any(each.kind == "stop" for each in open_requests(services.journal.folder))
    is_preemption = signals.first_ending in (None, signal.SIGTERM) and not signals.is_stop_requested
    return Departures(
        staying=int(not leaves),
        leaving=int(leaves),
        spares=services.cluster.usable_spares,
        is_final=is_asked or not is_preemption,
    )


def goes_on(departures: Departures, cluster: Cluster) -> bool:
    rendezvous = cluster.rendezvous
    if rendezvous is None or departures.is_final or not departures.staying:
        return False
    can_be_whole = rendezvous.wait_for_replacement or departures.has_replacements(rendezvous.fewest)
    return bool(can_be_whole and (departures.leaving or cluster.lost))


def waits_unused(services: Services) -> bool:
    """Say whether this node, which is given up, stays until the job ends."""
    rendezvous = services.cluster.rendezvous
    stays = rendezvous is not None and rendezvous.stays and not services.cluster.leads
    return stays and not services.signals.has_own_ending


def leave(stop: Stop) -> Stop:
    text = f"{stop.explanation}\nThe other nodes go on without this one."
    return replace(stop, explanation=text, is_this_node_only=True)


def disband(departures: Departures, services: Services) -> None:
    rendezvous = services.cluster.rendezvous
    assert rendezvous
    text = "A node has left the job. A spare takes its place."
    if not departures.has_replacements(rendezvous.fewest):
        seconds = duration_text(rendezvous.wait_for_replacement)
        text = f"A node has left the job. Waiting up to {seconds} for a new one."
    services.journal.tell("replacing", text)
    services.standby.drop_if_tied()
    services.cluster.disband(departures)
    services.signals.forget_relayed()


def note_names(answer: JoinRequest, cluster: Cluster) -> None:
    if cluster.machine in answer.shared_machines:
        cluster.machine = f"{UNNAMED}{cluster.key}"


def lost_machines(cluster: Cluster) -> list[str]:
    shared = cluster.arrival.shared_machines if isinstance(cluster.arrival, JoinRequest) else ()
    return [machine for machine in cluster.lost_machines if machine not in shared]


def take_rank(
    job: Job, state: RunState, answer: JoinRequest, services: Services
) -> tuple[Job, RunState]:
    """Take the rank that the leader has given this node, and what its last holder knew."""
    cluster = services.cluster
    cluster.has_moved_ranks |= bool(answer.new_ranks)
    if cluster.key in answer.new_ranks:
        rank = cluster.node_rank = answer.new_ranks[cluster.key]
        services.journal.tell("took_rank", f"This node takes the place of node {rank}.", rank=rank)
        if folder := last_holder(services.journal.folder, rank, services.journal.summary.job):
            with suppress(OSError, ValueError):  # it was lost before it had stored anything
                stored, earlier, tracked = read_state(folder.state)
                _inherit(folder, tracked, services.journal.folder, services.checkpoints)
                job = with_stored(job, stored)
                state = replace(state, applied=earlier.applied)
    if job.launch.node_rank not in (None, cluster.node_rank) and job.launch.nnodes[1] > 1:
        job = replace(job, launch=job.launch.with_node_rank(cluster.node_rank or 0))
    return job, state


def _inherit(
    folder: RunFolder, tracked: StoredCheckpoints, own: RunFolder, checkpoints: CheckpointManager
) -> None:
    """Its ranks must start up with the same random state, and need their parts of a snapshot."""
    trainings = tracked.trainings
    if checkpoints.trainings.hash_seed and trainings.hash_seed:
        os.environ["PYTHONHASHSEED"] = trainings.hash_seed
    checkpoints.trainings = trainings
    checkpoints.inherited = [save for save in tracked.saves if save.parts]
    for save in tracked.rescues:
        if save.rescue and not save.is_in_memory and save.main.in_place:
            checkpoints.rescues.add(save)
            if save.rescue.is_node_share:
                checkpoints.rescues.folders.append(save.main.path.parent)
    with suppress(OSError):
        states = folder.kept_states(trainings.seed)
        shutil.copytree(states, own.kept_states(trainings.seed), dirs_exist_ok=True)
