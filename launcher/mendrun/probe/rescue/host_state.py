"""Notes what a training's objects hold on the host, so that it can be put back for a save.

It refers to tensors on a GPU only weakly: holding one that the job replaces would cost memory.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ..device import weak_reference
from ..training.script.variables import is_jobs_own

_MOST_ITEMS = 256  # of a container, and of a tensor on the host
_MOST_VALUES = 2000  # inside one of the given objects, unless that is an optimizer
_OBJECT_LEVELS = 2
_SEQUENCES = (list, tuple, set, deque)


class HostState:
    """Follows containers, the job's own objects, and other objects that have a `state_dict`."""

    def __init__(self, optimizers: Iterable[Any], objects: Iterable[Any]) -> None:
        torch = sys.modules["torch"]
        self._tensor = torch.Tensor
        self._module = torch.nn.Module
        self._plain = {int, float, str, bool, type(None), torch.nn.Parameter}
        self._left = math.inf
        self._most = math.inf
        self._seen: set[int] = set()
        self._kept = [self._object(each, _OBJECT_LEVELS) for each in optimizers]
        self._most = _MOST_ITEMS
        for each in objects:
            self._left = _MOST_VALUES
            self._kept.append(self._object(each, _OBJECT_LEVELS))

    def restore(self) -> None:
        for kept in self._kept:
            kept.restore(None)

    def _keep(self, value: Any, levels: int) -> Any:
        kind = type(value)
        if kind is self._tensor:
            return weakref.ref(value) if value.is_cuda else _host_tensor(value)
        if id(value) in self._seen:
            return _reference(value)
        if issubclass(kind, (dict, *_SEQUENCES)):
            return self._container(value, levels)
        if changing := _changed_in_place(value):
            return changing
        has_state = hasattr(kind, "state_dict") or is_jobs_own(kind)
        if levels and has_state and kind.__dictoffset__ and kind.__weakrefoffset__:
            return self._object(value, levels - 1)
        return _reference(value)

    def _container(self, value: Any, levels: int) -> Any:
        plain = self._plain
        keep = self._keep
        self._left -= len(value)
        if len(value) > self._most or self._left < 0:
            return _Length(value)
        self._seen.add(id(value))  # it may contain itself
        if isinstance(value, dict):
            pairs = tuple(dict.items(value))
            kept: Any = _Dict(
                value, {k: v if type(v) in plain else keep(v, levels) for k, v in pairs}
            )
        else:
            items = tuple(value)
            kept = _Sequence(value, [v if type(v) in plain else keep(v, levels) for v in items])
        self._seen.discard(id(value))
        return kept

    def _object(self, value: Any, levels: int) -> Any:
        self._seen.add(id(value))
        members = dict(vars(value))
        if isinstance(value, self._module):
            members = {name: v for name, v in members.items() if "_hook" not in name}
            members["_modules"] = members.pop("_modules")  # its own values count first
        self._left -= len(members)
        plain = self._plain
        keep = self._keep
        kept = {name: v if type(v) in plain else keep(v, levels) for name, v in members.items()}
        return _Object(value, kept)


class Replaced:
    """Stands for a value that the job has replaced since. A save that needs it fails."""

    def __reduce_ex__(self, _: Any) -> Any:
        raise RuntimeError("it needs a value that the job has replaced since that step")

    __bool__ = __float__ = __iter__ = __len__ = lambda self: self.__reduce_ex__(0)


class _Kept:
    __slots__ = ()

    def restore(self, live: Any) -> Any:
        """Returns what belongs in the place that now has `live`."""
        raise NotImplementedError


def _restored(kept: Any, live: Any) -> Any:
    if type(kept) is weakref.ref:
        return Replaced() if (value := kept()) is None else value
    return kept.restore(live) if isinstance(kept, _Kept) else kept


def _reference(value: Any) -> Any:
    return weak_reference(value) or _Value(value, None, None)


