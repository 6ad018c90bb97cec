"""Lists the job's variables, and all that is inside them, each once and with a path to it."""

from __future__ import annotations

import collections
import marshal
import sys
from binascii import crc32
from collections.abc import Container, Iterator, Mapping
from itertools import islice
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, Literal, NamedTuple

from ....training.script.variables import generator_state as digest_of_generator
from . import tensors
from .dataframes import is_dataframe, sampled_columns
from .members import (
    ATTRIBUTES,
    SEQUENCES,
    Key,
    Members,
    base_of,
    dict_of,
    generator_state,
    is_optimizer_state,
)
from .plain_objects import is_plain_object
from .values import (
    PACKED,
    SCALARS,
    TEXTS,
    CannotSnapshot,
    class_name,
    dict_kind,
    is_array,
    is_long_text,
    is_object_array,
    is_scalar,
    is_tensor,
)

Path = tuple[Key, ...]  # a root's name, and then one key for each step inwards
Kind = Literal[
    "value",  # a scalar, or a small container of them
    "long",  # a container that is too long to look into, a DataFrame, or an array of objects
    "tensor",  # or an array
    "generator",  # of random numbers
    "iterator",
    "container",
    "object",
    "alias",  # it is listed under another path
    "detached",  # a tensor with the very memory of one that is listed under another path
    "other",  # which is left to the job's set-up
]
CODE = (type, FunctionType, ModuleType)
_MOST_SLOTS = 300_000
_MOST_IN_VALUE = 256
_MOST_KEYS = 64
_MOST_OBJECTS = 256  # in a list, such as a meter for each class
_MOST_TENSOR_KEYS = 16_384
_MOST_PLAIN_OBJECTS = 1024  # in one dict; more are a table, such as a vocabulary
_MOST_SUMMED_BYTES = 2**26
_SAMPLED_ITEMS = 256
_MOST_DIGESTED_ITEMS = 200_000
_MOST_DIGESTED_BYTES = 2**20
_NOT_SHOWN = ("_modules", "_parameters", ATTRIBUTES)
_NUMBERS = SCALARS - TEXTS
_CONTAINERS = (dict, set, frozenset, *SEQUENCES)


class Slot(NamedTuple):
    """One variable, attribute or item."""

    path: Path
    kind: Kind
    value: Any
    holder: Any
    in_model: bool  # or in an optimizer
    target: Path = ()  # of an alias


class Walk:
    """Lists each holder before its members.

    An object is listed under the path that it had before, or else under the first that leads to it.
    So the variable of a finished `for group in optimizer.param_groups` is only an alias.
    """

    def __init__(
        self,
        members: Members,
        before: Mapping[Path, int],
        left_out: Container[Path] = (),
        earlier: Mapping[int, Mapping[Key, Any]] | None = None,
    ) -> None:
        """`before` has the ids of an earlier walk. Only scalars are taken of what is `left_out`.

        `earlier` has members that count in place of the present ones, by their holder's id.
        """
        self._earlier = earlier or {}
        torch = sys.modules["torch"]
        self._heavy = (torch.nn.Module, torch.optim.Optimizer)
        self._members = members
        self._before = before
        self._left_out = left_out
        self._seen: dict[int, Path] = {}
        self._memory: dict[Any, Path] = {}
        self._most = _MOST_SLOTS
        self._new: list[Slot] = []
        self._slots: list[Slot] = []

    def of(self, roots: Mapping[str, Any]) -> list[Slot]:
        self._seen = {id(root): (name,) for name, root in roots.items()}
        for name, root in roots.items():
            self._visit(self._inside((name,), root, False), defers=bool(self._before))
        self._visit(iter(self._new), defers=False)
        return self._slots

    def at_most(self, most: int, value: Any) -> list[Slot]:
        """Lists a value and what is inside it, or nothing if that makes more slots."""
        self._most = most
        try:
            self._visit(iter([Slot(("", ""), "value", value, None, False)]), defers=False)
        except CannotSnapshot:
            return []
        return self._slots

    def _inside(self, path: Path, holder: Any, in_model: bool) -> Iterator[Slot]:
        in_model = in_model or issubclass(type(holder), self._heavy)
        members = self._members.of(holder)
        if id(holder) in self._earlier:
            members = {**members, **self._earlier[id(holder)]}
        return _slots_of(path, holder, members, in_model)

    def _visit(self, first: Iterator[Slot], defers: bool) -> None:
        waiting = [first]
        while waiting:
            slot = next(waiting[-1], None)
            if slot is None:
                waiting.pop()
            elif type(slot.value) in SCALARS:
                self._slots.append(slot)
            elif slot.path in self._left_out:
                continue
            elif defers and self._before.get(slot.path) != id(slot.value):
                self._new.append(slot)
            elif self._add(slot):
                waiting.append(self._inside(slot.path, slot.value, slot.in_model))
            elif self._slots[-1].kind in ("long", "tensor") and (
                attributes := self._members.beside(slot.value)
            ):
                waiting.append(_slots_of(slot.path, slot.value, attributes, slot.in_model))

    def _with_same_memory(self, path: Path, value: Any) -> Path | None:
        """Finds the weight that this is a detached copy of, such as in a kept `state_dict`."""
        if is_array(value) or not value.numel():
            return None
        part = tensors.local(value)
        first = self._memory.setdefault(
            (part.data_ptr(), part.shape, part.stride(), part.dtype), path
        )
        is_weight = isinstance(value, sys.modules["torch"].nn.Parameter)
        return None if first == path or value.requires_grad or is_weight else first

    def _add(self, slot: Slot) -> bool:
        """Returns whether it has members to visit."""
        path, _, value, holder, in_model, _ = slot
        if len(self._slots) > self._most:
            raise CannotSnapshot(f"{shown(path[:2])} leads to over {_MOST_SLOTS:,} objects")
        if target := self._seen.get(id(value)):
            self._slots.append(Slot(path, "alias", value, holder, in_model, target))
            return False
        kind = "container" if path[-1] == ATTRIBUTES else kind_of(value, self._members)
        if kind == "other" and not _is_one_of_many(slot, _MOST_PLAIN_OBJECTS):
            kind = "object" if is_plain_object(value, self._members) else kind
        if kind == "tensor" and (target := self._with_same_memory(path, value)):
            self._slots.append(Slot(path, "detached", value, holder, in_model, target))
            return False
        self._slots.append(Slot(path, kind, value, holder, in_model))
        if self._can_be_pointed_to(self._slots[-1]):
            self._seen[id(value)] = path
        if kind == "iterator":
            return type(value) is GeneratorType or self._members.is_looked_into(value)
        return kind in ("container", "object")

    def _can_be_pointed_to(self, slot: Slot) -> bool:
        """An object that is not looked into is there after a resume only if the set-up made it."""
        if slot.kind != "other":
            return not (slot.kind == "value" and is_constant(slot.value))
        is_set_up = not self._before or self._before.get(slot.path) == id(slot.value)
        return is_set_up and not (issubclass(type(slot.value), CODE) or is_tensor(slot.value))


