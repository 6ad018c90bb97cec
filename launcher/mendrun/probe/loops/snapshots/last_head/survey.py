"""Looks at all of the job's objects at one head, and checks later what has happened to them."""

from __future__ import annotations

import marshal
import sys
from collections.abc import Collection
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from ..files import Place
from ..job_state import JobState
from ..running import Level
from ..state import library_scalars, tensors
from ..state.capture import StateChanges, StateNode
from ..state.members import is_optimizer_state, slots_of
from ..state.shared import shared_containers
from ..state.tensors import TensorTable, WeakTensor
from ..state.values import SCALARS, CannotSnapshot, encode, is_long_text
from ..state.walk import Path, Slot, is_summed, is_trained, long_signature, shown, signatures
from .moved_tensors import MovedTensors
from .watch import MOST_CLONED_BYTES, Holder, members_dict

_MOST_UNCHANGED = 300  # that are copied at each head in case they change
_MOST_UNCHANGED_SIZE = 2**13  # of one, as text
_MOST_TEXT = 200
_TINY_BYTES = 512
_MOST_SAMPLED = 24
_MOST_EARLY_BYTES = 2**26
_MOST_EARLY_TENSORS = 32


class Watched(NamedTuple):
    """Describes one thing that is copied at each head."""

    node: StateNode  # as at the survey
    unchanged: str | None  # the signature with which it need not be saved
    is_plain: bool
    is_appended_to: bool


class HeadLayout(NamedTuple):
    """Has all that a snapshot needs besides a head's copies and the large tensors."""

    places: list[Place]
    nodes: list[StateNode]  # a large tensor is only named by its path
    watched: list[Watched]  # the plain ones, and then the others


