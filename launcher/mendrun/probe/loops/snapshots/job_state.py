"""Looks at the job's variables from the loops that are running, within a budget of time."""

from __future__ import annotations

import gc
import sys
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from ...context import Probe
from ...frames import is_library, outwards
from ...training.script.sources import own_modules
from .data.passes import random_now
from .data.positions import Positions
from .files import Place, places_of
from .gradients import LeftoverGradients
from .libraries import is_known_library
from .open_files import OpenFiles
from .output_folders import MadeFolder
from .running import Level
from .source.liveness import dead_variables
from .state import tensors
from .state.capture import StateChanges, StateMark, StateNode, weight_shapes
from .state.code import code_by_path
from .state.generators import carried_numbers
from .state.members import Members, state_of_function
from .state.opaque import OpaqueObjects
from .state.replaced import deleted_attributes, replaced_objects
from .state.shared import shared_containers
from .state.tensors import TensorTable
from .state.values import class_name
from .state.walk import CODE, Path, Slot, Walk, is_trained, signature, signatures

FROZEN = "frozen"  # the kind of a node that only has a checksum
_NUMBERS = (int, bool, type(None))
_SHARE_OF_TIME = 0.005
_FIRST_SECONDS = 5.0  # the first steps need several looks, as the loop makes its variables
_MOST_IN_GLOBAL = 300
_MOST_COPIED_BYTES = 2**23  # of one tensor, at the head of an outer loop


