"""Defines what the rules of a rescue are told, and what they can have the supervisor do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mendrun.checkpoints.save import Save
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.monitor.workers import Worker
from mendrun.probe.protocol import Rescuable, RescueCommand, Rescued
from mendrun.rescue.messages import RescueOrder, RescueReport


@dataclass(frozen=True)
class Situation:
    """Says how the attempt stands at one moment."""

    now: float  # by a clock that never goes back
    alarm: str | None = None  # its cause
    has_bad_steps: bool = False
    ending_signal: int | None = None  # the first that has told mendrun to end
    is_drill: bool = False


@dataclass(frozen=True)
class Written:
    """Holds what this node's ranks have written for one order."""

    order: RescueOrder
    folder: Path
    loop: Rescuable | None  # None if no rank of this node was to write
    answers: Mapping[int, Rescued]  # by rank
    seconds_since_order: float


class RescueWork(Protocol):
    """Does all of a rescue's work that needs a process, a file or another node."""

    @property
    def has_other_nodes(self) -> bool: ...

    def exchange(self, report: RescueReport) -> RescueOrder:
        """Give the leader this node's report, and get its latest order, without waiting."""

    def send(self, worker: Worker, command: RescueCommand) -> None: ...
    def tell(self, event: str, text: str) -> None: ...
    def raise_alarm(self, diagnosis: Diagnosis) -> None: ...

    def pause_launchers(self, ranks: Sequence[Worker]) -> None:
        """Stop those above these ranks: once a rank has died, they kill the rest within 30 s."""

    def resume_launchers(self) -> None: ...

    def own_saves(self) -> Sequence[Save]:
        """List the job's own saves that are sound."""

    def saving_callbacks(self) -> tuple[str, ...]:
        """Name the job's callbacks that were seen to add files to its own saves."""

    def make_folder(self, output: Path, name: str) -> Path:
        """Make the rescue's folder, for a job that saves in `output`. Raises OSError."""

    def has_spare_memory(self, estimate: int) -> bool:
        """Say whether one more snapshot fits in memory, which may be the first of that size."""

    def can_restart_from_memory(self) -> bool:
        """Say whether snapshots are kept there, one more fits, and no other machine needs it."""

    def make_folder_in_memory(self, name: str, ranks: Sequence[int]) -> Path:
        """Make one whose files for these ranks' snapshot are in memory. Raises OSError."""

    def free_bytes(self, folder: Path) -> int | None: ...

    def copy_random_states(self, folder: Path, ranks: Sequence[Worker]) -> None:
        """Copy them for a rank that writes alone, perhaps on another node. Raises OSError."""

    def add_lost_ranks(self, folder: Path, world_size: int) -> None:
        """Add the copies that lost nodes have left of their ranks' random states and variables."""

    def register(self, written: Written) -> Save | None:
        """Add the rescue to the list of saves, and begin to verify it. None if it has no file."""

    def has_verdict(self, save: Save) -> bool: ...

    def record(self, save: Save) -> None:
        """Note in the run's events that this rescue has been made."""

    def discard(self, save: Save | None, unfinished: Path | None) -> None:
        """Remove a dropped rescue. An `unfinished` folder is removed again after the attempt."""

    def discard_all(self) -> None: ...