class Survey:
    """`early` has the paths of the tensors that are known to change before a step's update."""

    def __init__(
        self, state: JobState, levels: list[Level], early: Collection[Path], statistics: set[int]
    ) -> None:
        self._state = state
        self.level = levels[-1]
        self._levels = list(levels)
        self._dead = state.dead_paths(self.level)
        slots = state.slots(self.level, self._dead)
        self.signatures = signatures(slots)
        self._changes = changes = state.changes(levels)
        self._changed = {s.path for s in slots if changes.is_changed(s, self.signatures[s.path])}
        self._memory = {s.path: tensors.identity_of(s.value) for s in slots if s.kind == "tensor"}
        self._named = {s.path: (id(s.value), s.target) for s in slots if not s.in_model}
        # The step boundary puts BatchNorm's statistics back.
        self.statistics = {slot.path for slot in slots if id(slot.value) in statistics}
        self.table = TensorTable()
        self.digests: list[StateNode] = []  # as the loop is left
        self.holders = self._choose(slots, early)
        self._holder_ids = {s.path[:-1]: h.id for h in self.holders for s in (*h.plain, *h.encoded)}
        self._watched = {s.path: s for h in self.holders for s in (*h.plain, *h.encoded)}
        rest = [slot for slot in slots if not self._is_watched(slot.path)]
        self.large = [slot for slot in rest if slot.kind == "tensor" and slot.path in self._changed]
        self.sampled = _one_of_each_group([s for s in self.large if s.path not in self.statistics])
        self.optimizer_states = _optimizer_states(slots)
        self.sampled_paths = [slot.path for slot in self.sampled]
        self._others = state.other_changes(slots, levels)
        self.layout = self._layout(levels, rest, changes)
        self.layout.nodes.extend(shared_containers(slots, state.members))
        self._lengths = {p: len(s.value) for p, s in self._watched.items() if s.kind == "long"}
        self._watched = dict.fromkeys(self._watched)  # type: ignore[assignment]

    def _is_watched(self, path: Path) -> bool:
        return any(path[:end] in self._watched for end in range(2, len(path) + 1))

    # What is copied at each head.

    def _choose(self, slots: list[Slot], early: Collection[Path]) -> list[Holder]:
        root_name, root = self._state.root_of(self.level)
        near = (root_name, f"module {self.level.frame.f_globals.get('__name__')}")
        holders = {id(root): Holder(root)}
        by_path = {slot.path: slot for slot in slots}
        copied = self._copied_tensors(slots, by_path, early)
        wholes = copied | self._drawn_generators(slots)
        room = _MOST_UNCHANGED
        for slot in sorted(slots, key=lambda slot: slot.holder is not root):
            if not _can_be_watched(slot, root) or _is_inside(slot.path, wholes):
                continue
            is_changed = slot.path in self._changed
            if is_long_text(slot.value) and (not is_changed or len(slot.value) > MOST_CLONED_BYTES):
                continue
            is_plain = slot.kind == "value" and _is_plain(slot.value)
            is_short = len(self.signatures[slot.path]) <= _MOST_UNCHANGED_SIZE
            is_wanted = is_changed or (room > 0 and is_short and _may_change(slot, near))
            if slot.path in copied or (is_changed and not is_plain and self._is_small(slot)):
                holders.setdefault(id(slot.holder), Holder(slot.holder)).encoded.append(slot)
            elif is_plain and is_wanted:
                holders.setdefault(id(slot.holder), Holder(slot.holder)).plain.append(slot)
                room -= not is_changed
        for slot in slots:
            if id(slot.holder) in holders and self._is_fixed(slot, copied):
                holders[id(slot.holder)].fixed += [slot] if _can_be_watched(slot, root) else []
        return list(holders.values())

    def _is_fixed(self, slot: Slot, copied: set[Path]) -> bool:
        """Tells whether it is not copied, so that its replacement calls for another survey."""
        if slot.path in copied:
            return False
        if slot.kind == "alias":  # one of a loss, a rate or a batch is replaced together with it
            is_data = slot.target in self._memory or type(slot.value) in (list, dict)
            is_result = is_data and slot.target in self._changed
            is_batch = slot.target in copied or _is_inside(slot.target, copied)
            return not slot.in_model and (is_trained(slot.value) or not (is_result or is_batch))
        if slot.kind == "value" and slot.path not in self._changed:
            return bool(library_scalars.name_of(type(slot.value)))  # such as the last log's time
        return slot.kind in ("object", "container", "iterator", "long")

    def _drawn_generators(self, slots: list[Slot]) -> set[Path]:
        """Their variables follow from their position, or from that of an iterator around them."""
        counted = {s.path for s in slots if s.kind == "iterator" and self._is_small(s)}
        generators = (slot.path for slot in slots if type(slot.value) is GeneratorType)
        return {path for path in generators if path in counted or _is_inside(path, counted)}

    def _is_small(self, slot: Slot) -> bool:
        if slot.kind == "iterator":
            return self._changes.position(slot.value) is not None
        if slot.kind == "generator":
            return self.signatures[slot.path] != self._state.start.signatures.get(slot.path)
        return slot.kind == "value" or (slot.kind == "long" and type(slot.value) is list)

    def _copied_tensors(
        self, slots: list[Slot], by_path: dict[Path, Slot], early: Collection[Path]
    ) -> set[Path]:
        """Finds the early tensors and the tiny ones, or the containers that have them."""
        copied = set()
        sizes = []
        for slot in (each for each in slots if each.kind == "tensor"):
            size = tensors.size_of(slot.value)
            is_tiny = size <= _TINY_BYTES and not slot.in_model and slot.path in self._changed
            if slot.path in early:
                sizes.append(size)
                copied.add(_outermost_container(slot, by_path).path)
            elif is_tiny and not isinstance(slot.holder, (list, tuple)) and len(copied) < 8:
                copied.add(slot.path)
        if len(sizes) > _MOST_EARLY_TENSORS or sum(sizes) > _MOST_EARLY_BYTES:
            raise CannotSnapshot(f"{shown(min(early, key=len))} changes before each update")
        return copied

    # What is not.

    def _layout(self, levels: list[Level], rest: list[Slot], changes: StateChanges) -> HeadLayout:
        nodes = list(self._others)
        for slot in (each for each in rest if each.path in self._changed):
            put = _named_by_path if slot.kind == "tensor" else self._small
            nodes += filter(None, [changes.node(slot, put)])
        plain = [self._describe(slot, True) for each in self.holders for slot in each.plain]
        encoded = [self._describe(slot, False) for each in self.holders for slot in each.encoded]
        return HeadLayout(self._state.places(levels, self.table), nodes, [*plain, *encoded])

    def _small(self, value: Any) -> Any:
        if tensors.size_of(value) > MOST_CLONED_BYTES or not getattr(value, "is_cpu", True):
            raise CannotSnapshot("it holds large tensors")
        return tensors.inline(value)

    def _describe(self, slot: Slot, is_plain: bool) -> Watched:
        data = None
        if slot.kind == "long":
            data = encode(slot.value, self._small)
        elif slot.kind == "iterator":
            data = self._changes.position(slot.value)
        kind = slot.kind if slot.kind in ("generator", "iterator") else "value"
        node = StateNode(slot.path, kind, self._changes.origin(slot), data)
        unchanged = self._changes.unchanged(slot) if is_plain else None
        return Watched(node, unchanged, is_plain, is_appended_to=slot.kind == "long")

    # Later.

    def let_go(self) -> None:
        self.holders = []
        self.large = self.sampled = self.optimizer_states = []

    def early_tensors(self) -> set[Path]:
        """Finds those that have changed since this head. It is called before the next update."""
        slots = self._state.slots(self.level, self._dead)
        slots = [s for s in slots if s.kind == "tensor" and s.path not in self.statistics]
        now = signatures(slots)
        early = set()
        for slot in (each for each in slots if each.path in self._memory):
            is_in_place = tensors.identity_of(slot.value) == self._memory[slot.path]
            if now[slot.path] != self.signatures[slot.path] or not is_in_place:
                if is_in_place and tensors.size_of(slot.value) > MOST_CLONED_BYTES:
                    raise CannotSnapshot(f"{shown(slot.path)} changes before each update")
                early |= set() if self._is_watched(slot.path) else {slot.path}
        return early

    def tensors_now(self, earlier: Any) -> dict[Path, WeakTensor]:
        """Checks that all else is as it was surveyed, and finds the tensors that are not copied."""
        found = {}
        slots = self._state.slots(self.level, self._dead, earlier)
        self.moved = MovedTensors(slots, self._state.members)
        self.digests = self._state.digests(slots)
        others = self._state.other_changes(slots, self._levels)
        for node in (*others, *self._others):
            if node not in others or node not in self._others:
                raise _changed_unseen(node.path)
        now = signatures(slots, with_tensors=False)
        for slot in slots:
            path = slot.path
            if self._holder_ids.get(path, id(slot.value)) != id(slot.value):
                is_kept = False  # so the copies are of an object that is gone
            elif path in self._lengths:
                is_kept = long_signature(slot.value[: self._lengths[path]]) == self.signatures[path]
            elif self._is_watched(path) or self._is_later(path):
                continue
            elif slot.kind in ("other", "alias", "detached"):
                is_kept = not self._is_pointed_elsewhere(slot)
            elif slot.kind == "tensor":
                found[path] = WeakTensor(slot.value, slot.in_model, is_summed(slot))
                is_kept = path in self.signatures
            else:
                # An evaluation may be under way.
                is_kept = now[path] == self.signatures.get(path) or path[-1] == "training"
            if not is_kept:
                raise _changed_unseen(path)
        return found

    def samples(self, found: dict[Path, WeakTensor]) -> dict[Path, Any]:
        """Copies a few values of each tensor that a rescue would read as it is by then."""
        paths = (node.path for node in self.layout.nodes if is_large(node))
        live = {p: found[p].get() for p in paths if p in found and p not in self.statistics}
        return {path: tensors.first_values(each) for path, each in live.items() if each is not None}

    def _is_pointed_elsewhere(self, slot: Slot) -> bool:
        """Tells whether an alias is of another object, under another path, than at the survey."""
        if slot.kind == "other" or slot.path not in self._named:
            return False
        identity, target = self._named[slot.path]
        return identity != id(slot.value) and target != slot.target

    def _is_later(self, path: Path) -> bool:
        """Tells whether a watched holder has gained or replaced this member since the last head."""
        return any(
            path[: end - 1] in self._holder_ids
            and (path[:end] not in self.signatures or path[:end] in self._dead)
            for end in range(2, len(path) + 1)
        )

    def check_in_place(self, path: Path, tensor: Any) -> None:
        """Behind a stuck stream, a tensor that has replaced the surveyed one is not filled yet."""
        if tensors.address_of(tensor) != self._memory[path][1]:
            raise CannotSnapshot(f"{shown(path)} was replaced by one that the GPU has yet to fill")

    def check_unchanged(self, found: dict[Path, WeakTensor]) -> None:
        """Checks the tensors that had not changed, and so are not saved."""
        kept = {path: each for path, each in found.items() if path not in self._changed}
        alive = {
            p: t for p, each in kept.items() if each.is_summed and (t := each.get()) is not None
        }
        sums = tensors.checksums(list(alive.values()), [True] * len(alive))
        for path, checksum in zip(alive, sums):  # noqa: B905
            if checksum != self.signatures[path]:
                raise _changed_unseen(path)


