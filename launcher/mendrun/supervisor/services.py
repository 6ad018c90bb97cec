"""The things that last for a whole run."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

from mendrun.checkpoints.manager import CheckpointManager
from mendrun.cluster.cluster import Cluster
from mendrun.diagnosis.catalogue import Catalogue
from mendrun.hardware.health import HealthWatch
from mendrun.hardware.types import Hardware
from mendrun.policy.schema import Policy
from mendrun.process.console import Console
from mendrun.process.ports import free_port
from mendrun.process.signals import Signals
from mendrun.record.journal import Journal
from mendrun.recovery.state import RunState
from mendrun.remedies.types import Machine
from mendrun.schedulers.tasks import Task
from mendrun.supervisor.launch.standby import Standby
from mendrun.supervisor.state_file import StateFile


@dataclass
class Services:
    """What the supervisor works with. It never leaves this package."""

    policy: Policy
    hardware: Hardware
    health: HealthWatch
    journal: Journal
    state_file: StateFile
    checkpoints: CheckpointManager
    cluster: Cluster
    standby: Standby
    console: Console
    signals: Signals
    catalogue: Callable[[], Catalogue]  # loaded at its first use, which is after the launch
    observe: bool = False
    task: Task | None = None  # while `cluster` does not have the other tasks

    @property
    def why_no_rescue(self) -> str:
        """Whatever the job's loop is."""
        job = self.state_file.job
        if self.observe:
            return "mendrun only observes the job"
        if not self.policy.rescue.enabled:
            return "rescue.enabled is off"
        return "the job could not resume from one" if job and job.remedies.no_rescue else ""

    @property
    def rescue_signals(self) -> tuple[int, ...]:
        """Those before which the job saves. Ctrl-C is not among them: its user will not wait."""
        named = {signal.Signals[f"SIG{name}"] for name in ("TERM", *self.policy.slurm.warnings)}
        return tuple(sorted(map(int, named & self.signals.ending - {signal.SIGINT})))

    def machine(self, state: RunState) -> Machine:
        return Machine(
            bf16=state.bf16,
            env=os.environ,
            free_port=free_port(),
            blocking_variable=self.hardware.blocking_variable,
            max_skipped=self.policy.numerics.max_skipped,
            name=self.cluster.name,
            nodes=self.cluster.size if self.cluster.has_enough else 0,
            in_cluster=self.cluster.rendezvous is not None,
        )
