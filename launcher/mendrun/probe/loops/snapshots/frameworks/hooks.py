"""Acts at the heads of a framework's loops: it writes what is due, and it resumes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .... import capabilities as can
from ....frames import variables_of
from ....protocol import LOOP_HAS_ENDED, FollowsSnapshot, Reply, TakesSnapshots
from ....rescue.rescuer import Rescuer
from ...training_loop import CannotRescue, FollowedLoop, SaveRequest, WrittenSave
from ..heads import LoopHeads, Observers
from ..job_state import JobState
from ..resume import SnapshotResume
from ..running import Level
from ..state.members import set_member
from ..state.values import CannotSnapshot
from ..state.walk import Path
from ..writer import SnapshotWriter, check_supported, estimated_size
from .extra_files import ExtraStateFiles
from .extra_state import ExtraStateWriter, resume_with_extra_state
from .functions import follow_loops
from .state import FrameworkState, LoadedPaths


class FrameworkSnapshots(LoopHeads):
    """Serves one call of a framework's loop at a time. It is the Rescuer's `LoopSnapshots`."""

    def __init__(self, observers: Observers, timed: SnapshotResume | None) -> None:
        super().__init__(observers)
        self._observers = observers
        self._timed = timed  # the snapshot that the attempt is to resume from
        self._running.turn_off()
        self._running.follows_all = True
        self._can_follow = False
        self._load: LoadedPaths | None = None  # while the framework loads a checkpoint
        self._loaded: set[Path] = set()
        self._loop: FollowedLoop | None = None
        self._rescuer: Rescuer | None = None
        self._files = ExtraStateFiles(self._probe, 0)
        self._extra: ExtraStateWriter | None = None
        self._is_ready = False  # for timed snapshots, as the supervisor was last told
        self._size = 0  # of one
        self._is_at_head = False
        self._skipped = 0  # batches, by the framework's own resume
        self._waits_for_epoch = False  # since that resume has begun this one

    # What the driver calls.

    def prepare(self, loop: FollowedLoop, loads: bool) -> None:
        """Acts before the framework has begun. With `loads`, it is about to load a checkpoint."""
        self._can_follow = False
        self._load = None
        self._loaded = set()
        if not self._probe.patcher.is_on(loop.snapshots_capability):
            return
        methods = loop.methods_with_loops()
        is_followed = all([follow_loops(*each, self._running) for each in methods])  # noqa: C419
        with suppress(CannotSnapshot):
            self._load = LoadedPaths(loop) if is_followed and loads else None
            self._can_follow = is_followed

    def after_load(self, loop: FollowedLoop) -> None:
        """Acts before the job's callbacks hear that the training begins.

        What a check before the loop changes counts as loaded too, since a resume leaves that out.
        """
        load = self._load
        self._load = None
        try:
            self._loaded |= load.after_load(loop) if load else set()
            if self._can_follow and loop.is_check_due:
                self._load = LoadedPaths(loop, with_tensors=False)
        except CannotSnapshot:
            self._can_follow = False

    def begin(self, loop: FollowedLoop | None, rescuer: Rescuer | None, training: Reply) -> bool:
        """Returns whether this call goes on from a snapshot, and not as the framework would."""
        self._give_up("")
        if loop:
            self.after_load(loop)
        is_timed = bool(loop and self._timed and training.resumes)
        if not (loop and rescuer and self._can_follow and self._probe.patcher.is_on(can.SNAPSHOTS)):
            if is_timed:
                self._probe.link.send(FollowsSnapshot())
                self._refuse(CannotSnapshot("its framework's loop is not followed"))
            return False
        self._loop = loop
        self._rescuer = rescuer
        rescuer.snapshots = self
        self._files = ExtraStateFiles(self._probe, training.training or 0)
        if is_timed:
            self._resume, self._timed = self._timed, None
        else:
            self._resume = resume_with_extra_state(self._probe, loop, self._files, self._positions)
        self._waits_for_epoch = bool(loop.step and not (self._resume or loop.can_count_skipped))
        self._updates = self._probe.updates
        self._running.turn_on()
        if self._resume:
            self._probe.link.send(FollowsSnapshot())
            self._resuming(loop.rewind)
        return self._resume is not None

    def note_save(self) -> None:
        """Notes that the framework is saving a checkpoint."""
        if self._extra and self.has_next_head:
            self._extra.note_save()

    def count_draws(self, iterator: Any, count: int) -> None:
        """Counts draws from the training's iterator. The first call comes before the first draw."""
        if self._loop:
            draws = self._positions.draws_from(iterator)
            draws.count += count + self._skipped
            self._positions.passes.next_skips += self._skipped
            self._skipped = 0

    def forget_draws(self, iterator: Any) -> None:
        self._positions.forget(iterator)

    def end(self, error: BaseException | None) -> None:
        self._set_ready(False)
        if self._resume and error is None:
            self._refuse(CannotSnapshot("its framework's loop has not come to that place"))

    # What the rescuer calls.

    @property
    def has_next_head(self) -> bool:
        return bool(self._running.levels)

    def write(self, request: SaveRequest) -> WrittenSave:
        if not (self._writer and self._is_ready and self._is_at_head):
            raise CannotRescue(LOOP_HAS_ENDED)
        return self._writer.write(request)

    def before_checkpoint(self) -> None:
        """Takes the last look now, since the framework's save changes objects such as a config."""
        if self._writer:
            self._writer.last_head.seal()

    def add_extra_state(self, request: SaveRequest) -> str:
        """Goes with the checkpoint that the framework has just written for a rescue.

        Returns what that checkpoint is known to lack, if there is no extra state.
        """
        if not (self._extra and self._rescuer):
            return ""
        if request.is_at_once:
            can_look = not self._waits_for_epoch
            level = next(reversed(self._running.levels), None)
            is_written = self._extra.write_last_head(request, level, can_look)
        else:
            self.note_save()
            is_written = self._write_extra_if_saved()
        return "" if is_written else self._extra.lacks

    # Heads.

    def _new_state(self, top: Level) -> JobState:
        loop = self._loop
        assert loop
        if self._resume:
            for name, value in loop.variables_of_first_start.items():
                set_member(top.frame, name, value)
        self._skipped = loop.skipped_batches(variables_of(top.frame))
        state = FrameworkState(self._probe, self._positions, top, loop, self._loaded)
        slots = state.slots(top)
        check_supported(slots)
        self._size = estimated_size(slots)
        self._writer = SnapshotWriter(self._observers, self._running, state, lambda: loop.model)
        self._extra = ExtraStateWriter(self._probe, loop, self._files, state, self._writer)
        self._extra.is_needed = self._resume is not None or self._writer.rnn_gpu is not None
        if self._rescuer:
            self._prepare_for_lost_ranks(self._writer, self._rescuer)
        return state

    def entered(self, level: Level) -> None:
        self._running.levels[0].has_inner = True
        super().entered(level)

    def _at_head(self, level: Level) -> None:
        if self._steps.pending or not (self._writer and self._loop and self._extra):
            return self._write_due(is_at_head=False)
        is_outer = level is self._running.levels[0]
        self._waits_for_epoch &= not (is_outer and level.draws.count)
        self._set_ready(not self._waits_for_epoch)
        if self._updates != self._probe.updates or (is_outer and level.draws.count):
            self._extra.note_head()
            self._keep_head(self._writer, level)
        return self._write_due(is_at_head=True)

    def _write_due(self, is_at_head: bool) -> None:
        self._is_at_head = is_at_head
        if self._rescuer:
            self._rescuer.write_if_due()
        self._write_extra_if_saved()
        self._is_at_head = False

    def _write_extra_if_saved(self) -> bool:
        if self._extra and self._is_at_head and not self._waits_for_epoch:
            return self._extra.write_if_saved(self._running.levels[-1])
        return False

    def left(self, level: Level, error: BaseException | None) -> None:
        is_outer = level is self._running.levels[0]
        if error is None and is_outer and level.numbers is not None and not self._resume:
            level.draws.count = len(level.numbers)  # after a `break`, no pass is left
            self._at_head(level)
        elif error is None:
            self._write_due(is_at_head=False)
        if self._extra and (error is not None or is_outer):
            self._extra.look(level)  # for a rescue that comes once its frames are gone
        super().left(level, error)
        if is_outer and self._writer:
            self._writer.gradients.end()

    def _arrived(self, resume: SnapshotResume) -> None:
        self._probe.link.send(FollowsSnapshot(has_arrived=True))
        if self._loop:
            self._loop.arrived()

    def _set_ready(self, is_ready: bool) -> None:
        if self._is_ready != is_ready:
            self._is_ready = is_ready
            self._probe.link.send(TakesSnapshots(is_ready, self._size))

    def _give_up(self, obstacle: str) -> None:
        self._running.turn_off()
        self._set_ready(False)
        self._write_due(is_at_head=False)
        if self._writer:
            self._writer.gradients.end()
        if self._rescuer:
            self._rescuer.snapshots = None
        if obstacle:
            self._probe.link.send(TakesSnapshots(False, obstacle=obstacle))
        self._loop = self._rescuer = self._writer = self._state = self._extra = None