def _optimizer_states(slots: list[Slot]) -> list[Any]:
    optimizer = sys.modules["torch"].optim.Optimizer
    found = (s.value for s in slots if s.kind == "object" and issubclass(type(s.value), optimizer))
    return [state for each in found if isinstance(state := vars(each).get("state"), dict)]


def _changed_unseen(path: Path) -> CannotSnapshot:
    return CannotSnapshot(f"{shown(path)} has changed, at a moment that is not known")


def _may_change(slot: Slot, near_roots: tuple[str, ...]) -> bool:
    """Tells whether the loop is likely to change it one day."""
    if slot.path[-1] == "_val":  # OmegaConf has a holder for each setting, and each costs time
        return False
    if slot.in_model:
        return slot.path[-3:-2] == ("param_groups",)
    is_far = len(slot.path) == 2 and slot.path[0] not in near_roots
    return not (is_far or (type(slot.value) is str and len(slot.value) > _MOST_TEXT))


def _can_be_watched(slot: Slot, root: Any) -> bool:
    """An outer frame cannot change while the loop runs."""
    if type(slot.holder) is FrameType:
        return slot.holder is root
    members = members_dict(slot.holder)
    names = slots_of(slot.holder) if members is None else members
    return slot.path[-1] in names and slot.path[-1] != "training"


