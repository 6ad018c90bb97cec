"""Connects this mendrun to the job's others: at the start, or once its task proves to be a rank."""

import socket

from mendrun import __version__
from mendrun.cluster.cluster import Cluster
from mendrun.cluster.rendezvous import Rendezvous
from mendrun.monitor.workers import Worker, Workers, number
from mendrun.policy.load import fingerprint
from mendrun.policy.schema import Policy
from mendrun.process.helper import Helper
from mendrun.process.signals import Signals
from mendrun.schedulers.tasks import Task
from mendrun.supervisor.services import Services


def connect_nodes(rendezvous: Rendezvous, policy: Policy, signals: Signals) -> Cluster:
    from mendrun.cluster.multi_node import MultiNode
    from mendrun.cluster.wire import SharedSettings

    fewest, most = rendezvous.fewest, rendezvous.most
    nodes = f"{fewest}:{most}" if rendezvous.is_elastic else str(most)
    settings = SharedSettings(__version__, fingerprint(policy), nodes)
    return MultiNode(rendezvous, settings, signals, Helper)


def connect_tasks(task: Task, services: Services, is_late: bool = False) -> None:
    """From here on, each task counts as a node."""
    settings = services.policy.cluster
    rendezvous = Rendezvous(
        settings.host or task.address,
        settings.port or task.port + 1,
        task.count,
        task.count,
        name=f"task {task.rank} ({socket.gethostname()})",
        leads=task.rank == 0,
        lost_after=settings.lost_after,
        join_timeout=settings.join_timeout,
        is_late=is_late,
    )
    services.cluster = connect_nodes(rendezvous, services.policy, services.signals)
    services.task = None
    services.checkpoints.expect_other_nodes()


def spans_tasks(task: Task, workers: Workers) -> bool:
    """Whether a worker's process group has exactly the ranks of all tasks."""
    members = [worker for worker in workers.all if worker.world_size]
    return any(w.world_size == task.count * _ranks_beside(w, workers) for w in members)


def _ranks_beside(worker: Worker, workers: Workers) -> int:
    """Those of its task, itself included. 0 where a script spawns them, and so hides how many."""
    if any(other.is_launcher and other.os_pid in worker.ancestors for other in workers.all):
        return number(worker.env.get("LOCAL_WORLD_SIZE") or worker.env.get("LOCAL_SIZE")) or 0
    return int(worker.program != "-c")