def _slots_of(
    path: Path, holder: Any, members: Mapping[Key, Any], in_model: bool
) -> Iterator[Slot]:
    return (Slot((*path, key), "value", each, holder, in_model) for key, each in members.items())


def kind_of(value: Any, members: Members) -> Kind:
    kind = type(value)
    if is_tensor(value):
        is_zero_3s = "ds_tensor" in getattr(value, "__dict__", ())  # its optimizer has the shard
        return "other" if is_zero_3s or tensors.local(value) is None else "tensor"
    if issubclass(kind, _CONTAINERS):
        return _kind_of_container(value, members)
    if kind in PACKED:
        return "value" if len(value) <= _MOST_IN_VALUE else "long"
    if is_array(value):
        return "tensor" if value.flags.writeable else "other"
    if is_scalar(value):
        return "value"
    if is_dataframe(value) or (is_object_array(value) and value.ndim and value.flags.writeable):
        return "long"
    if generator_state(value) is not None:
        return "generator"
    if hasattr(kind, "__next__") and not hasattr(kind, "readline"):
        return "iterator"
    return "object" if members.is_looked_into(value) else "other"


def _kind_of_container(value: Any, members: Members) -> Kind:
    if _room_left(value, _MOST_IN_VALUE) >= 0:
        return "value"
    if isinstance(value, (set, frozenset)):
        return "long"
    length = _length(value)
    first = next(_items(value), None)
    is_state = is_tensor(first) or isinstance(first, sys.modules["torch"].nn.Module)
    has_objects = isinstance(value, dict) and not is_scalar(first)
    most = _MOST_TENSOR_KEYS if is_state or has_objects else _MOST_KEYS
    if most < length <= _MOST_OBJECTS and _has_state(first, members):
        most = _MOST_OBJECTS
    return "container" if length <= most else "long"


def _has_state(item: Any, members: Members) -> bool:
    if generator_state(item) is not None:
        return True
    is_object = not issubclass(type(item), _CONTAINERS)
    return is_object and (members.is_looked_into(item) or is_plain_object(item, members))


def _room_left(value: Any, room: int) -> int:
    """Counts down for each scalar in it. Anything but plain containers leaves no room."""
    kind = type(value)
    is_plain = kind in _CONTAINERS or (isinstance(value, dict) and dict_kind(value))
    if not (is_plain or kind is sys.modules["torch"].Size) or len(value) > room:
        return -1
    room -= len(value) + 1
    items = [*value, *value.values()] if isinstance(value, dict) else value
    for item in () if _NUMBERS.issuperset(map(type, items)) else items:
        if room >= 0 and (is_long_text(item) or not is_scalar(item)):
            room = _room_left(item, room)
    return room


def is_constant(value: Any) -> bool:
    is_container = isinstance(value, (list, dict, set, collections.deque, *PACKED))
    return not (is_container or is_dataframe(value) or is_object_array(value))


