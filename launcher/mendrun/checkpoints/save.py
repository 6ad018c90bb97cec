"""One save of the training state: the files that a job wrote between two steps."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from mendrun.checkpoints.verdict import State, Verdict
from mendrun.probe.protocol import Fingerprint, LoopStart

FileStamp = tuple[int, int]  # size and modification time
Stamp = dict[str, FileStamp]  # by each file's name inside a part; a lone file's name is "."

# Values of `RescueDetails.leaves_out` that change nothing. Stored rescues have them.
LEFT_OUT_SAVE = "the job's own save"
LEFT_OUT_ANY_EVALUATION = "any evaluation"

_NUMBER = r"-?\d+(?:\.\d+)?"
_NUMBERS = re.compile(_NUMBER)
_PROGRESS = re.compile(rf"(step|iter|iteration|epoch|ep|ba|update|loss|acc)s?[-_=]?{_NUMBER}")


@dataclass(frozen=True)
class Baseline:
    """How the model had trained up to a save. A resume from it is judged against this."""

    level: float = math.inf  # the next five are those of its LossRange
    limit: float = math.inf
    top: float = -math.inf
    far: float = math.inf
    risen_at: int | None = None
    first_checksums: tuple[str, ...] = ()  # of the weights before any training
    rate: float = math.nan  # the learning rate of the saved step
    is_known: bool = False  # the steps up to the save have been seen


@dataclass(frozen=True)
class RescueDetails:
    """Holds what sets a save apart that mendrun had the job write."""

    home: str  # where the framework would have put it
    output: str  # the folder on the way there that existed at the time
    resume_parameter: str
    seconds: float = 0.0
    is_at_end: bool = False  # of an attempt
    is_progress: bool = False
    leaves_out: str = ""  # work of its step that a resumed run does not do
    forgets: str = ""  # state of the job's that it lacks
    without_random: tuple[int, ...] = ()  # the ranks whose random state it lacks
    uncalled: tuple[str, ...] = ()  # callbacks that might have added to it
    has_own_statistics: bool = False  # BatchNorm's are not those of rank 0
    is_snapshot: bool = False
    repeated_steps: int = 0  # of the training before its loop, which a resume runs again
    is_in_memory: bool = False
    is_node_share: bool = False  # each node has only its own ranks' parts
    remedies: tuple[str, ...] = ()  # those in force, as `Job.remedy_marks` gives them

    @property
    def loses_work(self) -> bool:
        """Say whether what it leaves out can change the training."""
        return self.leaves_out not in ("", LEFT_OUT_SAVE, LEFT_OUT_ANY_EVALUATION)


@dataclass(eq=False)
class Part:
    """A checkpoint file, or the files of one save in one folder."""

    path: Path
    stamp: Stamp
    held: Path | None = None
    verdict: Verdict | None = None
    is_companion: bool = False  # written beside the state, such as a JSON file with the epoch
    # In the checkpoint's own folder, but written by another node or by code that no hook sees.
    # These are verified and held, and never moved.
    unseen: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()  # those of them that the verdict leaves to other nodes

    @property
    def is_folder(self) -> bool:
        return "." not in self.stamp

    @property
    def in_place(self) -> bool:
        return self.is_unchanged_at(self.path)

    @property
    def is_steady(self) -> bool:
        """Say whether the copy that gets verified is still as it was found."""
        return self.is_unchanged_at(self.held or self.path)

    def is_unchanged_at(self, place: Path) -> bool:
        stamps = self.stamp.items()
        return bool(stamps) and all(stamp_of_file(place / name) == stamp for name, stamp in stamps)

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.stamp.values())

    @property
    def is_state(self) -> bool:
        return bool(self.verdict and (self.verdict.has_weights or self.verdict.has_optimizer))

    @property
    def is_named_state(self) -> bool:
        """Not just tensors that could be weights, as predictions could."""
        verdict = self.verdict
        return self.is_state and bool(
            verdict and (verdict.has_optimizer or not verdict.weights_guessed)
        )

    @property
    def is_whole(self) -> bool:
        """It holds all that a resume needs, whatever else was written with it."""
        verdict = self.verdict
        return bool(verdict and verdict.has_weights and verdict.has_optimizer)


@dataclass(eq=False)
class Save:
    """The state of one model at one step, as the job wrote it."""

    step: int
    files: list[Path] = field(default_factory=list)  # those that this node's processes wrote
    began: float = 0.0
    parts: list[Part] = field(default_factory=list)
    ours: bool = True  # False for a checkpoint from before this run, which the job resumed from
    finished: bool = False  # every writer went on after it
    lacks: str = ""  # what an interrupted save never got to
    work: float = 0.0  # the seconds of training that it holds
    model: int = 0
    updates: int = 0  # of its process, by which its files are known
    writers: int = 0
    in_background: bool = False
    took_state: bool = True  # the job called `state_dict` for it, or it is one of a known series
    ends_stage: bool = False  # the job went on from it with another model or optimizer
    resumed_well: bool = False  # a resume from it had its loss in range
    fingerprints: dict[int, list[Fingerprint]] = field(default_factory=dict)  # by rank
    counters: dict[str, int] = field(default_factory=dict)  # the job's own step and epoch in it
    loop_start: LoopStart | None = None
    pointers: dict[str, str] = field(default_factory=dict)  # the files that named it, and how
    baseline: Baseline = Baseline()
    rescue: RescueDetails | None = None
    side_flaw: Verdict | None = None  # of a file that was written with it, such as an EMA
    is_exact: bool = False  # a resume from it has repeated its trail
    refused: str = ""  # why a resume from it was given up for a better one
    may_lack_files: bool = False  # its writer was killed, and nothing vouches for its set of files

    @property
    def main(self) -> Part:
        """Return the part to resume from: the fullest, and of equals the first by name."""
        return max(sorted(self.parts, key=lambda part: part.path), key=_fullness)

    @property
    def essential(self) -> list[Part]:
        """Return the parts without which it is of no use."""
        main = self.main if self.parts else None
        return [part for part in self.parts if part is main or self._is_needed(part)]

    def _is_needed(self, part: Part) -> bool:
        main = self.main
        if part.is_companion:
            return False
        if shape(part.path) == shape(main.path):  # another rank's
            return part.is_state or part.verdict is None or part.verdict.state is State.BROKEN
        is_torn = part.verdict is not None and part.verdict.state is State.BROKEN
        return part.is_named_state or ((is_torn or part.verdict is None) and not main.is_whole)

    @property
    def verdict(self) -> Verdict:
        for part in self.essential:
            if part.verdict and part.verdict.state in (State.BROKEN, State.NONFINITE):
                return part.verdict
        if self.side_flaw:
            return self.side_flaw
        if self.lacks:
            return Verdict(State.BROKEN, f"the save was cut short, before {self.lacks}")
        return (self.parts and self.main.verdict) or Verdict(State.UNKNOWN, "not read yet")

    @property
    def holds_state(self) -> bool:
        """Predictions, samples and caches do not."""
        return bool(self.parts) and (self.main.is_named_state or self.took_state)

    @property
    def is_sound(self) -> bool:
        return self.holds_state and self.verdict.state is State.SOUND and self.main.is_state

    @property
    def is_bad(self) -> bool:
        is_guess = self.verdict.state is State.NONFINITE and self.verdict.weights_guessed
        is_wrong = self.verdict.state in (State.BROKEN, State.NONFINITE)
        return self.holds_state and is_wrong and not is_guess

    @property
    def is_snapshot(self) -> bool:
        return self.rescue is not None and self.rescue.is_snapshot

    @property
    def is_in_memory(self) -> bool:
        return self.rescue is not None and self.rescue.is_in_memory

    @property
    def has_optimizer(self) -> bool:
        return any(part.verdict and part.verdict.has_optimizer for part in self.parts)

    @property
    def available(self) -> bool:
        return bool(self.parts) and all(part.held or part.in_place for part in self.essential)

    def contains(self, file: Path) -> bool:
        return any(
            file == part.path or os.path.relpath(file, part.path) in part.stamp
            for part in self.parts
        )


def merit(save: Save) -> tuple[int, int, bool, bool]:
    """Rank a save. Of two alike, the job's own is the better: its step has no work left undone."""
    return save.model, save.step, save.has_optimizer, save.rescue is None


def _fullness(part: Part) -> tuple[bool, ...]:
    verdict = part.verdict or Verdict(State.UNKNOWN)
    named = verdict.has_weights and not verdict.weights_guessed
    is_torn = verdict.state is State.BROKEN
    is_sound = verdict.state is State.SOUND
    return (not part.is_companion, part.is_whole, named, is_torn, verdict.has_weights, is_sound)


def stamp_of_file(path: Path) -> FileStamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def stamp_of(path: Path, names: list[str]) -> Stamp:
    """Stamp the files of these names, without those that have gone meanwhile."""
    stamps = ((name, stamp_of_file(path / name)) for name in names)
    return {name: stamp for name, stamp in stamps if stamp}


def shape(path: Path) -> str:
    return name_shape(path.name)


def name_shape(name: str) -> str:
    """Return a name without its numbers."""
    return _NUMBERS.sub("#", name)


def series(path: Path) -> str:
    """Drop from a path the numbers that change from save to save. A seed or a fold stays."""
    name, count = _PROGRESS.subn(r"\1#", path.name)
    name = name if count else re.sub(r"\d+(?=\D*$)", "#", name)
    return os.path.join(path.parent, name)
