"""What the proof of a resume is given, what it learns of each training, and its alarms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mendrun.checkpoints.save import Save
from mendrun.checkpoints.save_list import SaveList
from mendrun.checkpoints.trainings import KnownTraining, Trail, Trainings
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.monitor.actions import (
    Alarm,
    ResumeKind,
)
from mendrun.monitor.replay import Difference
from mendrun.probe.protocol import (
    FileEvent,
)
from mendrun.text import display_path

# Details of the alarms, which recovery answers.
RESUME_FAILED = "resume_failed"
JOB_CHANGED = "job_changed"
BETTER_SAVE = "better_save"  # another save, or step 0, may give an exact run
MISLED_BY_OUTPUT = "misled_by_output"  # it takes its step from there, but not its weights
OTHER_OBJECTIVE = "other_objective"


@dataclass(frozen=True)
class KnownSaves:
    """Shows the proof the checkpoint manager's lists. The proof registers new trainings."""

    saves: SaveList = field(default_factory=SaveList)
    reads: Sequence[FileEvent] = ()
    past_paths: Mapping[str, int | None] | None = None
    trainings: Trainings = field(default_factory=Trainings)


@dataclass
class Start:
    """How one training began in this attempt."""

    training: KnownTraining | None
    trail: Trail | None  # the steps that it has to repeat
    save: Save | None = None
    kind: ResumeKind | None = None
    is_placed: bool = True  # the step that it began at is known
    has_first_weights: bool = False  # the very ones of the first launch
    differences: list[Difference] = field(default_factory=list)
    is_open: bool = True  # the verdict is still to come
    is_stopped: bool = False  # by the verdict, so its steps are void
    has_position: bool = False  # its next save has shown that its loop went on
    # What an earlier attempt did at the step that it goes on from.
    had_ended: bool = field(init=False)
    had_left_loop: bool = field(init=False)
    last_loop: str = field(init=False)

    def __post_init__(self) -> None:
        known = self.training or KnownTraining(0)
        is_at_end = self.trail is not None and self.trail.step >= known.reached > 0
        self.had_ended = is_at_end and known.has_ended
        self.had_left_loop = is_at_end and known.has_left_loop
        self.last_loop = known.loop

    @property
    def is_resume(self) -> bool:
        """Say whether it goes on from a save, and not from step 0."""
        return self.save is not None or bool(self.trail and self.trail.step)

    @property
    def recorded_ranks(self) -> set[int]:
        return {*self.trail.steps, *self.trail.writes} if self.trail else set()

    @property
    def source(self) -> str:
        if self.save:
            return display_path(self.save.main.path)
        return f"step {self.trail.step if self.trail else 0}"


def alarm(text: str, cure: str, *details: str) -> Alarm:
    return Alarm(Diagnosis("user_error", text, cure, details=frozenset(details)))


def job_changed(change: str) -> Alarm:
    return alarm(f"The job is not the one that was interrupted: {change}.", "", JOB_CHANGED)


def if_doubtful(save: Save, max_lost_work: float) -> list[str]:
    """The job may have died before it wrote the rest of that save."""
    return [BETTER_SAVE] if save.may_lack_files and save.work <= max_lost_work else []
