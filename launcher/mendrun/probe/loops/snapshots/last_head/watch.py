"""Copies the small things that a step may change. It runs at each head, so it must be quick."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from types import FrameType
from typing import Any

from ....frames import FrameVariables
from ..state import tensors
from ..state.capture import StateNode
from ..state.members import dict_of, generator_state, slots_of
from ..state.tensors import TensorTable
from ..state.values import CannotSnapshot, encode, is_array, is_same_scalar, is_tensor
from ..state.walk import Slot

MOST_INLINE_BYTES = 2**16
MOST_CLONED_BYTES = 2**20
_MOST_APPENDED = 256


class Record:
    """Has the copies of one head. Only `data` can outlive the process."""

    def __init__(self) -> None:
        self.step = 0
        self.data = b""
        self.table = TensorTable()  # of the tensors that are too large for `data`, or on a GPU
        self.versions: list[tuple[Any, int]] = []  # of those in the table that are not copies
        self.samples: list[Any] = []
        self.host_tensors = b""
        self.more_nodes: list[StateNode] = []


class Holder:
    """One frame, dict or object, with those of its members that are watched."""

    def __init__(self, holder: Any) -> None:
        is_frame = type(holder) is FrameType
        self.id = id(holder)
        self.frame = holder if is_frame else None
        self.members: Any = None if is_frame else members_dict(holder)
        # Is for one that has no dict of its members.
        self.read: Callable[[], Any] = (
            FrameVariables(holder).read if is_frame else partial(slots_of, holder)
        )
        self.plain: list[Slot] = []  # marshal copies these
        self.encoded: list[Slot] = []
        self.fixed: list[Slot] = []  # objects whose members are watched or surveyed
        self.types: list[type] = []  # of all members

    def prepare(self) -> None:
        members = self.read() if self.members is None else self.members
        self.types = list(map(type, members.values()))
        self.get_plain = _getter([slot.path[-1] for slot in self.plain])
        self.objects = {slot.path[-1]: slot.value for slot in self.fixed}
        self.aliases = {slot.path[-1] for slot in self.fixed if slot.kind == "alias"}
        self.object_items = self.objects.items()
        self.plain = self.fixed = []
        self.encoded = [slot._replace(value=None, holder=None) for slot in self.encoded]


def _getter(keys: list[Any]) -> Callable[[Any], tuple[Any, ...]] | None:
    """An `itemgetter` of one key would give no tuple."""
    if len(keys) == 1:
        return lambda members: (members[keys[0]],)
    return itemgetter(*keys) if keys else None


def members_dict(holder: Any) -> Any:
    """Returns the dict that has a holder's members, or None if there is no such dict."""
    members = holder if isinstance(holder, dict) else dict_of(holder)
    return members if isinstance(members, dict) else None


class Sampled:
    """One large tensor. It is fetched from its source at each head, since it may be replaced."""

    def __init__(self, slot: Slot, holders: list[Holder]) -> None:
        self.source = _source_of(slot, holders)
        self.key = slot.path[-1]
        self.address = 0  # of the view
        self.view: Any = None

    def first_values(self, value: Any) -> Any:
        """Is for a value that the view is not of."""
        self.view = tensors.view_of_first_values(value)
        is_plain = self.view is not None and not hasattr(value, "_local_tensor")
        self.address = value.data_ptr() if is_plain else 0
        return tensors.copy_of_first_values(value) if self.view is None else self.view.raw


