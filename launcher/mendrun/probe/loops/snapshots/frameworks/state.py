"""Looks at the variables of a job whose loop is a framework's."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from ....context import Probe
from ....frames import is_library, outwards
from ...training_loop import FollowedLoop
from ..data.positions import Positions
from ..files import RankPart
from ..job_state import FROZEN, JobState
from ..running import Level
from ..state.capture import is_clock_reading
from ..state.members import Members, is_optimizer_state
from ..state.walk import Path, Slot, Walk, signatures
from .functions import is_rewritten

# Keys on the way to what every framework's checkpoint has, or what its resume sets.
_KEPT = frozenset({"_parameters", "_buffers", "training", "param_groups"})
_NO_STATE = ("other", "object", "alias", "detached", "iterator")


class LoadedPaths:
    """Finds what a framework's load of a checkpoint changes. It is made before that load.

    Those paths count as changed from the start, since a later resume may load no checkpoint.
    """

    def __init__(self, loop: FollowedLoop, with_tensors: bool = True) -> None:
        self._with_tensors = with_tensors
        self._before = signatures(_slots_of(loop), with_tensors)

    def after_load(self, loop: FollowedLoop) -> set[Path]:
        slots = _slots_of(loop)
        now = signatures(slots, self._with_tensors)
        kept = _kept_paths(slots, loop)
        loaded: set[Path] = set()
        for path in (slot.path for slot in slots if not is_clock_reading(slot.value)):
            # What the framework has made since, such as a data set, was not loaded.
            was_there = path in self._before or path[:-1] in loaded
            if now[path] != self._before.get(path) and (was_there or path in kept):
                loaded.add(path)
        return loaded


class FrameworkState(JobState):
    """The trainer's objects come first, so that they have the same paths in every job."""

    def __init__(
        self, probe: Probe, positions: Positions, top: Level, loop: FollowedLoop, loaded: set[Path]
    ) -> None:
        self._loop = loop
        super().__init__(probe, positions, top, False, Members(loop.members))
        self.start.loaded = loaded

    def has_loaded_at(self, path: Path) -> bool:
        return path in self.start.loaded

    def roots(self, level: Level) -> dict[str, Any]:
        return {**self._loop.roots(), **super().roots(level)}

    def _frames(self, level: Level) -> list[Any]:
        frames = outwards(level.frame)
        return [each for each in frames if self._is_jobs(each) or is_rewritten(each.f_code)]

    def slots(
        self, level: Level, left_out: Container[Path] = (), earlier: Any = None
    ) -> list[Slot]:
        """Leaves out the objects that it makes for an epoch, such as a loader that skips."""
        frames = self._loop_frames(level)
        return [
            slot
            for slot in super().slots(level, left_out, earlier)
            if slot.path[0] not in frames
            or slot.path[:2] in self.start.signatures
            or (len(slot.path) == 2 and slot.kind in ("value", "tensor", "iterator"))
        ]

    def _loop_frames(self, level: Level) -> set[str]:
        """Names the roots that are the framework's own frames."""
        roots = super().roots(level).items()
        frames = ((name, each) for name, each in roots if hasattr(each, "f_back"))
        return {name for name, frame in frames if is_library(frame.f_code.co_filename)}

    def note_package(self, level: Level) -> None:
        """The framework's modules are not the job's."""

    def forgotten(self, level: Level) -> list[Slot]:
        """Lists what has changed, and the framework's own resume would not restore."""
        frames = self._loop_frames(level)
        slots = [slot for slot in self.slots(level) if slot.path[0] not in frames]
        kept = _kept_paths(slots, self._loop)
        start = self.start.signatures
        weights = (slot for slot in slots if slot.kind == "tensor" and "_parameters" in slot.path)
        frozen = {node.path for node in self.set_up if node.kind == FROZEN}
        switched = [
            s for s in weights if s.value.requires_grad == (s.path in frozen) and s.path in start
        ]
        slots = [slot for slot in slots if slot.kind not in _NO_STATE and slot.path not in kept]
        now = signatures(slots)
        return [*(slot for slot in slots if start.get(slot.path) != now[slot.path]), *switched]

    def can_restore(self, part: RankPart) -> bool:
        """A library's object that an earlier epoch has put in place cannot be made again."""
        objects = (n for place in part.places for n in place.head_nodes if n.kind == "object")
        for path, _, origin, (name, shapes) in objects:
            is_missed = origin != "start" and (
                path in self.start.signatures or type(path[-1]) is int
            )
            if is_missed and not (shapes or self.members.can_make(name)):
                return False
        return True


def _slots_of(loop: FollowedLoop) -> list[Slot]:
    return Walk(Members(loop.members), {}).of(loop.roots())


def _kept_paths(slots: list[Slot], loop: FollowedLoop) -> set[Path]:
    """Finds what the framework's checkpoints have. Each slot comes after its holder."""
    kept: set[Path] = set()
    for slot in (each for each in slots if each.kind != "generator"):
        key = slot.path[-1]
        names = {key, type(slot.value).__name__} if slot.path[0] == "trainer" else set()
        is_torchs = key in _KEPT or is_optimizer_state(key)
        is_count = slot.path[:-1] == ("trainer",) and slot.kind == "value" and key in loop.own_names
        if is_torchs or is_count or slot.path[:-1] in kept or not names.isdisjoint(loop.kept):
            kept.add(slot.path)
    return kept
