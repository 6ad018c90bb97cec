"""Notices a Python generator that a resume has drawn up to its place, and left with other integers.

One that adds up the job's step does that. If the loop reads a batch ahead, the replay of one step
would not show it.
"""

from __future__ import annotations

import gc
from binascii import crc32
from collections.abc import Callable, Container, Iterator
from types import GeneratorType
from typing import Any

from ....frames import is_library, variables_of
from ..source.liveness import carried_variables
from .capture import StateNode
from .values import is_plain_iterator
from .walk import Path, Slot

CountOf = Callable[[Any], Any]
_MOST_INSIDE = 64


def carried_numbers(slots: list[Slot], count_of: CountOf) -> list[StateNode]:
    """Gives each one's count of draws, and a digest. A failure may come after further draws."""
    counted = _counted(slots, count_of)
    others = {id(slot.value) for slot in counted}
    digests = ((slot, _digest(slot.value, others)) for slot in counted)
    return [StateNode(s.path, "carried", "new", [count_of(s.value), d]) for s, d in digests if d]


class ResumedGenerators:
    """Compares each one whenever it is asked, if that has come to the count of its digest."""

    def __init__(self, nodes: list[StateNode], slots: list[Slot], count_of: CountOf) -> None:
        saved = {node.path: node.data for node in nodes if node.kind == "carried"}
        counted = _counted(slots, count_of)
        self._others = {id(slot.value) for slot in counted}
        self._waiting = [(s.path, s.value, *saved[s.path]) for s in counted if s.path in saved]
        self._count_of = count_of

    def changed(self) -> Iterator[Path]:
        for path, generator, count, digest in self._waiting:
            if self._count_of(generator) == count and _digest(generator, self._others) != digest:
                yield path

    def let_go(self) -> None:
        self._waiting = []


def _counted(slots: list[Slot], count_of: CountOf) -> list[Slot]:
    found = (s for s in slots if s.kind == "iterator" and type(s.value) is GeneratorType)
    return [slot for slot in found if count_of(slot.value) is not None]


def _digest(generator: Any, others: Container[int]) -> int:
    """Includes the generators that it draws from, except the `others`. It is 0 if one runs."""
    total = 0
    found = [generator]
    for each in found:
        if type(each) is GeneratorType and each.gi_running:
            return 0
        total += sum(crc32(text.encode()) for text in _integers_in(each))
        inside = filter(is_plain_iterator, gc.get_referents(each))
        found += [v for v in inside if id(v) not in others][: _MOST_INSIDE - len(found)]
    return total


def _integers_in(iterator: Any) -> list[str]:
    """A float may be a time, and so may what a library's progress bar counts."""
    frame = getattr(iterator, "gi_frame", None)
    if frame is None or is_library(frame.f_code.co_filename):
        return []
    code = frame.f_code
    names = carried_variables(code.co_filename, frame.f_lineno).difference(code.co_freevars)
    return [f"{k}={v:x}" for k, v in variables_of(frame).items() if k in names and type(v) is int]
