"""What a detector asks the supervisor to do, and what the supervisor tells it on each tick."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from mendrun.checkpoints.save import Save
from mendrun.checkpoints.trainings import Trail
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.monitor.workers import Worker, Workers
from mendrun.probe.protocol import Command, FirstUpdate, Message

ResumeKind = Literal["full", "weights-only", "none"]


@dataclass(frozen=True)
class Alarm:
    """The attempt has failed, although it may still be running."""

    diagnosis: Diagnosis  # with no cure, the cause's usual one is added


@dataclass(frozen=True)
class Warn:
    """Something for the user to know. The job goes on."""

    text: str


@dataclass(frozen=True)
class Send:
    """A command for one process's probe."""

    worker: Worker
    command: Command


@dataclass(frozen=True)
class ForceStack:
    """Get the stack of a process that does not answer, by a signal. It is about to be killed."""

    worker: Worker


@dataclass(frozen=True)
class ShowStacks:
    """Record where the ranks are. With a text, tell the user too."""

    lines: tuple[str, ...]
    text: str = ""


@dataclass(frozen=True)
class Confirm:
    """Tell the user what has been proven."""

    text: str
    resume: ResumeKind | None = None


@dataclass(frozen=True)
class Resumed:
    """How a model began. `save` is None for a start from step 0, and `kind` if unproven."""

    save: Save | None
    kind: ResumeKind | None
    trail: Trail | None = None  # by which a save that mendrun cannot read was recognised


@dataclass(frozen=True)
class Exactness:
    """Whether a training goes on as it would have undisturbed. The text says what differs."""

    is_exact: bool | None  # None once any of the attempt's trainings had nothing to compare
    text: str = ""
    save: Save | None = None  # one that is shown to resume exactly


@dataclass(frozen=True)
class HandOver:
    """The training that made this save is about to load it."""

    save: Save


@dataclass(frozen=True)
class ResumedByItself:
    """The job went on from a checkpoint that mendrun had not chosen, from before this run."""

    worker: Worker
    update: FirstUpdate
    step: int


@dataclass(frozen=True)
class ResumedInRange:
    """The first loss after a resume was in range, so that save stays good."""

    save: Save


@dataclass(frozen=True)
class Skipped:
    """One rank has made a step's update a no-op."""

    step: int
    rank: int
    samples: tuple[str, ...]  # the data set's indices
    text: str = ""  # for the user, where this rank's data was the cause


Action = (
    Alarm | Warn | Send | ForceStack | ShowStacks | Confirm | Resumed | ResumedByItself
    | ResumedInRange | Skipped | Exactness | HandOver
)  # fmt: skip


@dataclass(frozen=True)
class ProcessUsage:
    """What one process has used since it started."""

    cpu_seconds: float = 0.0
    bytes_written: int = 0
    bytes_read: int = 0
    is_stopped: bool = False


@dataclass(frozen=True)
class Usage:
    """What the supervisor sees of the job from outside."""

    last_output: float = 0.0
    output_is_blocked: bool = False  # mendrun's own reader is holding the job up
    matched: Mapping[str, str] = field(default_factory=dict)  # rules' patterns, with their lines
    logged_nans: int = 0  # NaN losses in a row, in the log
    any_node_is_active: bool = False
    # These two cost time, so they are there only when the hang detector is due for a sample.
    processes: Mapping[int, ProcessUsage] | None = None
    stale_locks: frozenset[str] = frozenset()


class Detector(Protocol):
    """Looks out for one kind of trouble. The workers have taken a message in before it sees it."""

    def on_message(self, worker: Worker, message: Message, now: float) -> Iterable[Action]:
        return ()

    def on_tick(self, workers: Workers, usage: Usage, now: float) -> Iterable[Action]:
        return ()

    def on_exit(self, workers: Workers, usage: Usage) -> Iterable[Action]:
        """The command has exited with 0, which is not believed by itself."""
        return ()