class _Value(_Kept):
    """Something small that is held as it is, with a state that `put` gives back to it."""

    __slots__ = ("_put", "_state", "_value")

    def __init__(self, value: Any, put: Callable[[Any, Any], Any] | None, state: Any) -> None:
        self._value = value
        self._put = put
        self._state = state

    def restore(self, live: Any) -> Any:
        if self._put is not None:
            self._put(self._value, self._state)
        return self._value


def _host_tensor(tensor: Any) -> Any:
    """Keeps a small tensor's value.

    A large one is left: to follow the GPU, it would have had to wait for it.
    """
    if not tensor.is_cpu or tensor.requires_grad or tensor.is_sparse or tensor.is_inference():
        return weakref.ref(tensor)
    if not tensor.dim():
        return _Value(tensor, _fill, tensor.item())
    is_small = tensor.numel() <= _MOST_ITEMS
    return _Value(tensor, _copy, tensor.clone()) if is_small else weakref.ref(tensor)


def _fill(tensor: Any, number: float) -> None:
    tensor.data.fill_(number)


def _copy(tensor: Any, copy: Any) -> None:
    tensor.data.copy_(copy)


def _changed_in_place(value: Any) -> _Value | None:
    """Keeps the state of a random generator, or of a small array."""
    kind = type(value)
    name = kind.__module__.partition(".")[0], kind.__name__
    if name == ("random", "Random"):
        return _Value(value, kind.setstate, value.getstate())
    if name in (("torch", "Generator"), ("numpy", "RandomState")):
        return _Value(value, kind.set_state, value.get_state())
    if name == ("numpy", "Generator"):
        return _Value(value, _set_bits, value.bit_generator.state)
    if name == ("numpy", "ndarray") and value.size <= _MOST_ITEMS and value.flags.writeable:
        return _Value(value, sys.modules["numpy"].copyto, value.copy())
    return None


def _set_bits(generator: Any, state: Any) -> None:
    generator.bit_generator.state = state


class _Dict(_Kept):
    __slots__ = ("_items", "_kind")

    def __init__(self, value: Any, items: dict[Any, Any]) -> None:
        self._kind = type(value)
        self._items = items

    def restore(self, live: Any) -> Any:
        if type(live) is not self._kind:
            return self.restore({}) if self._kind is dict else Replaced()
        values = {key: _restored(kept, live.get(key)) for key, kept in self._items.items()}
        if values.keys() == live.keys() and all(live[key] is values[key] for key in values):
            return live
        # A new one, since the live one may by now be in another place too.
        kind: Any = self._kind
        restored = kind.__new__(kind)
        for key, value in values.items():
            restored[key] = value
        return restored


class _Sequence(_Kept):
    __slots__ = ("_items", "_kind")

    def __init__(self, value: Any, items: list[Any]) -> None:
        self._kind = type(value)
        self._items = items

    def restore(self, live: Any) -> Any:
        now = list(live) if type(live) is self._kind else []
        pairs = zip(self._items, [*now, *[None] * len(self._items)])  # noqa: B905
        values = [_restored(kept, each) for kept, each in pairs]
        if type(live) is self._kind and list(map(id, values)) == list(map(id, now)):
            return live
        return self._kind(values) if self._kind in _SEQUENCES else Replaced()


class _Length(_Kept):
    """A container that is too large to copy on every step. A list is taken to grow at its end."""

    __slots__ = ("_id", "_length")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._length = len(value)

    def restore(self, live: Any) -> Any:
        if id(live) != self._id or len(live) < self._length:
            return Replaced()
        if len(live) == self._length:
            return live
        return live[: self._length] if type(live) is list else Replaced()


class _Object(_Kept):
    __slots__ = ("_members", "_reference")

    def __init__(self, value: Any, members: dict[str, Any]) -> None:
        self._reference = weakref.ref(value)
        self._members = members

    def restore(self, live: Any) -> Any:
        if (value := self._reference()) is None:
            return Replaced()
        now = vars(value)
        now.update({name: _restored(kept, now.get(name)) for name, kept in self._members.items()})
        return value
