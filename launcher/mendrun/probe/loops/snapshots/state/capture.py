"""Tells what has changed since a loop began, and encodes that.

What the script set up and the loop left alone is not saved, so a resume never overwrites it.
"""

from __future__ import annotations

import sys
import time
from array import array
from collections import deque
from collections.abc import Callable, Container
from typing import Any, Literal, NamedTuple

from ....device import weak_reference
from . import tensors
from .dataframes import is_dataframe
from .members import SEQUENCES, base_of, dict_of, generator_state
from .values import (
    MOST_ENCODED_ITEMS,
    SCALARS,
    CannotSnapshot,
    class_name,
    dict_kind,
    encode,
    is_named_tuple,
    is_scalar,
)
from .walk import Path, Slot, is_always_saved, is_summed, long_signature, shown, signatures

Origin = Literal[
    "start",  # it is the object that the path had as the outermost loop began
    "entry",  # or the one that it had as the innermost began
    "opening",  # a switch that the code before the innermost loop has set
    "new",
]
Put = Callable[[Any], Any]
_MOST_ORDERED = 2_000_000
_CLOCKS = [(clock, clock()) for clock in (time.time, time.monotonic)]  # with their first readings


class StateNode(NamedTuple):
    """One changed slot. `Restorer` has a method for each kind."""

    path: Path
    kind: str
    origin: Origin
    data: Any


class StateMark:
    """Says how the slots stood at one moment. It keeps none of them alive."""

    def __init__(self, slots: list[Slot], is_start: bool = False) -> None:
        self.signatures = signatures(slots, with_tensors=is_start)
        self.ids = {slot.path: id(slot.value) for slot in slots if type(slot.value) not in SCALARS}
        self.loaded: Container[Path] = ()  # from a checkpoint, where that is known path by path
        self.aliases = {slot.path for slot in slots if slot.kind == "alias"}
        self.sharded = {slot.path for slot in slots if _is_sharded(slot)}
        self._memory = {s.path: tensors.identity_of(s.value) for s in slots if s.kind == "tensor"}
        weights = (s for s in slots if is_start and s.kind == "tensor" and s.in_model)
        self.weights = {id(slot.value): slot.path for slot in weights}
        self._others = {s.path: weak_reference(s.value) for s in slots if s.kind == "other"}
        lists = (slot for slot in slots if is_start and _may_be_shuffled(slot))
        self.orders = {slot.path: array("Q", map(id, slot.value)) for slot in lists}
        self.attributes = {s.path: _names_in(s) for s in slots if is_start and s.kind == "object"}
        self._lists = {s.path for s in slots if is_start and issubclass(type(s.value), SEQUENCES)}
        self._dicts = {s.path for s in slots if is_start and issubclass(type(s.value), dict)}

    def had(self, slot: Slot) -> bool:
        """Tells whether that path had this very object."""
        if slot.kind == "tensor":
            return self._memory.get(slot.path) == tensors.identity_of(slot.value)
        if slot.kind == "other" and (reference := self._others.get(slot.path)):
            return reference() is slot.value  # its successor's successor often gets its id
        return self.ids.get(slot.path) == id(slot.value)

    def is_added_item(self, slot: Slot) -> bool:
        """Tells whether a list has gained this since, or a dict has gained a container with it.

        A dict's own new item does not count. It is most often a cache's, and is made when missed.
        """
        path = slot.path
        if path in self.signatures or not issubclass(type(slot.holder), (dict, *SEQUENCES)):
            return False
        outer = (path[:end] for end in range(len(path) - 1, 1, -1))
        grown = next((each for each in outer if each in self.signatures), None)
        return grown in self._lists or (grown in self._dicts and grown != path[:-1])


def _names_in(slot: Slot) -> list[str]:
    """Passes over a model's attributes, which FSDP takes away and puts back."""
    is_model = slot.in_model or issubclass(type(slot.value), sys.modules["torch"].nn.Module)
    return [] if is_model else [name for name in dict_of(slot.value) or () if type(name) is str]