class JobState:
    """Is made as an outermost loop begins, and notes how everything stands then."""

    def __init__(
        self, probe: Probe, positions: Positions, top: Level, has_loaded: bool, members: Members
    ) -> None:
        self._probe = probe
        self._positions = positions
        self.has_loaded = has_loaded
        self._began = time.monotonic()
        self._spent = 0.0
        self._modules: tuple[int, list[str]] = (0, [])  # how many there were, and the job's own
        self.began_at = time.time()
        self.folders: list[MadeFolder] = []
        self.earlier_updates = 0  # before this loop; a resume takes that training for set-up
        self.skipped_updates = 0  # those that this process was spared by its own resume
        self.members = members
        self.note_package(top)
        self._pass_over_tables(top)
        slots = Walk(self.members, {}).of(self.roots(top))
        self.start = StateMark(slots, is_start=True)
        self._code = code_by_path(slots, members)
        self.opaque = OpaqueObjects(slots, members)
        self.leftover_gradients = LeftoverGradients(slots)
        self.open_files = OpenFiles()
        self.open_files.note(slots)
        numbers = (slot for slot in slots if type(slot.value) in _NUMBERS and not slot.in_model)
        self.set_up = [StateNode(slot.path, "value", "new", slot.value) for slot in numbers]
        for slot in filter(_is_frozen, slots):
            checksum = self.start.signatures[slot.path]
            self.set_up.append(StateNode(slot.path, FROZEN, "start", checksum))

    @property
    def updates(self) -> int:
        """Counts them as an undisturbed run would."""
        return self._probe.updates + self.skipped_updates

    def note_package(self, level: Level) -> None:
        self.members.add_package(_package_of(level.frame))

    def has_loaded_at(self, path: Path) -> bool:
        """Tells whether a checkpoint that the set-up has loaded may have set this."""
        return self.has_loaded

    @property
    def has_time(self) -> bool:
        """Tells whether a look that can be done without is within the budget."""
        return self._spent < _FIRST_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began)

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.thread_time()  # a wait for a core or for the GPU is not the look's doing
        try:
            with without_gc():
                yield
        finally:
            self._spent += time.thread_time() - began

    def roots(self, level: Level) -> dict[str, Any]:
        """Names the job's modules, and then its frames from the outermost to this loop's."""
        frames = self._frames(level)[::-1]
        names = [frame.f_globals.get("__name__") for frame in frames if self._is_jobs(frame)]
        names += self._own_modules()
        roots = {f"module {name}": sys.modules[name] for name in names if name in sys.modules}
        calls: Counter[str] = Counter()
        for frame in (each for each in frames if each.f_code.co_name != "<module>"):
            calls[frame.f_code.co_name] += 1
            roots[f"{calls[frame.f_code.co_name]} {frame.f_code.co_name}"] = frame
        return roots

    def _frames(self, level: Level) -> list[Any]:
        return list(filter(self._is_jobs, outwards(level.frame)))

    def _pass_over_tables(self, top: Level) -> None:
        """Leaves out classes, and tables such as a registry, in the modules that have no loop."""
        near = {frame.f_globals.get("__name__") for frame in outwards(top.frame)}
        for name in set(self._own_modules()) - near:
            named = vars(sys.modules[name]).items()
            self.members.passed_over[name] = {k for k, v in named if not self._may_be_state(k, v)}

    def _may_be_state(self, name: str, value: Any) -> bool:
        if type(value) is FunctionType and self.members.is_own(value.__module__):
            return bool(state_of_function(value)) or name in value.__code__.co_names
        if name.startswith("__") or isinstance(value, CODE):
            return False
        slots = Walk(self.members, {}).at_most(_MOST_IN_GLOBAL, value)
        return bool(slots) and slots[0].kind not in ("other", "long")

    def _own_modules(self) -> list[str]:
        if self._modules[0] != len(sys.modules):
            # multiprocessing gives the script a second name.
            own = [n for n in own_modules() if not (is_known_library(n) or _is_second_name(n))]
            self._modules = (len(sys.modules), own)
        return self._modules[1]

    def _is_jobs(self, frame: Any) -> bool:
        return self.members.is_own(frame.f_globals.get("__name__")) or self.members.is_own(
            _package_of(frame)
        )

    def root_of(self, level: Level) -> tuple[str, Any]:
        """Gives the root that has this loop's variables."""
        name, root = list(self.roots(level).items())[-1]
        if root is level.frame:
            return name, root
        name = level.frame.f_globals.get("__name__")
        return f"module {name}", sys.modules.get(name)

    def dead_paths(self, level: Level) -> set[Path]:
        root, _ = self.root_of(level)
        return {(root, name) for name in dead_variables(level.site.file, level.site.line)}

    def slots(
        self, level: Level, left_out: Container[Path] = (), earlier: Any = None
    ) -> list[Slot]:
        slots = Walk(self.members, self.start.ids, left_out, earlier).of(self.roots(level))
        self.open_files.note(slots)
        return slots

    def digests(self, slots: list[Slot]) -> list[StateNode]:
        """Lists what cannot be saved, and is only compared after a resume."""
        return [*self.opaque.changes(slots), *carried_numbers(slots, self._positions.count_of)]

    def other_changes(self, slots: list[Slot], levels: list[Level]) -> list[StateNode]:
        """Lists the changes that leave no value to save."""
        dead = set().union(*map(self.dead_paths, levels))
        replaced = replaced_objects(slots, self.start, self.members, dead)
        return [*self._changed_code(slots), *replaced, *deleted_attributes(slots, self.start)]

    def _changed_code(self, slots: list[Slot]) -> list[StateNode]:
        """Lists the hooks and functions that are not as they were when the outermost loop began."""
        now = code_by_path(slots, self.members)
        paths = (slot.path for slot in slots if slot.path in self.start.ids)
        changed = (path for path in paths if now.get(path) != self._code.get(path))
        return [StateNode(path, "code", "start", now.get(path, "")) for path in changed]

    def changes(self, levels: list[Level]) -> StateChanges:
        outer = levels[:-1]
        entry = levels[-1].entry if outer else self.start
        return StateChanges(
            start=self.start,
            entry=entry,
            is_opening_redone=all(_is_opening_redone(each, entry) for each in outer),
            has_loaded=self.has_loaded,
            has_trained=self.earlier_updates > 0,
            at_outer_heads={
                n.path for each in outer if each.head_state for n in each.head_state[0]
            },
            position=self._positions.position_of,
        )

    def note_entry(self, level: Level) -> None:
        """Notes an inner loop's beginning."""
        self.note_package(level)
        if self.has_time and (level.site.has_trained or level.site.idle_visits < 2):
            with self.timed():
                level.entry = StateMark(self.slots(level))

    def note_outer_head(self, levels: list[Level]) -> None:
        """Keeps all but the large tensors, for the code between this head and the loop inside."""
        level = levels[-1]
        level.head_random = random_now(self._probe)
        level.head_state = None
        if not self.has_time:
            return
        with self.timed():
            slots = list(filter(_is_small, self.slots(level, self.dead_paths(level))))
            table = TensorTable(copies=True)
            nodes = self.changes(levels).nodes(slots, table.put, signatures(slots))
            level.head_state = (nodes, table)
            level.made_earlier = {id(slot.value) for slot in slots if self._is_made_late(slot)}

    def _is_made_late(self, slot: Slot) -> bool:
        """Tells whether a resume makes it only at the innermost head, from the snapshot alone."""
        if slot.kind != "object" or self.start.signatures.get(slot.path) == signature(slot):
            return False
        return not weight_shapes(slot.value) and self.members.can_make(class_name(type(slot.value)))

    def places(self, levels: list[Level], table: TensorTable) -> list[Place]:
        positions = self._positions
        is_whole_pass = not any(each.skipped for each in positions.passes.by_iterator.values())
        first_batch = positions.data.main_first_batch() if is_whole_pass else ""
        places = places_of(levels, table, first_batch)
        places[0] = places[0]._replace(set_up=self.set_up, folders=self.folders)
        places[-1].draws.update(positions.of_loaders())
        return places

    def nodes(
        self, levels: list[Level], table: TensorTable, has_gradient: Callable[[Any], bool]
    ) -> list[StateNode]:
        slots = self.slots(levels[-1], self.dead_paths(levels[-1]))
        nodes = self.changes(levels).nodes(slots, table.put, signatures(slots))
        for slot in (each for each in slots if each.kind == "tensor" and is_trained(each.value)):
            if has_gradient(slot.value):
                nodes.append(StateNode(slot.path, "gradient", "new", table.put(slot.value.grad)))
        nodes += self.digests(slots)
        return [*nodes, *self.other_changes(slots, levels), *shared_containers(slots, self.members)]


