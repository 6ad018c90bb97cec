"""Writes and reads state.json, by which a requeued or restarted mendrun goes on where it was.

The tables here are format 1. A key may be added, if a file without it still means the same. None
may be renamed or given another meaning, since users' run folders have them.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from mendrun.checkpoints.collect import Timeline
from mendrun.checkpoints.manager import CheckpointManager, StoredCheckpoints
from mendrun.checkpoints.save import Baseline, Part, RescueDetails, Save
from mendrun.checkpoints.side_files import SideVersion
from mendrun.checkpoints.trainings import KnownTraining, Trail, Trainings
from mendrun.checkpoints.verdict import Verdict
from mendrun.job.configs.discovery import with_configs
from mendrun.job.job import InProcessChanges, Job, Observed, Remedies
from mendrun.job.program import Option
from mendrun.job.settings import Setting
from mendrun.migrations import migrate_state
from mendrun.policy.ladders import Choice, History
from mendrun.probe.protocol import DataPass, Fingerprint, Identity, TrailStep
from mendrun.record.journal import Journal
from mendrun.record.summary import Summary
from mendrun.recovery.state import Position, RunState

FORMAT = 1
_RECENT_SAVES = 8  # stored beside those that are held


@dataclass(frozen=True)
class StoredJob:
    """Holds what the probe showed of the job, less its arguments, which may hold secrets."""

    remedies: Remedies = Remedies()  # noqa: RUF009
    observed: Observed = Observed()  # noqa: RUF009
    program: str = ""
    cwd: str = "."
    configs: tuple[str, ...] = ()
    options: tuple[Option, ...] = ()
    options_in_config: bool = False


@dataclass(frozen=True)
class UnfinishedRun:
    """Holds the record of an earlier mendrun that did not get to the end of this job."""

    summary: Summary
    job: StoredJob
    state: RunState
    tracked: StoredCheckpoints


KEYS: dict[type, str] = {
    # These three share the top level of the file.
    StoredJob: "remedies observed program cwd configs options options_in_config",
    RunState: "history applied failed_step progress_from numbers_failed nodes work has_trained"
    " node_failures replaced_at",
    StoredCheckpoints: "saves ledger_offset timeline past_paths rescues rescue_folders"
    " saving_callbacks side_files trainings refused_rescues",
    Trainings: "known seed hash_seed files code variables bucket_orders",
    KnownTraining: "number identities first_weights opening trails loop reached work has_left_loop"
    " has_ended ends_at",
    Trail: "step work writes steps is_open",
    DataPass: " ".join(DataPass._fields),
    Identity: " ".join(Identity._fields),
    TrailStep: " ".join(TrailStep._fields),
    SideVersion: "part model step began is_named removed_at",
    Remedies: "program edits live port sets_start_epoch precision micro_batch numerics_changed"
    " no_rescue no_snapshots fixed_micro_batch passed",
    Setting: "kind key value owner given choices full_name negation is_joined",
    InProcessChanges: "precision padding_side loader_workers lr_scale find_unused_parameters"
    " skipped_steps skipped_model drops_nonfinite",
    Observed: "probed seen precision padding_sides flips_padding loader_workers batch_sizes"
    " finished_stages passes_per_step trainings modules",
    Option: "flags kind default choices",
    History: "entered tried stale restarts",
    Choice: "rule position cause",
    Save: "step files began parts ours finished lacks work model updates writers in_background"
    " took_state ends_stage resumed_well fingerprints counters loop_start pointers baseline"
    " rescue side_flaw may_lack_files is_exact refused",
    RescueDetails: "home output resume_parameter seconds is_at_end is_progress leaves_out"
    " without_random uncalled has_own_statistics is_snapshot is_in_memory is_node_share"
    " remedies forgets repeated_steps",
    Part: "path stamp held verdict is_companion unseen unread",
    Verdict: "state reason format has_weights has_optimizer step world_size optimizer_step"
    " weights_guessed lacks missing largest_shape",
    Fingerprint: "optimizer shapes dtypes checksum values leading has_state updates layout",
    Baseline: "level limit top far risen_at first_checksums rate is_known",
    Timeline: "bases work first_step_at helpers",
}


class StateFile:
    """Writes state.json, from the checkpoints and the latest job and state that it was given."""

    def __init__(self, journal: Journal, checkpoints: CheckpointManager) -> None:
        self._journal = journal
        self._checkpoints = checkpoints
        self.job: StoredJob | None = None
        self.state = RunState()

    def update(self, job: Job | None = None, state: RunState | None = None) -> None:
        """Note these for the next `store`, as a relaunch should wait for few writes."""
        self.job = _stored(job) if job else self.job
        self.state = state or self.state

    def store(self, job: Job | None = None, state: RunState | None = None) -> None:
        self.update(job, state)
        self._journal.save()
        if self.job:
            text = state_text(self.job, self.state, self._checkpoints.state)
            self._journal.replace(self._journal.folder.state, text)


def state_text(job: StoredJob, state: RunState, tracked: StoredCheckpoints) -> str:
    recent = tracked.saves[-_RECENT_SAVES:]
    saves = [s for s in tracked.saves if s in recent or any(part.held for part in s.parts)]
    fields = {**_plain(job), **_plain(state), **_plain(replace(tracked, saves=saves))}
    return json.dumps({"format": FORMAT, **fields}, default=str)


def _plain(value: Any, is_measured: bool = False) -> Any:
    if type(value) in KEYS:
        is_measured = isinstance(value, Baseline | Fingerprint | TrailStep)
        return {key: _plain(getattr(value, key), is_measured) for key in KEYS[type(value)].split()}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if is_measured and type(value) is tuple and all(map(_is_finite_number, value)):
        return value  # hundreds of weights
    if isinstance(value, list | tuple):
        return [_plain(item, is_measured) for item in value]
    is_not_json = is_measured and isinstance(value, float) and not math.isfinite(value)
    return str(value) if is_not_json else value


def _is_finite_number(value: object) -> bool:
    return type(value) is float and math.isfinite(value)


def read_state(path: Path) -> tuple[StoredJob, RunState, StoredCheckpoints]:
    """Read the state.json of any release. Raises OSError or ValueError."""
    return parse_state(json.loads(path.read_bytes()))


def parse_state(fields: dict[str, Any]) -> tuple[StoredJob, RunState, StoredCheckpoints]:
    migrate_state(fields)
    # A RunState can hold a Job, which pydantic has no need to learn.
    state = TypeAdapter(_StoredState).validate_python(fields)
    return (
        TypeAdapter(StoredJob).validate_python(fields),
        RunState(**vars(state)),
        TypeAdapter(StoredCheckpoints).validate_python(fields),
    )


@dataclass(frozen=True)
class _StoredState:
    """Holds the stored part of a RunState."""

    history: History = History()  # noqa: RUF009
    applied: tuple[Choice, ...] = ()
    failed_step: int | None = None
    progress_from: Position | None = None
    numbers_failed: bool = False
    nodes: int = 0
    work: float = 0.0
    has_trained: bool = False
    node_failures: tuple[str, ...] = ()
    replaced_at: int | None = None


def _stored(job: Job) -> StoredJob:
    program = job.program
    return StoredJob(
        job.remedies,
        job.observed,
        program.name,
        program.cwd,
        tuple(program.configs),
        program.options,
        program.options_in_config,
    )


def with_stored(job: Job, stored: StoredJob) -> Job:
    """Add all that the unfinished run knew of the job to the job as it was given again."""
    program = replace(
        job.program, options=stored.options, options_in_config=stored.options_in_config
    )
    if stored.program and stored.program != program.name:  # it is inside a wrapper
        program = replace(program, name=stored.program, args=stored.configs, cwd=stored.cwd)
        program = with_configs(program)
    observed = replace(stored.observed, seen=False)
    return replace(job, program=program, remedies=stored.remedies, observed=observed)