def _is_sharded(slot: Slot) -> bool:
    return slot.kind == "tensor" and hasattr(slot.value, "_local_tensor")


def _may_be_shuffled(slot: Slot) -> bool:
    value = slot.value
    is_list = slot.kind == "long" and type(value) is list and len(value) <= _MOST_ORDERED
    return is_list and type(value[0]) not in (int, float)


class StateChanges(NamedTuple):
    """Compares slots with how they stood as the outermost loop and the innermost one began."""

    start: StateMark
    entry: StateMark | None = None  # if it is known
    is_opening_redone: bool = False  # a resume will run the code before that loop as it had run
    has_loaded: bool = False  # the set-up has loaded a checkpoint, which a resume's may not
    has_trained: bool = False  # the set-up has, and may end otherwise in a resume, as on a GPU
    at_outer_heads: Container[Path] = ()  # which a resume has set on its way
    position: Callable[[Any], Any] = lambda _: None  # of an iterator, if that is known

    def nodes(self, slots: list[Slot], put: Put, known: dict[Path, str]) -> list[StateNode]:
        """`known` has the slots' signatures."""
        changed = (slot for slot in slots if self.is_changed(slot, known[slot.path]))
        return [node for slot in changed if (node := self.node(slot, put))]

    def is_changed(self, slot: Slot, signature: str) -> bool:
        if slot.kind in ("generator", "iterator"):
            return True
        if slot.kind == "other" and self.start.had(slot):  # the variable may have come back to it
            return slot.path in self.at_outer_heads or bool(self.entry and not self.entry.had(slot))
        if slot.kind == "other":  # it cannot be encoded, and a resume would leave a gap for it
            is_made_again = self.is_opening_redone and self.entry and self.entry.had(slot)
            return not is_made_again and self.start.is_added_item(slot)
        if slot.kind == "tensor" and slot.path in self.start.sharded and not _is_sharded(slot):
            return False  # FSDP has left it gathered; the optimizer has its shard
        if slot.kind == "tensor":
            is_other = signature != self.start.signatures.get(slot.path)
            is_other |= slot.path in self.at_outer_heads or (self.has_trained and slot.in_model)
            return (
                is_other or is_always_saved(slot) or (self._may_be_loaded(slot) and is_summed(slot))
            )
        if slot.kind in ("container", "object") and not self.start.had(slot):
            return True
        return signature != self.unchanged(slot)

    def unchanged(self, slot: Slot) -> str | None:
        """Gives the signature with which a slot need not be saved, if there is one."""
        at_start = self.start.signatures.get(slot.path)
        at_entry = self.entry.signatures.get(slot.path, at_start) if self.entry else at_start
        if slot.path in self.start.loaded:
            return None
        if _is_text(slot.value) or is_dataframe(slot.value):
            return at_entry if self.is_opening_redone or at_entry == at_start else None
        may_be_loaded = self._may_be_loaded(slot) and slot.kind in ("value", "container")
        return at_start if at_entry == at_start and not may_be_loaded else None

    def _may_be_loaded(self, slot: Slot) -> bool:
        return slot.path in self.start.loaded or (
            self.has_loaded and not is_clock_reading(slot.value)
        )

    def origin(self, slot: Slot) -> Origin:
        entry = self.entry
        if type(slot.value) is bool:
            is_as_at_entry = entry and entry.signatures.get(slot.path) == repr(slot.value)
            return "opening" if is_as_at_entry and self.is_opening_redone else "new"
        if self.start.had(slot):
            return "start"
        is_unknown = entry is None and slot.kind != "tensor"
        return "entry" if is_unknown or (entry and entry.had(slot)) else "new"

    def node(self, slot: Slot, put: Put) -> StateNode | None:
        try:
            kind, data = self._encoded(slot, put)
        except CannotSnapshot as why:
            raise CannotSnapshot(f"{shown(slot.path)} has changed, and {why}") from None
        return (
            None
            if kind == "iterator" and not data
            else StateNode(slot.path, kind, self.origin(slot), data)
        )

    def _encoded(self, slot: Slot, put: Put) -> tuple[str, Any]:
        value = slot.value
        if slot.kind in ("alias", "detached"):
            return slot.kind, list(slot.target)
        if slot.kind == "generator":
            return "generator", encode(generator_state(value), put)
        if slot.kind == "other" and self.start.had(slot):
            return "first", None
        if slot.kind == "iterator":
            return "iterator", self.position(value)
        if slot.kind == "container":
            return "container", {**_shape_of(value), **self._other_keys(value)}
        if slot.kind == "object":
            return "object", [class_name(type(value)), weight_shapes(value)]
        if slot.kind == "long" and (order := self._order_of(slot)):
            return "order", order
        if (slot.kind == "long" or type(value) is bytes) and len(value) > MOST_ENCODED_ITEMS:
            raise CannotSnapshot(f"has over {MOST_ENCODED_ITEMS:,} items")
        if slot.kind == "long" and _is_subclass(value):
            return "items", [class_name(type(value)), encode(_plain_copy(value), put)]
        return "value", encode(value, put)

    def _other_keys(self, container: Any) -> dict[str, Any]:
        """Describes a dict's keys, if a path has some of them only by their place."""
        keys = list(dict.keys(container)) if isinstance(container, dict) else []
        if {str, int}.issuperset(map(type, keys)):
            return {}
        try:
            return {"all keys": [encode(key, self._path_of_key) for key in keys]}
        except CannotSnapshot:  # the set-up may make them all
            return {}

    def _path_of_key(self, tensor: Any) -> Any:
        if not (path := self.start.weights.get(id(tensor))):
            raise CannotSnapshot("it is no weight")
        return list(path)

    def _order_of(self, slot: Slot) -> list[int] | None:
        """Says where each item was as the loop began, if the list has only been reordered."""
        before = self.start.orders.get(slot.path)
        if before is None or not self.start.had(slot) or len(before) != len(slot.value):
            return None
        places = dict(zip(before, range(len(before))))  # noqa: B905
        order = [places.get(id(item), -1) for item in slot.value]
        if -1 in order:
            return None
        as_before = list(slot.value)
        for place, item in zip(order, slot.value):  # noqa: B905
            as_before[place] = item
        return order if long_signature(as_before) == self.start.signatures[slot.path] else None


