"""Puts nodes back into a job whose set-up has run again.

An object that others may hold is changed in place. Any other is replaced, since the one that is
there now may be a part of something else, as a batch is of its data set.
"""

from __future__ import annotations

import collections
import copy
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import GeneratorType
from typing import Any

from ....device import main_gpu
from . import tensors
from .capture import StateMark, StateNode, weight_shapes
from .code import code_of
from .dataframes import is_dataframe
from .members import (
    SEQUENCES,
    Members,
    base_of,
    dict_of,
    generator_for,
    is_optimizer_state,
    name_of_key,
    set_generator_state,
    set_member,
)
from .values import (
    PACKED,
    CannotSnapshot,
    class_name,
    decode,
    dict_kind,
    empty_dict,
    find_class,
    is_array,
    is_object_array,
    is_same_scalar,
    is_tensor,
    named_tuple,
)
from .walk import Path, Slot, Walk, is_constant, shown

MISSING: Any = object()
# These refer to what the others put back.
_LAST = {"alias": 1, "detached": 1, "shared": 2, "shared_end": 2, "code": 2, "replaced": 3}


class Restorer:
    """Serves one moment of a resume: the roots are the frames that are running then."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        members: Members,
        start: StateMark,
        table: tensors.TensorTable,
        drafts: dict[int, Any],
    ) -> None:
        """`drafts` has the objects that were made on the way, and may lack members, by id."""
        self._drafts = drafts
        self._roots = roots
        self._members = members
        self._start = start
        self._table = table
        self._inside: dict[Path, dict[Any, Any]] = {}
        self._keys: dict[Path, dict[Any, Any]] = {}  # of dicts, by the names that paths have
        self._slots: list[Slot] | None = None
        self._torch = sys.modules["torch"]

    def find(self, path: Path) -> Any:
        if len(path) == 1:
            return self._roots.get(str(path[0]), MISSING)
        if path[:-1] not in self._inside:
            self._inside[path[:-1]] = self._members_at(path[:-1])
        return self._inside[path[:-1]].get(path[-1], MISSING)

    def _members_at(self, path: Path) -> dict[Any, Any]:
        if (holder := self.find(path)) is MISSING:
            return {}
        keys = self._keys.get(path, {}).items()
        return {**self._members.of(holder), **{n: dict.get(holder, k, MISSING) for n, k in keys}}

    def replace(self, path: Path, value: Any) -> None:
        holder = self.find(path[:-1])
        if type(holder) is GeneratorType:
            return None  # its variables follow from its position
        if isinstance(holder, tuple):
            items = [value if n == path[-1] else each for n, each in enumerate(holder)]
            return self.replace(path[:-1], tuple.__new__(type(holder), items))
        self.find(path)
        self._forget_inside(path)
        set_member(holder, self._keys.get(path[:-1], {}).get(path[-1], path[-1]), value)
        self._inside[path[:-1]][path[-1]] = value
        return None

    def _forget_inside(self, path: Path) -> None:
        for key in self._inside.pop(path, ()):
            if (*path, key) in self._inside:
                self._forget_inside((*path, key))

    def restore(self, nodes: list[StateNode], is_final: bool) -> None:
        """Unless it `is_final`, it makes only drafts, and passes over what it cannot put back."""
        with self._torch.no_grad():
            for node in sorted(nodes, key=lambda node: _LAST.get(node.kind, 0)):
                if self.find(node.path[:-1]) is MISSING:
                    continue
                kind = "draft" if node.kind == "object" and not is_final else node.kind
                try:
                    self._point_back(node)
                    getattr(self, f"_put_{kind}")(node, self.find(node.path))
                except (CannotSnapshot, LookupError, TypeError, ValueError, RuntimeError) as why:
                    if is_final:
                        raise CannotSnapshot(
                            f"{shown(node.path)} cannot be restored: {why}"
                        ) from None
        for node in (each for each in nodes if each.kind == "container" and "keys" in each.data):
            keys = list(self._keys.get(node.path, {}).values())
            _put_in_order(self.find(node.path), keys or node.data["keys"])

    def is_in_generator(self, path: Path) -> bool:
        return any(type(self.find(path[:end])) is GeneratorType for end in range(2, len(path)))

    def is_same_object(self, node: StateNode, live: Any) -> bool:
        """Tells whether the live object stands for the saved one."""
        if self.is_in_generator(node.path) or node.origin == "start":
            return live is not MISSING
        is_from_start = self._start.ids.get(node.path) == id(live)
        return node.origin == "entry" and live is not MISSING and not is_from_start

    def _point_back(self, node: StateNode) -> None:
        """Gives a variable the set-up's object again, if the way here has given it another."""
        first = self._start.ids.get(node.path)
        is_swapped_by_fsdp = "_parameters" in node.path
        if node.origin != "start" or is_swapped_by_fsdp or id(self.find(node.path)) == first:
            return None
        holders = (path for path in self._start.aliases if self._start.ids[path] == first)
        found = next((each for each in map(self.find, holders) if id(each) == first), MISSING)
        return None if found is MISSING else self.replace(node.path, found)

    # One method for each kind of node.

    def _put_first(self, node: StateNode, live: Any) -> None:
        """Is for the set-up's own object, which is not looked into and has been pointed back to."""

    def _put_iterator(self, node: StateNode, live: Any) -> None:
        """Leaves it alone: it has been drawn up to its position."""

    def _put_opaque(self, node: StateNode, live: Any) -> None:
        """Has only a digest, which the resume compares afterwards."""

    _put_carried = _put_opaque

    def _put_code(self, node: StateNode, live: Any) -> None:
        """Only checks it."""
        if live is not MISSING and (code := code_of(live, self._members)) != node.data:
            raise CannotSnapshot(
                f"a pass that a resume skips had given it {node.data or 'no hook or function'},"
                f" and it now has {code or 'none'}"
            )

    def _put_replaced(self, node: StateNode, live: Any) -> None:
        """Only checks it."""
        if live is None or id(live) == self._start.ids.get(node.path):
            raise CannotSnapshot("a pass that a resume skips had replaced it")

    def _put_deleted(self, node: StateNode, live: Any) -> None:
        (dict_of(self.find(node.path[:-1])) or {}).pop(node.path[-1], None)
        self._forget_inside(node.path[:-1])

    def _put_alias(self, node: StateNode, live: Any) -> None:
        target = self.find(tuple(node.data))
        if target is not MISSING and target is not live:
            self.replace(node.path, target)

    def _put_shared(self, node: StateNode, live: Any) -> None:
        """It may have been noted at an earlier head. If the two differ now, they had parted."""
        target = self.find(tuple(node.data))
        if target is not live and type(target) is type(live) and repr(target) == repr(live):
            self.replace(node.path, target)

    def _put_shared_end(self, node: StateNode, live: Any) -> None:
        if type(live) in (list, collections.deque) and live:
            self._put_shared(node._replace(path=(*node.path, len(live) - 1)), live[-1])

    def _put_detached(self, node: StateNode, live: Any) -> None:
        target = self.find(tuple(node.data))
        if not is_tensor(target):
            raise CannotSnapshot(f"it is a part of {shown(tuple(node.data))}, which is missing")
        if not (is_tensor(live) and tensors.address_of(live) == tensors.address_of(target)):
            self.replace(node.path, target.detach())

    def _put_gradient(self, node: StateNode, live: Any) -> None:
        if live is not MISSING:
            live.grad = self._new_tensor(node.data, live).to(live.dtype)

    def _put_requires_grad(self, node: StateNode, live: Any) -> None:
        if is_tensor(live) and live.requires_grad != node.data:
            live.requires_grad_(node.data)

    def _put_generator(self, node: StateNode, live: Any) -> None:
        state = decode(node.data, self._table.get)
        if live is None or live is MISSING:  # the job makes it when it first needs it
            self.replace(node.path, live := generator_for(state))
        set_generator_state(live, state)

    def _put_order(self, node: StateNode, live: Any) -> None:
        first = self._start.orders.get(node.path, ())
        items = {id(item): item for item in live}
        if len(first) != len(node.data):
            raise CannotSnapshot(f"it has {len(first)} items, and had {len(node.data)}")
        live[:] = [items[first[place]] for place in node.data]

    def _put_value(self, node: StateNode, live: Any) -> None:
        if type(node.data) is dict and "tensor" in node.data:
            return self._put_tensor(node, live, node.data["tensor"])
        value = decode(node.data, self._new_tensor)
        if is_constant(value) or type(live) is not type(value):
            return None if is_same_scalar(live, value) else self.replace(node.path, value)
        if not self.is_same_object(node, live):
            return self.replace(node.path, value)
        if type(live) in PACKED:
            live[:] = value
        elif is_dataframe(live):
            type(live).__init__(live, value)
        elif is_object_array(live) and live.shape == value.shape:
            live[...] = value
        elif is_object_array(live):
            self.replace(node.path, value)
        else:
            _fill(live, value)
        return None

    def _put_items(self, node: StateNode, live: Any) -> None:
        """Is for a long list or dict of a subclass."""
        name, items = node.data
        if class_name(type(live)) != name:
            return self._leave_out(live, f"a {name.rpartition(':')[2]}")
        if not self.is_same_object(node, live):
            self.replace(node.path, live := copy.copy(live))
        _fill(live, decode(items, self._new_tensor))
        return self._forget_inside(node.path)

    def _put_container(self, node: StateNode, live: Any) -> None:
        shape = node.data
        is_dict = "keys" in shape
        is_alike = isinstance(live, dict) if is_dict else type(live).__name__ == shape["kind"]
        if not (is_dict or shape["kind"] in ("list", "deque") or "subclass" in shape):
            return self._put_tuple(node, live, is_alike)
        if not (is_alike and self.is_same_object(node, live)):
            if is_dict and not shape["kind"] and not is_alike:
                return self._leave_out(live, "a dict of its own class")
            if "subclass" in shape and not is_alike:
                return self._leave_out(live, f"a {shape['kind']}")
            # Its items stay, since those that have not changed are in no node.
            live = copy.copy(live) if is_alike else _empty(shape)
            self.replace(node.path, live)
        if "all keys" in shape:
            keys = decode(shape["all keys"], self._weight_at)
            self._keys[node.path] = {name_of_key(n, key): key for n, key in enumerate(keys)}
            for key in dict.keys(live) - set(keys):
                base_of(live).__delitem__(live, key)
        elif is_dict:
            for key in [key for key in live if type(key) in (str, int)]:
                if key not in shape["keys"]:
                    del live[key]
        else:
            _fill(
                live, [*base_of(live).__iter__(live), *[None] * shape["length"]][: shape["length"]]
            )
        self._forget_inside(node.path)
        return None

    def _weight_at(self, path: list[Any]) -> Any:
        if not is_tensor(weight := self.find(tuple(path))):
            raise CannotSnapshot(f"its key {shown(tuple(path))} is missing")
        return weight

    def _put_tuple(self, node: StateNode, live: Any, is_alike: bool) -> None:
        length = node.data["length"]
        if node.data["kind"] == "tuple" and not (is_alike and len(live) == length):
            self.replace(node.path, (None,) * length)
        elif not is_alike:
            try:
                self.replace(node.path, named_tuple(node.data["class"], [None] * length))
            except (KeyError, CannotSnapshot):  # another kind of tuple, or a function's own class
                self._leave_out(live, f"a {node.data['kind']}")

    def _put_object(self, node: StateNode, live: Any) -> None:
        name, shapes = node.data
        is_borrowed = node.origin != "start" and node.path in self._start.aliases
        is_kept = id(live) not in self._drafts and not (is_borrowed and node.origin == "new")
        if class_name(type(live)) == name and is_kept:
            return None
        if shapes:
            return self.replace(node.path, copy.deepcopy(self._model_like(name, shapes)))
        if not self._members.can_make(name):
            return self._leave_out(live, f"a {name.rpartition(':')[2]}")
        return self.replace(node.path, object.__new__(find_class(name)))

    def _put_draft(self, node: StateNode, live: Any) -> None:
        """Fills a list's gap, since an epoch's opening code may read the records of the last."""
        name, shapes = node.data
        holder = self.find(node.path[:-1])
        is_gap = (live is None and isinstance(holder, SEQUENCES)) or (
            live is MISSING and id(holder) in self._drafts
        )
        if is_gap and not shapes and self._members.can_make(name):
            draft: Any = object.__new__(find_class(name))
            self._drafts[id(draft)] = draft
            self.replace(node.path, draft)

    def _leave_out(self, live: Any, what: str) -> None:
        """A variable that stays unset is an error if the job reads it, and so does no harm."""
        if live is not MISSING:
            raise CannotSnapshot(f"the job made {what} for it in a pass that a resume skips")

    def _like(self, is_like: Callable[[Any], bool], what: str) -> Any:
        if self._slots is None:
            self._slots = Walk(self._members, {}).of(self._roots)
        found = next((slot.value for slot in self._slots if is_like(slot.value)), None)
        if found is None:
            raise CannotSnapshot(f"the job has no {what} like it")
        return found

    def _model_like(self, name: str, shapes: str) -> Any:
        return self._like(
            lambda each: class_name(type(each)) == name and weight_shapes(each) == shapes, "model"
        )

    # Tensors.

    def _put_tensor(self, node: StateNode, live: Any, described: dict[str, Any]) -> None:
        saved = self._table.get(described)
        is_weight = "parameter" in described or node.path[-2] == "_buffers"
        is_alike = is_array(live) if is_array(saved) else is_tensor(live)
        part: Any = (live if is_array(live) else tensors.local(live)) if is_alike else None
        fits = part is not None and part.shape == saved.shape
        if "parameter" in described and is_alike and not fits and part is not None:
            raise CannotSnapshot(f"it was of shape {tuple(saved.shape)}")
        if fits and (is_weight or self.is_same_object(node, live)):
            with suppress(RuntimeError, ValueError):  # such as for one that is expanded
                part[...] = saved
                if "parameter" in described:
                    live.requires_grad_("trained" in described)
                return
        self.replace(node.path, self._new_tensor(described, self._weight_of(node.path)))

    def _weight_of(self, path: Path) -> Any:
        """Finds the weight that an optimizer's state is for."""
        if len(path) < 4 or not is_optimizer_state(path[-2]):
            return None
        state = self.find(path[:-1])
        return next(w for w, each in self.find(path[:-2]).state.items() if each is state)

    def _new_tensor(self, described: dict[str, Any], weight: Any = None) -> Any:
        torch = self._torch
        saved = self._table.get(described)
        if is_array(saved):
            return saved
        # After a change of precision, an optimizer's state must follow its weight.
        is_half = weight is not None and saved.dtype is torch.float16
        dtype = weight.dtype if is_half else saved.dtype
        if sharding := described.get("sharding"):
            tensor = torch.empty_like(self._sharded_like(sharding, weight), dtype=dtype).detach()
            tensors.local(tensor).copy_(saved)
        else:
            place = described.get("device", "cpu")
            if weight is not None and weight.device.type == place:
                place = weight.device
            elif place == "cuda":
                place = main_gpu() or place
            tensor = saved.to(place, dtype, copy=True)
        if "parameter" in described:
            return torch.nn.Parameter(tensor, requires_grad="trained" in described)
        return tensor.requires_grad_("trained" in described)

    def _sharded_like(self, sharding: str, weight: Any) -> Any:
        def is_like(each: Any) -> bool:
            is_sharded = is_tensor(each) and hasattr(each, "_local_tensor")
            return is_sharded and tensors.sharding_of(each) == sharding

        return weight if is_like(weight) else self._like(is_like, "sharded tensor")


def _fill(container: Any, items: Any) -> None:
    """Runs no method of a subclass, which may count what it is given."""
    base = base_of(container)
    base.clear(container)
    if isinstance(items, dict):
        for key, item in items.items():
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def _put_in_order(live: Any, keys: list[Any]) -> None:
    """A dict's new items have come in the order of their nodes."""
    is_plain = isinstance(live, dict) and dict_kind(live)
    if is_plain and live.keys() == set(keys) and [*map(hash, live)] != [*map(hash, keys)]:
        for key in keys:
            live[key] = live.pop(key)


def _empty(shape: dict[str, Any]) -> Any:
    if "keys" in shape:
        return empty_dict(shape["kind"])
    return collections.deque(maxlen=shape["most"]) if shape["kind"] == "deque" else []
