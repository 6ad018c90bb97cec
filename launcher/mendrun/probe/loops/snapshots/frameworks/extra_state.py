"""Makes the extra state for each of a framework's checkpoints, and finds it again for a resume."""

from __future__ import annotations

from collections import deque
from contextlib import suppress

from ....context import Probe
from ....protocol import MOVE_THE_POSITION, changed_aspects
from ....rescue.random_states import RandomState
from ...training_loop import FollowedLoop, SaveRequest
from ..data.positions import Positions
from ..files import RankPart, read_places
from ..resume import SnapshotResume
from ..running import Level
from ..state.dataframes import is_dataframe
from ..state.tensors import TensorTable
from ..state.values import CannotSnapshot
from ..state.walk import Slot, shown
from ..writer import SnapshotWriter
from .extra_files import ExtraStateFiles
from .state import FrameworkState


def resume_with_extra_state(
    probe: Probe, loop: FollowedLoop, files: ExtraStateFiles, positions: Positions
) -> SnapshotResume | None:
    """Goes by the loaded step, since the script may have found its checkpoint by itself."""
    folder = files.needed_at(loop.step, loop.world_size) if loop.step else None
    if folder is None or loop.has_stateful_loader:
        return None
    with suppress(CannotSnapshot):
        part, _ = read_places(folder, loop.rank)
        if changed_aspects(part.remedies, probe.orders.remedies).isdisjoint(MOVE_THE_POSITION):
            return SnapshotResume(probe, folder, positions, is_extra=True)
    return None


class ExtraStateWriter:
    """Serves one call of a framework's loop. Its `write_` methods return whether they have."""

    def __init__(
        self,
        probe: Probe,
        loop: FollowedLoop,
        files: ExtraStateFiles,
        state: FrameworkState,
        writer: SnapshotWriter,
    ) -> None:
        self._probe = probe
        self._loop = loop
        self._files = files
        self._state = state
        self._writer = writer
        self._saved_step: int | None = None  # if the framework has saved since the last head
        self._heads: deque[tuple[int, int]] = deque(maxlen=2)  # the probe's step, and the loop's
        self.is_needed = False  # the framework's own resume would lose something
        self._obstacle = ""  # to the last one after a failure
        self.forgets = ""  # one such thing, which is likely to change the training

    def look(self, level: Level) -> None:
        """Finds out whether the checkpoints forget anything."""
        if self.forgets:
            return
        slots = self._state.forgotten(level)
        # A number may only be for the log. The replay finds those that matter.
        grave = (shown(slot.path) for slot in slots if _is_grave(slot))
        self.forgets = next(grave, "its place in a stream" if self._loop.forgets_data else "")
        self.is_needed |= bool(slots or self.forgets)

    def note_head(self) -> None:
        self._heads.append((self._probe.step, self._loop.step))

    def note_save(self) -> None:
        self._saved_step = self._loop.step
        self._files.discard(self._saved_step, [self._loop.rank])

    def write_if_saved(self, level: Level) -> bool:
        """Is called at a head."""
        step = self._saved_step
        self._saved_step = None
        if step is None or step != self._loop.step:
            return False
        with suppress(CannotSnapshot):
            self.look(level)
            if self.is_needed or self._loop.world_size > 1:  # another rank may need it
                table = TensorTable()
                parts = self._writer.part_of_this_head(RandomState.now(self._probe.gpu), table)
                return self._write(step, parts, table)
        return False

    def write_last_head(self, request: SaveRequest, level: Level | None, can_look: bool) -> bool:
        """Is called after a failure, with the level that is still running, if any."""
        loop = self._loop
        step = dict(self._heads).get(request.end.step, 0) if request.end.is_over else loop.step
        self._files.discard(step, range(loop.world_size) if request.random_by_rank else [loop.rank])
        try:
            if can_look and level:
                self.look(level)
            if can_look and request.end.is_over:
                table = TensorTable()
                return self._write(step, self._writer.parts(request, table), table)
        except (CannotSnapshot, RuntimeError) as why:
            self._obstacle = str(why).partition("\n")[0][:200]
        return False

    @property
    def lacks(self) -> str:
        """Says what a rescue without an extra state is known to lack, and why it has none."""
        return self.forgets and self.forgets + f" ({self._obstacle})" * bool(self._obstacle)

    def _write(self, step: int, parts: dict[int, RankPart], table: TensorTable) -> bool:
        room = 3 * self._loop.size()  # for the job's own saves
        can_restore = all(map(self._state.can_restore, parts.values()))
        return can_restore and self._files.write(step, parts, table, self.is_needed, room)


def _is_grave(slot: Slot) -> bool:
    """What is in a module of the job's that is not its script is most often a cache."""
    is_far = str(slot.path[0]).startswith("module ") and slot.path[0] != "module __main__"
    # No replay shows that one of these is cut short.
    is_history = isinstance(slot.value, (list, deque)) or is_dataframe(slot.value)
    return slot.kind == "generator" or ((slot.kind == "tensor" or is_history) and not is_far)
