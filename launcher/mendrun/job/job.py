"""The job: the user's command, what it turned out to run, and the remedies in force."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from mendrun.job.find_settings import find_settings, launcher_settings
from mendrun.job.launchers import Launch
from mendrun.job.program import Program, Scalar
from mendrun.job.settings import Setting, show
from mendrun.job.spellings import Vocabulary
from mendrun.policy.programs import Profile, Spellings
from mendrun.text import display_path


@dataclass(frozen=True)
class InProcessChanges:
    """Remedies that the probe applies inside the workers."""

    precision: tuple[str, str] | None = None  # old and new
    padding_side: str | None = None
    loader_workers: int | None = None
    lr_scale: float | None = None
    find_unused_parameters: bool = False
    skipped_steps: tuple[int, ...] = ()  # whatever their gradients are
    skipped_model: int = 0  # whose steps those are
    drops_nonfinite: bool = False


@dataclass(frozen=True)
class Remedies:
    """Everything that stays on from one attempt to the next, and through a requeue."""

    program: str = ""  # the one that the edits are for
    edits: tuple[Setting, ...] = ()
    live: InProcessChanges = InProcessChanges()
    port: int | None = None
    sets_start_epoch: bool = False  # a resume has shown that the script does not restore its epoch
    no_rescue: bool = False  # the script could not resume from one
    no_snapshots: bool = False  # its framework could not resume from one
    # For the next attempt to prove.
    precision: str | None = None
    micro_batch: tuple[int, int] | None = None  # its size, and the passes per step before
    numerics_changed: bool = False
    fixed_micro_batch: str = ""  # why a smaller one was found to be another objective
    passed: int = 0  # how often a rule has passed its own arguments or variables


class ResumeWay(Enum):
    """Says how a job comes by the checkpoint that it is to resume from."""

    BY_SETTING = auto()  # an argument or a config names it, on this node or on another
    # The probe gives these two to the framework's loop, whether or not a setting names them too.
    BY_FRAMEWORK = auto()  # a checkpoint that the framework wrote of its own accord
    BY_PROBE = auto()  # a rescue, which the probe had it write
    BY_ITSELF = auto()  # the job has no way to be told, and can only find the checkpoint


@dataclass(frozen=True)
class Resume:
    """Names the checkpoint that the next attempt resumes from, and how the job is told."""

    path: str
    paths: tuple[str, ...]  # everything that was saved with it
    step: int
    edits: tuple[Setting, ...] = ()
    way: ResumeWay = ResumeWay.BY_ITSELF
    form: int = 0  # which of the spellings of the path the edits have
    forms: int = 0  # how many there are to try
    model: int = 0  # the training that it belongs to
    drill: bool = False
    is_snapshot: bool = False  # the probe restores it, and the job is told nothing

    @property
    def told(self) -> bool:
        return self.way is not ResumeWay.BY_ITSELF

    @property
    def in_process(self) -> bool:
        return self.way in (ResumeWay.BY_FRAMEWORK, ResumeWay.BY_PROBE)

    @property
    def other_forms(self) -> bool:
        return self.form + 1 < self.forms

    def as_told(self) -> "Resume":
        """Hold the job to this checkpoint, since another node's is told of it."""
        return self if self.told else replace(self, way=ResumeWay.BY_SETTING)

    def without_edits(self) -> "Resume":
        way = self.way if self.in_process else ResumeWay.BY_ITSELF
        return replace(self, edits=(), way=way, forms=0)


@dataclass(frozen=True)
class Changes:
    """What has happened to the job since its trail was recorded, apart from remedies."""

    is_rerun: bool = False  # its user has started mendrun again
    is_forced: bool = False  # with --mend-resume
    files: tuple[str, ...] = ()  # those of its source and its inputs that differ
    code: tuple[str, ...] = ()  # those of them that are source
    named_variables: tuple[str, ...] = ()  # that differ, and that its files mention
    has_other_variables: bool = False

    @property
    def needs_replay(self) -> bool:
        """Say whether only a replay that matches can show it to be the same job."""
        return self.is_rerun and not self.is_forced and bool(self.files or self.named_variables)

    @property
    def description(self) -> str:
        names = [*map(display_path, self.files), *self.named_variables]
        return f"{', '.join(names[:3])} {'has' if len(names) == 1 else 'have'} changed"


