"""Keeps a running attempt in step with the other nodes."""

import os
import time
from dataclasses import replace

from mendrun.checkpoints.save import Save
from mendrun.cluster.messages import JoinRequest
from mendrun.monitor.workers import Worker, Workers, number
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.launch.plan import Plan, launch_of
from mendrun.supervisor.nodes import connect_tasks, spans_tasks
from mendrun.supervisor.rounds import ask_to_join
from mendrun.supervisor.services import Services

# A failure at the start is every node's, and each learns about the job from its own.
_GRACE_AT_START = 1.0
_UNMET = (
    "The job is running, but the nodes' mendruns have not met at {address}. Each watches only its"
    " own node, and none will restart the job. Is that port open and free, and is the same"
    " mendrun on every node, with the same policy?"
)


class ClusterMonitor:
    """Tells the other nodes how the attempt goes here, and hears when it has ended elsewhere."""

    def __init__(
        self, plan: Plan, workers: Workers, saves: AttemptSaves, services: Services
    ) -> None:
        self._plan, self._workers, self._saves = plan, workers, saves
        self._services = services
        self._halt_at: float | None = None
        self._known_save: Save | None = None
        self.was_halted = False
        self.regroups = False
        self.has_met_tasks = False

    def meet_other_tasks(self) -> None:
        """Only a process group shows that they are one job, and not a sweep."""
        services, task = self._services, self._services.task
        if task and spans_tasks(task, self._workers):
            self.has_met_tasks = True
            connect_tasks(task, services, is_late=True)
            ask_to_join(JoinRequest(services.hardware.bf16, launched=True), services)
            self._saves.state = replace(self._saves.state, nodes=task.count)
            services.state_file.store(state=self._saves.state)

    def ends_attempt(self) -> bool:
        """Called on each tick: exchange news, and say whether that ends the attempt here."""
        cluster = self._services.cluster
        if cluster.rendezvous is None:
            return False
        if self._plan.is_rehearsal and any(worker.first_update for worker in self._workers.all):
            return True
        trains = bool(self._saves.timeline.first_step_at)
        cluster.tell(halt=self._has_failed(), progress=self._saves.made_progress, running=trains)
        if cluster.is_cut_off and not cluster.lost:
            self._services.journal.warn(_UNMET.format(address=cluster.rendezvous.address))
        if cluster.halted and self._halt_at is None:
            self._halt_at = time.monotonic() + (0 if trains else _GRACE_AT_START)
        self.was_halted = self._halt_at is not None and time.monotonic() >= self._halt_at
        self.regroups = self._has_fresh_save() and cluster.has_newcomer and not cluster.halted
        return self.was_halted or self.regroups

    def _has_failed(self) -> bool:
        """Known well before the launcher reports it. At a terminal, a debugger may be waiting."""
        ranks = self._workers.ranks if self._plan.job.launch.launcher.starts_ranks else []
        return any(w.failed and (w.status or not os.isatty(0)) for w in ranks)

    def _has_fresh_save(self) -> bool:
        """One that suits any number of nodes. Letting a node in now costs next to no work."""
        known, save = self._known_save, self._saves.newest_good
        self._known_save = save
        return bool(
            save and save is not known and not (save.verdict.world_size or save.verdict.lacks)
        )

    def note_end(self, status: int | None) -> None:
        """Before the processes are cleared away. After a signal, the others get time to save."""
        cluster, services = self._services.cluster, self._services
        cluster.tell(halt=status != 0 and not services.signals.first_ending, running=status == 0)
        is_unaware = cluster.rendezvous is None and not services.observe
        if is_unaware and any(map(_has_other_nodes, self._workers.all)):
            cluster.go_alone()


def _has_other_nodes(worker: Worker) -> bool:
    if worker.is_launcher:
        return launch_of(worker).nnodes[0] > 1
    here = number(worker.env.get("LOCAL_WORLD_SIZE") or worker.env.get("LOCAL_SIZE"))
    return worker.rank is not None and 0 < (here or 0) < (number(worker.env.get("WORLD_SIZE")) or 0)
