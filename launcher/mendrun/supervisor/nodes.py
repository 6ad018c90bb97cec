"""Connects this mendrun to the job's others: at the start, or once its task proves to be a rank."""

import socket

from mendrun import __version__
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.cluster.cluster import Cluster
from mendrun.cluster.rendezvous import Rendezvous
from mendrun.monitor.workers import Worker, Workers, number
from mendrun.policy.load import fingerprint
from mendrun.policy.schema import Policy
from mendrun.process.helper import Helper
from mendrun.process.signals import Signals
from mendrun.schedulers.tasks import Task


class Nodes:
    """Holds the cluster, which is replaced if the scheduler's tasks turn out to be one job."""

    def __init__(
        self,
        rendezvous: Rendezvous | None,
        task: Task | None,
        *,
        policy: Policy,
        signals: Signals,
        checkpoints: CheckpointManager,
    ) -> None:
        self._policy = policy
        self._signals = signals
        self._checkpoints = checkpoints
        self.task = task  # while `cluster` does not have the other tasks
        self.cluster = self._connect(rendezvous) if rendezvous else Cluster()

    def connect_tasks(self, is_late: bool = False) -> None:
        """Count each of the scheduler's tasks as a node from now on."""
        task = self.task
        assert task is not None
        settings = self._policy.cluster
        rendezvous = Rendezvous(
            settings.host or task.address,
            settings.port or task.port + 1,
            fewest=task.count,
            most=task.count,
            name=f"task {task.rank} ({socket.gethostname()})",
            leads=task.rank == 0,
            lost_after=settings.lost_after,
            join_timeout=settings.join_timeout,
            is_late=is_late,
        )
        self.cluster = self._connect(rendezvous)
        self.task = None

    def _connect(self, rendezvous: Rendezvous) -> Cluster:
        from mendrun.cluster.multi_node import MultiNode
        from mendrun.cluster.wire import SharedSettings

        self._checkpoints.expect_other_nodes()
        most = rendezvous.most
        nodes = f"{rendezvous.fewest}:{most}" if rendezvous.is_elastic else str(most)
        settings = SharedSettings(__version__, fingerprint(self._policy), nodes)
        return MultiNode(rendezvous, settings, self._signals, Helper)


def spans_tasks(task: Task, workers: Workers) -> bool:
    """Say whether a worker's process group has exactly the ranks of all tasks."""
    members = [worker for worker in workers.all if worker.world_size]
    return any(w.world_size == task.count * _ranks_beside(w, workers) for w in members)


def _ranks_beside(worker: Worker, workers: Workers) -> int:
    """Count the ranks of its task. 0 means that a script spawns them, and hides how many."""
    if any(other.is_launcher and other.os_pid in worker.ancestors for other in workers.all):
        return number(worker.env.get("LOCAL_WORLD_SIZE") or worker.env.get("LOCAL_SIZE")) or 0
    return int(worker.program != "-c")