class Watch:
    """It keeps the holders alive, and so must be dropped when their loop ends."""

    def __init__(
        self,
        holders: list[Holder],
        sampled: list[Slot],
        count_of: Callable[[Any], int | None],
        optimizer_states: list[Any],
    ) -> None:
        # One grows at a weight's first update, which a loss scaler or a router may put off.
        self._state_sizes = [(state, len(state)) for state in optimizer_states]
        self._holders = holders
        self._sampled = [Sampled(slot, holders) for slot in sampled]
        self._count_of = count_of
        self._record = Record()
        self._lengths = {
            s.path: len(s.value) for h in holders for s in h.encoded if s.kind == "long"
        }
        for holder in holders:
            holder.prepare()

    def record(self, step: int, head: Any, is_kept: bool) -> Record | None:
        """Returns None if the job's objects are no longer laid out as they were surveyed.

        It writes over the last record, unless that `is_kept`.
        """
        for state, size in self._state_sizes:
            if len(state) != size:
                return None
        if self._record.table.tensors or is_kept:
            self._record = Record()
        record = self._record  # a new one at each head would take longer
        plain: list[Any] = []
        encoded = []
        samples = []
        variables: Any = None
        try:
            for holder in self._holders:
                if (members := holder.members) is None:
                    members = holder.read()
                    variables = members if holder.frame else variables
                if [*map(type, members.values())] != holder.types:
                    return None
                for key, old in holder.object_items:
                    if members[key] is not old and not self._follow_replaced(holder, members):
                        return None
                if get := holder.get_plain:
                    plain += get(members)
                for slot in holder.encoded:
                    encoded.append(self._encoded(slot, members[slot.path[-1]]))
            data = marshal.dumps((head, plain, encoded), 2)
            for each in self._sampled:
                source = each.source
                value = (variables if source is None else source)[each.key]
                is_viewed = each.address and value.data_ptr() == each.address
                samples.append(each.view.raw if is_viewed else each.first_values(value))
        except (CannotSnapshot, LookupError, ValueError, AttributeError):
            return None
        record.step, record.data, record.samples = step, data, samples
        return record

    def _follow_replaced(self, holder: Holder, members: Any) -> bool:
        """Accepts a new list or dict of the same tensors, as some jobs make of an EMA each step."""
        for key, old in holder.objects.items():
            new = members[key]
            if new is not old:
                is_holder = any(id(old) == each.id for each in self._holders)
                if is_holder or key in holder.aliases or not _are_alike(old, new):
                    return False
                holder.objects[key] = new
                for sampled in (each for each in self._sampled if each.source is old):
                    sampled.source = new
        return True

    def objects_at_head(self) -> dict[int, dict[Any, Any]]:
        """Gives those that the step under way may have replaced, such as a buffer of rollouts."""
        return {holder.id: holder.objects for holder in self._holders}

    def _encoded(self, slot: Slot, value: Any) -> Any:
        if slot.kind == "iterator":
            return self._count_of(value)
        if slot.kind == "generator":
            return encode(generator_state(value), self._put)
        if slot.kind != "long":
            return encode(value, self._put)
        length = self._lengths[slot.path]
        if not length <= len(value) <= length + _MOST_APPENDED:
            raise CannotSnapshot("it is time to survey this list again")
        return encode(value[length:], self._put)

    def _put(self, value: Any) -> Any:
        size = tensors.size_of(value)
        if size <= MOST_INLINE_BYTES and (is_array(value) or value.is_cpu):
            return tensors.inline(value)
        table = self._record.table
        described = table.put(value)
        name = described["name"]
        if is_array(value):
            table.tensors[name] = value.copy()
        elif size <= MOST_CLONED_BYTES:
            table.tensors[name] = table.tensors[name].clone()
        else:
            self._record.versions.append((table.tensors[name], value._version))
        return described


def _are_alike(old: Any, new: Any) -> bool:
    if is_same_scalar(old, new):
        return True
    if type(old) is not type(new) or type(new) not in (list, tuple, dict) or len(old) != len(new):
        return False
    items = [*old.values(), *new.values()] if type(new) is dict else [*old, *new]
    return all(map(is_tensor, items)) and (type(new) is not dict or old.keys() == new.keys())


def _source_of(slot: Slot, holders: list[Holder]) -> Any:
    """Gives None for the loop's own frame."""
    if type(slot.holder) is FrameType:
        is_watched = any(each.frame is slot.holder for each in holders)
        return None if is_watched else {slot.path[-1]: slot.value}
    if isinstance(slot.holder, (list, tuple)):
        return slot.holder
    members = members_dict(slot.holder)
    return members if members and slot.path[-1] in members else {slot.path[-1]: slot.value}