def _named_by_path(value: Any) -> Any:
    return {**tensors.description(value), "large": True}


def is_large(node: StateNode) -> bool:
    return type(node.data) is dict and "large" in node.data.get("tensor", ())


def _is_plain(value: Any) -> bool:
    """Tells whether marshal copies it faithfully. It would turn numpy's numbers into bytes."""
    if type(value) in SCALARS:
        return True
    try:
        return (
            repr(marshal.loads(marshal.dumps(value, 2))) == repr(value) and type(value) is not bytes
        )
    except ValueError:
        return False


def _is_inside(path: Path, paths: Collection[Path]) -> bool:
    return any(path[:end] in paths for end in range(2, len(path)))


def _outermost_container(slot: Slot, by_path: dict[Path, Slot]) -> Slot:
    """A batch may be a new dict on each step."""
    while (outer := by_path.get(slot.path[:-1])) and outer.kind == "container":
        if outer.path[-1] in ("_buffers", "_parameters") or is_optimizer_state(outer.path[-1]):
            break
        slot = outer
    return slot


def _one_of_each_group(slots: list[Slot]) -> list[Slot]:
    """Takes the last weight of each model, and the last tensor of each other holder."""
    module = sys.modules["torch"].nn.Module
    groups: dict[Any, Slot] = {}
    for slot in slots:
        inner = (n for n, key in enumerate(slot.path) if _is_inside_model(key))
        end = next(inner, None)
        is_own = isinstance(slot.holder, (dict, list, tuple, module)) and len(slot.path) > 2
        group = slot.path[:end] if end else slot.path[:-1] if is_own else slot.path
        if group not in groups or slot.path[-2] != "_buffers":
            groups[group] = slot
    if len(groups) > _MOST_SAMPLED:
        raise CannotSnapshot(f"over {_MOST_SAMPLED} separate tensors change as it trains")
    return list(groups.values())


def _is_inside_model(key: Any) -> bool:
    return key in ("_modules", "_parameters", "_buffers", "param_groups") or is_optimizer_state(key)
