"""Finds what the job has taken away from its set-up, which a resume's set-up will have again."""

from __future__ import annotations

import io
import sys
from collections.abc import Container

from .capture import StateMark, StateNode
from .members import Members, dict_of
from .walk import Path, Slot


def replaced_objects(
    slots: list[Slot], start: StateMark, members: Members, dead: Container[Path]
) -> list[StateNode]:
    """Lists the places where an object that no snapshot can hold has taken that of the set-up's.

    A library does that with its own handles and timers, and the job with the files that it opens.
    """
    nodes = []
    for slot in (each for each in slots if each.kind == "other" and not start.had(each)):
        is_switched_on = start.signatures.get(slot.path) == "None" and callable(slot.value)
        was_there = slot.path in start.ids or is_switched_on
        is_variable = len(slot.path) == 2 or members.is_own(type(slot.holder).__module__)
        is_jobs = is_variable or (type(slot.holder) in (dict, list) and not slot.in_model)
        is_file = issubclass(type(slot.value), io.IOBase)
        is_weight = issubclass(type(slot.value), sys.modules["torch"].Tensor)
        if was_there and is_jobs and not (is_file or is_weight or slot.path[:2] in dead):
            nodes.append(StateNode(slot.path, "replaced", "new", None))
    return nodes


def deleted_attributes(slots: list[Slot], start: StateMark) -> list[StateNode]:
    objects = (slot for slot in slots if slot.kind == "object" and start.had(slot))
    return [
        StateNode((*slot.path, name), "deleted", "new", None)
        for slot in objects
        for name in start.attributes.get(slot.path, ())
        if name not in dict_of(slot.value)
    ]