def _length(container: Any) -> int:
    return int(base_of(container).__len__(container))


def _items(container: Any) -> Any:
    base = base_of(container)
    return iter(dict.values(container)) if issubclass(base, dict) else base.__iter__(container)


def signatures(slots: list[Slot], with_tensors: bool = True) -> dict[Path, str]:
    """Gives a text for each, which changes when it does. Some are saved in any case."""
    found = {slot.path: signature(slot) for slot in slots}
    read = [s for s in slots if with_tensors and s.kind == "tensor" and not is_always_saved(s)]
    sums = tensors.checksums([slot.value for slot in read], list(map(is_summed, read)))
    found.update(zip((slot.path for slot in read), sums))  # noqa: B905
    return found


def signature(slot: Slot) -> str:
    value = slot.value
    if slot.kind == "value":
        return f"text {hash(value)}" if is_long_text(value) else repr(value)
    if slot.kind == "long":
        return _dataframe_signature(slot) if is_dataframe(value) else long_signature(value)
    if slot.kind == "generator":
        return digest_of_generator(value)
    if slot.kind in ("alias", "detached"):
        return f"{slot.target} {id(value)}"
    if slot.kind == "container":
        keys = list(dict.keys(value)) if isinstance(value, dict) else []
        return f"{type(value).__name__} {_length(value)} {[k for k in keys if type(k) in SCALARS]}"
    return f"{slot.kind} {class_name(type(value))}"


def long_signature(container: Any) -> str:
    if type(container) in PACKED:
        every = len(container) // _MOST_DIGESTED_ITEMS | 1
        return f"{len(container)} {crc32(container[::every])}"
    if is_object_array(container):
        items = container.flat[:: container.size // _MOST_DIGESTED_ITEMS | 1]
        return f"{container.shape} {long_signature(items.tolist())}"
    length = _length(container)
    is_flat = type(next(_items(container), None)) in SCALARS and length <= _MOST_DIGESTED_ITEMS
    every = 1 if is_flat else length // _SAMPLED_ITEMS | 1
    data = _every_nth(container, every)
    if every > 1 and len(data) * every <= _MOST_DIGESTED_BYTES:  # such as each sample's weight
        data = _every_nth(container, 1)
    return f"{length} {crc32(data)}"


def _every_nth(container: Any, every: int) -> bytes:
    is_list = type(container) in (list, tuple)
    items = container[::every] if is_list else list(islice(_items(container), 0, None, every))
    if not TEXTS.isdisjoint(map(type, items)):  # marshal would copy them, and a hash is cached
        items = [hash(each) if type(each) in TEXTS else each for each in items]
    try:
        return marshal.dumps(items, 2)
    except ValueError:
        return marshal.dumps([e if type(e) in SCALARS else _numbers_in(e) for e in items], 2)


def _numbers_in(item: Any) -> list[Any]:
    """Leaves out its other members, which a data set's item may load when they are first needed."""
    members = item if type(item) is dict else dict_of(item)
    values = members.values() if type(members) is dict else ()
    return [id(item), *(each for each in values if type(each) in (int, float))]


def _dataframe_signature(slot: Slot) -> str:
    frame = slot.value
    if _is_one_of_many(slot):
        return f"{frame.shape} {id(frame)}"
    sums = [
        crc32(column.tobytes()) if is_array(column) else long_signature(list(map(_cell, column)))
        for column in sampled_columns(frame)
    ]
    return f"{frame.shape} {crc32(repr(sums).encode())}"


def _cell(value: Any) -> Any:
    """pandas makes these objects anew each time, so their ids say nothing."""
    if type(value) in SCALARS:
        return value
    return repr(value) if is_scalar(value) else type(value).__name__


def is_summed(slot: Slot) -> bool:
    """Tells whether all of a tensor is compared. A large one, or one of many, may be a data set."""
    most = _MOST_SUMMED_BYTES // (2**10 if _is_one_of_many(slot) else 1)
    return slot.in_model or tensors.size_of(slot.value) <= most


def _is_one_of_many(slot: Slot, most: int = _MOST_KEYS) -> bool:
    return issubclass(type(slot.holder), _CONTAINERS) and _length(slot.holder) > most


def is_always_saved(slot: Slot) -> bool:
    """Tells whether a tensor is a trained weight, or an optimizer's state."""
    return is_trained(slot.value) or (slot.in_model and any(map(is_optimizer_state, slot.path)))


def is_trained(value: Any) -> bool:
    needs_gradient = is_tensor(value) and value.requires_grad
    return bool(needs_gradient and not tensors.is_stale_view(value) and value.is_leaf)


def shown(path: Path) -> str:
    """Names a path for the user, such as `meters.loss` in train."""
    inner = ".".join(str(key) for key in path[1:] if key not in _NOT_SHOWN)
    return f"`{inner}` in {str(path[0]).partition(' ')[2] or path[0]}"
