"""Reads a training's variables: numbers, containers, generators and copies of the weights.

It looks at the given names, one level inside them, and a second inside objects of the job's own
classes. It runs none of the job's own code.
"""

from __future__ import annotations

import _random
import functools
import gc
import marshal
import sys
from binascii import crc32
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import cycle, islice
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from ... import device
from ...frames import is_library, variables_of
from ...protocol import NONE

_MOST_NUMBERS = 400
_MOST_INSIDE = 100
_MOST_COPIES = 8
_MOST_TENSORS = 16
_METER_SIZE = 4  # up to this, a tensor is taken to add up losses for a log
_OPAQUE = (type, ModuleType, FunctionType)
_CONTAINERS = (dict, list, set, deque, tuple)
_SEQUENCE_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(1))))


class Variables:
    """What one look found, by names such as `main:stopper.best`."""

    def __init__(self, named: Mapping[str, Any], trained: Collection[Any] = ()) -> None:
        """Reads the named values.

        Other tensors that are shaped as the `trained` weights count as a copy of them.
        """
        self._torch = sys.modules["torch"]
        self._trained = set(map(id, trained))
        self._shapes = {each.shape for each in trained}
        self.numbers: dict[str, str] = {}
        self.holders: dict[str, str] = {}  # the job's own containers, and its names for None
        self.generators: dict[str, str] = {}
        self.iterators: dict[str, str] = {}  # digests of how far each has come
        self.copies: dict[str, list[Any]] = {}  # the first and the last tensor of each
        self.tensors: dict[str, Any] = {}  # scalars with a gradient, such as the loss
        self.others: dict[str, Any] = {}  # tensors that may hold state, such as a memory bank
        self.owners: dict[str, type] = {}  # of those that are members
        self._seen: set[int] = set()
        for name, value in named.items():
            self._take_holder(name, value)
        outer = [(name, value) for name, value in named.items() if self._take(name, value)]
        inner = self._take_members(outer)
        self._take_members([each for each in inner if is_jobs_own(type(each[1]))][:_MOST_INSIDE])

    def _take_members(self, owners: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        found = []
        for name, owner in owners:
            is_own = type(owner) is dict or is_jobs_own(type(owner))
            for key, value in _members(owner):
                self.owners[f"{name}.{key}"] = type(owner)
                if is_own and key not in _module_fields():
                    self._take_holder(f"{name}.{key}", value)
                found += [(f"{name}.{key}", value)] if self._take(f"{name}.{key}", value) else []
        return found

    def _take_holder(self, name: str, value: Any) -> None:
        if len(self.holders) < _MOST_NUMBERS and (text := _holder_text(value)):
            self.holders[name] = text

    def _take(self, name: str, value: Any) -> bool:
        """Returns whether its members are worth a look."""
        kind = type(value)
        torch = self._torch
        if issubclass(kind, _OPAQUE) or kind is str or value is None:
            return False
        if kind is torch.Tensor and value.requires_grad and not value.dim():
            self.tensors[name] = value
        elif (text := number_text(value)) is not None:
            if len(self.numbers) < _MOST_NUMBERS:
                self.numbers[name] = text
        elif state := generator_state(value):
            self.generators[name] = state
        elif (position := _position_of(value)) is not None:
            self.iterators[name] = digest(position)
        elif id(value) not in self._seen and not _is_progress_bar(kind):
            self._seen.add(id(value))
            self._take_copy(name, value)
            self._take_other(name, value)
            return True
        return False

    def _take_other(self, name: str, value: Any) -> None:
        """Keeps a tensor that may hold state.

        For a model it is BatchNorm's count, which unlike its statistics has no GPU's noise.
        """
        module = self._torch.nn.Module
        if not self._shapes or len(self.others) >= _MOST_TENSORS:
            return
        if issubclass(type(value), module):
            counts = (each._buffers.get("num_batches_tracked") for each in module.modules(value))
            name = f"{name}.buffers()"
            value = next((n for n in counts if n is not None), None)
        elif type(value) is not self._torch.Tensor or value.numel() <= _METER_SIZE:
            return
        if value is not None and not value.requires_grad and is_plain(value):
            self.others[name] = value

    def _take_copy(self, name: str, value: Any) -> None:
        if not self._shapes or len(self.copies) >= _MOST_COPIES:
            return
        kind = type(value)
        torch = self._torch
        ends: list[Any] = []
        if kind is list and value and issubclass(type(value[-1]), dict):  # snapshots to average
            kind = type(value[-1])
            value = value[-1]
        if issubclass(kind, torch.nn.Module):
            ends = list(torch.nn.Module.parameters(value))
        elif issubclass(kind, dict) and dict.__len__(value) >= len(self._trained):
            ends = [next(iter(dict.values(value))), next(reversed(dict.values(value)))]
        elif kind is list and len(value) >= len(self._trained):
            ends = value
        ends = [each for each in (*ends[:1], *ends[-1:]) if issubclass(type(each), torch.Tensor)]
        ends = [each for each in ends if not torch.nn.parameter.is_lazy(each)]
        if ends and ends[0].shape in self._shapes and self._trained.isdisjoint(map(id, ends)):
            self.copies[name] = device.readable(ends)


def is_jobs_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(file and not is_library(file))


def _is_progress_bar(kind: type) -> bool:
    return any(base.__module__.startswith("tqdm.") for base in kind.__mro__)


def _members(owner: Any) -> Iterator[tuple[str, Any]]:
    try:
        is_dict = issubclass(type(owner), dict)
        members = owner if is_dict else object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return
    for key, value in list(islice(dict.items(members), _MOST_INSIDE)):
        if type(key) is str and not key.startswith("__"):
            yield key, value


@functools.cache
def _module_fields() -> frozenset[str]:
    """Names the fields that every torch module has, such as its dicts of hooks."""
    return frozenset(sys.modules["torch"].nn.Module.__annotations__)


def _holder_text(value: Any) -> str:
    """Gives `[3] 1a2b3c4d` for a container: its length, and a digest of its first numbers."""
    if value is None:
        return NONE
    kind = type(value)
    numpy = sys.modules.get("numpy")
    if numpy and kind is numpy.ndarray and value.size and not value.dtype.hasobject:
        sampled = value.flat[:: max(1, value.size // _MOST_NUMBERS) | 1]
        return f"[{value.size}] {bytes_digest(sampled.tobytes())}"
    base: Any = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
    if base is None:
        return ""
    items = islice(dict.values(value) if base is dict else base.__iter__(value), _MOST_INSIDE)
    numbers = [each for each in list(items) if type(each) in (int, float, bool)]
    return f"[{base.__len__(value)}] {bytes_digest(marshal.dumps(numbers, 2))}"


def number_text(value: Any) -> str | None:
    """Returns None for anything but a number that is free to read."""
    kind = type(value)
    if kind is bool or (kind is int and abs(value) < 2**63):
        return repr(value)
    if kind is sys.modules["torch"].Tensor:
        is_free = value.is_cpu and not value.dim() and not value.is_complex()
        return repr(value.item()) if is_free else None
    is_numpy = "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].number)
    return repr(value.item()) if is_numpy else repr(value) if kind is float else None


def generator_state(value: Any) -> str:
    """Returns a digest of a random generator's state; empty for any other object."""
    kind = type(value)
    numpy = sys.modules.get("numpy.random")
    if kind is sys.modules["torch"].Generator:
        return bytes_digest(device.as_bytes(value.get_state()))
    if issubclass(kind, _random.Random):
        return bytes_digest(marshal.dumps(_random.Random.getstate(value), 2))
    if numpy and kind is getattr(numpy, "RandomState", None):
        return _numpy_digest(value.get_state(legacy=False))
    if numpy and kind is getattr(numpy, "Generator", None):
        return _numpy_digest(value.bit_generator.state)
    return ""


def _position_of(value: Any) -> Any:
    """Gives numbers that change as an iterator is drawn from; None for any other object."""
    kind = type(value)
    if kind in _SEQUENCE_ITERATORS:
        return value.__length_hint__()
    if kind is cycle:
        return [len(each) for each in gc.get_referents(value) if type(each) is list]
    if kind is GeneratorType and value.gi_frame and not value.gi_running:
        return [each for each in variables_of(value.gi_frame).values() if type(each) is int]
    return None


def _numpy_digest(state: dict[str, Any]) -> str:
    parts = (getattr(each, "tobytes", each.__repr__)() for each in state["state"].values())
    return bytes_digest(b"".join(p if isinstance(p, bytes) else p.encode() for p in parts))


def global_generators(gpu: Any = None) -> dict[str, str]:
    modules = sys.modules
    found = {"torch": generator_state(modules["torch"].default_generator)}
    if "random" in modules:
        found["random"] = generator_state(modules["random"].random.__self__)
    if hasattr(modules.get("numpy.random"), "mtrand"):
        found["numpy.random"] = generator_state(modules["numpy.random"].mtrand._rand)
    if gpu is not None:
        found["torch.cuda"] = bytes_digest(device.as_bytes(device.random_state(gpu)))
    return found


def bytes_digest(data: bytes) -> str:
    return f"{crc32(data):08x}"


def digest(value: object) -> str:
    return bytes_digest(repr(value).encode())


def is_plain(tensor: Any) -> bool:
    """Tells whether a digest can be taken of it."""
    torch = sys.modules["torch"]
    is_wrapped = getattr(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", None)
    return bool(
        tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
        and not (is_wrapped and is_wrapped(tensor))
        and tensor.numel()
        and tensor.untyped_storage().nbytes()
    )
