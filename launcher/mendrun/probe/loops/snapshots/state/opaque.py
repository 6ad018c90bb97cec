"""Notices a change to the numbers in an object that no snapshot holds, such as a `Queue`.

The job may have no use for them until an epoch's end, so the replay would not show their loss.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from binascii import crc32
from collections import deque
from collections.abc import Container
from functools import partial
from itertools import islice
from types import FrameType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from ..libraries import is_known_library
from . import tensors
from .capture import StateNode
from .members import Members, dict_of, generator_state
from .values import SCALARS, is_tensor
from .walk import CODE, Path, Slot, signature

_MOST_OBJECTS = 64
_MOST_INSIDE = 2000
_MOST_SUMMED_BYTES = 2**22
_TOO_MANY = -1
_HOLDERS = (dict, list, tuple, set, deque, partial, MethodType, SimpleNamespace)
# Python's own classes that hold the job's data, and the attribute that has it.
_DATA_OF = {"Queue": "queue", "SynchronizedBase": "_obj"}


class OpaqueObjects:
    """Is made as the outermost loop begins. An object with a file or a thread is left alone."""

    def __init__(self, slots: list[Slot], members: Members) -> None:
        self._members = members
        self._saved_at_start: set[int] = set()
        self._left_alone: set[Path] = set()
        self._at_start = self._digests(slots)
        self._saved_at_start = _saved_ids(slots)
        self._left_alone = {p for p, each in self._at_start.items() if each in (None, _TOO_MANY)}

    def changes(self, slots: list[Slot]) -> list[StateNode]:
        return [
            StateNode(path, "opaque", "new", digest)
            for path, digest in self._digests(slots).items()
            if digest not in (None, self._at_start.get(path, _TOO_MANY))
        ]

    def not_restored(self, nodes: list[StateNode], slots: list[Slot]) -> list[Path]:
        """The code on a resume's way may have set one as it was, as it does an epoch's number."""
        now = self._digests(slots)
        return [node.path for node in nodes if now.get(node.path) not in (None, node.data)]

    def _digests(self, slots: list[Slot]) -> dict[Path, int | None]:
        followed = list(islice(filter(self._is_followed, slots), _MOST_OBJECTS))
        saved = self._saved_at_start | _saved_ids(slots) if followed else set()
        return {slot.path: _digest(slot.value, saved) for slot in followed}

    def _is_followed(self, slot: Slot) -> bool:
        if slot.kind != "other" or is_tensor(slot.value) or slot.path in self._left_alone:
            return False
        holder = type(slot.holder)
        is_held = holder in (FrameType, ModuleType, dict, list)
        if not (is_held or self._members.is_own(holder.__module__)):
            return False
        if callable(slot.value):  # a library's transform may keep notes of its last call
            return type(slot.value) in (partial, MethodType)
        return _is_array(slot.value) or bool(_inside(slot.value))


def _saved_ids(slots: list[Slot]) -> set[int]:
    saved = (s for s in slots if s.kind not in ("other", "alias") and type(s.value) not in SCALARS)
    return {id(slot.value) for slot in saved}


def _digest(value: Any, saved: Container[int]) -> int | None:
    """Is alike in each process with the same numbers, and None for an object with a resource."""
    total = 0
    seen: set[int] = set()
    waiting = [value]
    for _ in range(_MOST_INSIDE):
        if not waiting:
            return total
        each = waiting.pop()
        if type(each) not in SCALARS and id(each) in saved:
            total += 1
        elif _is_resource(each):
            return None
        elif text := _numbers_in(each):
            total += crc32(text.encode())
        elif id(each) not in seen:
            seen.add(id(each))
            waiting += _inside(each)
    return _TOO_MANY


def _inside(value: Any) -> list[Any]:
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    is_pythons = package in sys.stdlib_module_names
    names = [_DATA_OF[base.__name__] for base in kind.__mro__ if base.__name__ in _DATA_OF]
    if names and is_pythons:
        return [(dict_of(value) or {}).get(names[0])]
    is_frameworks = is_known_library(package) and package != "sklearn"
    is_skipped = is_pythons or is_frameworks or hasattr(kind, "__enter__")
    if issubclass(kind, CODE) or (is_skipped and not issubclass(kind, _HOLDERS)):
        return []
    return gc.get_referents(value)


def _is_resource(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "close") or hasattr(kind, "is_alive") or kind.__name__ == "memmap"


def _is_array(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def _numbers_in(value: Any) -> str:
    """Is empty for all but numbers, arrays, tensors and generators."""
    kind = type(value)
    numpy = sys.modules.get("numpy")
    if kind in (int, float) or (numpy and issubclass(kind, numpy.number)):
        return repr(value)
    if issubclass(kind, (ctypes._SimpleCData, ctypes.Array)):  # as in a shared `Value`
        return str(crc32(value))
    if generator_state(value) is not None:
        return signature(Slot((), "generator", value, None, False))
    if numpy and _is_array(value):
        return "" if value.dtype.hasobject else _checksum(numpy.asarray(value))
    if is_tensor(value):  # a GPU may be stuck
        is_readable = value.is_cpu and tensors.local(value) is not None
        return _checksum(value) if is_readable else f"{value.is_inference() or value._version}"
    return ""


def _checksum(value: Any) -> str:
    return tensors.checksums([value], [tensors.size_of(value) <= _MOST_SUMMED_BYTES])[0]