@dataclass(frozen=True)
class Investigation:
    """A rerun of some steps with extra checks, to find where a failure begins."""

    kind: str
    steps: tuple[int, int]


@dataclass(frozen=True)
class Observed:
    """How the last attempt trained, as the probe saw it."""

    probed: bool = True  # until an attempt shows otherwise
    seen: bool = False  # whether the program is as a worker showed it
    precision: str | None = None
    padding_sides: tuple[str, ...] = ()
    flips_padding: bool = False
    loader_workers: int = 0
    batch_sizes: tuple[int, ...] = ()  # of its data loaders
    finished_stages: tuple[str, ...] = ()  # trainings that a shell script ran before this one
    passes_per_step: int = 0
    trainings: int = 0  # calls of Trainer.train or Trainer.fit
    modules: tuple[str, ...] = ()  # the classes of those that were running, such as its loss


@dataclass(frozen=True)
class Job:
    """The user's command, what is known of its program, and the remedies in force."""

    launch: Launch
    program: Program
    vocabulary: Vocabulary
    observed: Observed = Observed()
    remedies: Remedies = Remedies()
    resume: Resume | None = None
    investigation: Investigation | None = None
    changes: tuple[str, ...] = ()  # since the last attempt, for people to read
    since_trail: Changes = Changes()

    @cached_property
    def settings(self) -> list[Setting]:
        """Every setting of the job, with the remedies' values."""
        found = [*launcher_settings(self.launch), *find_settings(self.program, self.profile)]
        return list(
            {setting.address: setting for setting in (*found, *self.remedies.edits)}.values()
        )

    @cached_property
    def profile(self) -> Profile | None:
        return self.vocabulary.profile(self.program)

    @cached_property
    def spellings(self) -> Spellings:
        return self.vocabulary.spellings(self.profile)

    @property
    def edits(self) -> tuple[Setting, ...]:
        return self.remedies.edits + (self.resume.edits if self.resume else ())

    @property
    def ranks(self) -> int | None:
        """Count the workers of all nodes, if the command says how many there are."""
        return self.launch.local_ranks and self.launch.local_ranks * self.launch.nnodes[1]

    def remedy_marks(self, nodes: int) -> tuple[str, ...]:
        """Mark the remedies in force, by what a replay may no longer expect of an older trail."""
        remedies = self.remedies
        live = self.remedies.live
        aspects = {
            "arithmetic": (remedies.precision, live.precision, live.lr_scale, live.skipped_steps),
            "rate": (live.lr_scale,),
            "batch": (remedies.micro_batch,),
            "data": (live.padding_side,),
            "workers": (live.loader_workers is not None and live.loader_workers + 1,),
            "nodes": (nodes - 1,),
            "settings": (remedies.passed,),
        }
        return tuple(f"{name}={values}" for name, values in aspects.items() if any(values))

    def set(self, setting: Setting, value: Scalar) -> "Job":
        """Change one setting. The probe reports a live setting itself, if it has to change it."""
        if setting.kind == "live":
            return self.pin(setting, value)
        return (
            self
            if setting.value == value
            else self.pin(setting, value).noting(describe(setting, value))
        )

    def pin(self, setting: Setting, value: Scalar) -> "Job":
        """Give a setting this value in every later attempt, and say nothing."""
        edits = {edit.address: edit for edit in self.remedies.edits}
        edits[setting.address] = replace(setting, value=value, given=True)
        return self.with_remedies(edits=tuple(edits.values()), program=self.program.name)

    def with_remedies(self, **changes: Any) -> "Job":
        return replace(self, remedies=replace(self.remedies, **changes))

    def with_live(self, **changes: Any) -> "Job":
        return self.with_remedies(live=replace(self.remedies.live, **changes))

    def noting(self, change: str) -> "Job":
        return replace(self, changes=(*self.changes, change))


def describe(setting: Setting, value: Scalar) -> str:
    return f"{setting.label()} {show(setting.value)} -> {show(value)}"
