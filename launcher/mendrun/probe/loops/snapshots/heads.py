"""Does what every followed loop needs as it begins and at its heads: it marks, and it resumes."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ...context import Probe
from ...events import Subscriptions
from ...protocol import SnapshotRefused
from ...training.models import Models
from ...training.steps import Steps
from ...training.trail import TrailRecorder
from .data.passes import random_now
from .data.positions import Positions
from .job_state import JobState
from .running import Level, RunningLoops, Site
from .state.values import CannotSnapshot

if TYPE_CHECKING:
    from ...rescue.rescuer import Rescuer
    from .resume import SnapshotResume
    from .writer import SnapshotWriter


class Observers(NamedTuple):
    """The parts of the probe that snapshots go by."""

    probe: Probe
    models: Models
    steps: Steps
    trail: TrailRecorder
    positions: Positions


class LoopHeads(ABC):
    """Is the listener of its RunningLoops. A subclass says whose loops those are."""

    def __init__(self, observers: Observers) -> None:
        self._probe, self._models, self._steps, self._trail, self._positions = observers
        self._running = RunningLoops(self._probe, self._steps, self._positions, self)
        self._state: JobState | None = None
        self._resume: SnapshotResume | None = None
        self._writer: SnapshotWriter | None = None
        self._updates = 0  # at the last head that ended a step
        self._learning = Subscriptions()
        events = self._probe.events
        self._learning.add(events.about_to_update, self._before_update)
        self._learning.add(events.changing_weights, self._before_update)
        self._learning.add(events.stepped, self._before_update)  # without an optimizer

    @abstractmethod
    def _new_state(self, top: Level) -> JobState:
        """Marks the job's variables as an outermost loop begins."""

    @abstractmethod
    def _at_head(self, level: Level) -> None:
        """Acts at each head that a resume does not skip from."""

    @abstractmethod
    def _arrived(self, resume: SnapshotResume) -> None:
        """Acts once a snapshot is restored."""

    @abstractmethod
    def _give_up(self, obstacle: str) -> None:
        """Follows no further loop."""

    # What RunningLoops calls.

    def is_awaited(self, site: Site, visit: int) -> bool:
        resume = self._resume
        levels = self._running.levels
        return bool(resume and self._resuming(lambda: resume.is_awaited(site, visit, levels)))

    def entered(self, level: Level) -> None:
        *outer, _ = self._running.levels
        resume = self._resume
        level.optimizers_before = self._models.optimizers_made
        try:
            if outer and self._state:
                self._state.note_entry(level)
            else:
                self._state = self._new_state(level)
        except CannotSnapshot as why:
            return self._refuse(why) if resume else self._give_up(str(why))
        if resume and resume.is_awaited(level.site, level.visit, outer):
            return self._resuming(lambda: resume.enter(level))  # type: ignore[no-any-return]
        level.entry_random = random_now(self._probe)
        return None

    def at_head(self, level: Level, iterator: Any) -> None:
        if self._resume and self._resume.is_on_the_way(level):
            return self._skip(self._resume, level, iterator)
        self._at_head(level)
        if level.has_inner:
            self._note_outer_head(level)
        return None

    def left(self, level: Level, error: BaseException | None) -> None:
        if self._resume and self._state and self._resume.is_on_the_way(level):
            self._resume.end_opening(self._state)
        if self._resume and self._resume.is_on_the_way(level) and error is None:
            self._refuse(CannotSnapshot(f"{level.site} has ended before the snapshot's place"))
        if self._writer and self._updates == self._probe.updates:
            self._writer.last_head.seal(level, goes_on=error is None)
        elif self._writer:
            self._writer.last_head.let_go(level)

    def failed(self, error: Exception) -> None:
        """An object that cannot be looked into costs the job its snapshots, and nothing else."""
        if self._resume:
            self._refuse(error)
        self._give_up(f"looking at its objects raised {error!r}"[:200])

    # Marks.

    def _note_outer_head(self, level: Level) -> None:
        try:
            if self._state:
                self._state.note_outer_head(self._running.levels)
        except CannotSnapshot:  # a snapshot will say what cannot be saved
            level.head_state = None

    def _prepare_for_lost_ranks(self, writer: SnapshotWriter, rescuer: Rescuer) -> None:
        """Has each head outlive this rank, and an update that a dead peer holds back."""
        from .last_head.rank_file import RankFile

        if rescuer.loop.world_size > 1 and rescuer.loop.is_replicated():
            writer.last_head.file = RankFile(self._probe, rescuer.random.path)
        if rescuer.boundary.may_run_ahead:
            writer.last_head.wait_for_update = rescuer.boundary.wait_for_queued_update

    def _keep_head(self, writer: SnapshotWriter, level: Level) -> None:
        """Keeps this head, at which a step has ended, for a failure in the next."""
        probe = self._probe
        last_head = writer.last_head
        if self._updates != probe.updates:
            writer.gradients.at_head()
        self._updates = probe.updates
        if self._state and self._state.open_files.files:
            self._state.open_files.flush()
        last_head.note(self._running.levels, probe.step)
        if last_head.is_learning:
            self._learning.start()
        if level.has_inner:
            last_head.seal(goes_on=True)  # the next pass may replace the model

    def _before_update(self) -> None:
        self._learning.stop()
        if self._writer:
            self._writer.last_head.before_update()

    # Resuming.

    def _skip(self, resume: SnapshotResume, level: Level, iterator: Any) -> None:
        state = self._state
        assert state
        if self._resuming(lambda: resume.skip(level, iterator, state)):
            self._resume = None
            state.began_at = resume.part.began_at
            for record in list(self._models.records.values()):
                record.is_loaded = True
            self._probe.events.snapshot_restored.fire()
            self._arrived(resume)
            self._note_outer_head(level)  # it is not known yet whether a loop lies inside

    def _resuming(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as why:  # the job must not train on from a half-restored state
            return self._refuse(why)

    def _refuse(self, why: Exception) -> None:
        """Waits to be ended, so that the job writes nothing."""
        link = self._probe.link
        request = link.new_id()
        link.send(
            SnapshotRefused(request, str(why) if isinstance(why, CannotSnapshot) else repr(why))
        )
        link.wait_for_reply(request)
        os._exit(1)