@contextmanager
def without_gc() -> Iterator[None]:
    """A look's many tuples would bring on a full collection, which takes longer than the look."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _is_second_name(name: str) -> bool:
    return name != "__main__" and sys.modules.get(name) is sys.modules.get("__main__")


def _is_opening_redone(level: Level, entry: StateMark | None) -> bool:
    """Tells whether a resume comes from this loop's head to the inner one with all that it had."""
    lacks_object = entry is not None and not level.made_earlier.isdisjoint(entry.ids.values())
    return bool(level.head_state or level.draws.count <= 1) and not lacks_object


def _is_frozen(slot: Slot) -> bool:
    is_weight = issubclass(type(slot.value), sys.modules["torch"].nn.Parameter)
    return slot.kind == "tensor" and is_weight and not slot.value.requires_grad


def _is_small(slot: Slot) -> bool:
    if slot.kind != "tensor":
        return slot.kind != "iterator"
    is_on_host = getattr(slot.value, "is_cpu", True)
    return not slot.in_model and is_on_host and tensors.size_of(slot.value) <= _MOST_COPIED_BYTES


def _package_of(frame: Any) -> str:
    """Names the installed package or script that a loop is in. It is empty for a user's file."""
    name = getattr(frame.f_globals.get("__spec__"), "name", frame.f_globals.get("__name__", ""))
    return name.partition(".")[0] if is_library(frame.f_code.co_filename) else ""
