"""Finds the lists and dicts that lie inside a plain value, and that the job also holds elsewhere.

An example is `history = {"loss": losses}`. A value is saved whole, which would split that list.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from .capture import StateNode
from .members import Members
from .values import SCALARS
from .walk import Path, Slot, is_constant


def shared_containers(slots: list[Slot], members: Members) -> list[StateNode]:
    """A list's last item, which the job may still be filling, is noted whatever the length."""
    values = [slot for slot in slots if slot.kind == "value" and type(slot.value) not in SCALARS]
    paths = {id(slot.value): slot.path for slot in values if not is_constant(slot.value)}
    nodes = []
    for slot in values:
        for path, inner in _inside(slot.path, slot.value, members):
            if (first := paths.setdefault(id(inner), path)) != path:
                nodes.append(StateNode(path, "shared", "new", list(first)))
    for slot in (each for each in slots if each.kind in ("value", "long")):
        if type(slot.value) in (list, deque) and slot.value and id(slot.value[-1]) in paths:
            target = list(paths[id(slot.value[-1])])
            nodes.append(StateNode(slot.path, "shared_end", "new", target))
    return nodes


def _inside(path: Path, value: Any, members: Members) -> Iterator[tuple[Path, Any]]:
    if not isinstance(value, (dict, list, tuple, deque)):
        return
    if SCALARS.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
        return
    for key, item in members.of(value).items():
        if not is_constant(item):
            yield (*path, key), item
        yield from _inside((*path, key), item, members)