def is_clock_reading(value: Any) -> bool:
    """Tells whether this process may have read it from a clock, as for a time limit."""
    return type(value) is float and any(first <= value <= clock() for clock, first in _CLOCKS)


def _is_text(value: Any) -> bool:
    """Such as a path or a dtype. Code that runs again may rightly give these another value."""
    numpy = sys.modules.get("numpy")
    is_number = isinstance(value, (int, float, range, *([numpy.generic] if numpy else [])))
    return value is not None and is_scalar(value) and not is_number


def _is_subclass(value: Any) -> bool:
    """Tells whether it is a list, a deque or a dict of a class that `encode` does not know."""
    if isinstance(value, dict):
        return not dict_kind(value)
    return isinstance(value, (list, deque)) and type(value) not in (list, deque)


def _plain_copy(container: Any) -> Any:
    base = base_of(container)
    return dict(base.items(container)) if issubclass(base, dict) else [*base.__iter__(container)]


def _shape_of(container: Any) -> Any:
    if isinstance(container, dict):
        keys = [key for key in dict.keys(container) if type(key) in (str, int)]
        return {"kind": dict_kind(container), "keys": keys}
    kind = type(container)
    if is_named_tuple(kind):
        return {"kind": kind.__name__, "length": len(container), "class": class_name(kind)}
    most = getattr(container, "maxlen", None)
    shape = {"kind": kind.__name__, "length": len(container), "most": most}
    return {**shape, "subclass": class_name(kind)} if _is_subclass(container) else shape


def weight_shapes(value: Any) -> str:
    """Tells a model from another of its class, for making a copy such as the best so far."""
    module = sys.modules["torch"].nn.Module
    if not issubclass(type(value), module):
        return ""
    own = [
        (name, tuple(each.shape)) for name, each in value._parameters.items() if each is not None
    ]
    return repr((own, list(value._modules)))
