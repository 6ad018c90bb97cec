"""Finds what the job has taken away from its set-up, which a resume's set-up will have again."""

from __future__ import annotations

import io
import sys
from collections.abc import Container
from types import FrameType, ModuleType

from .capture import StateMark, StateNode
from .members import Members, dict_of
from .walk import Path, Slot


def replaced_objects(
    slots: list[Slot], start: StateMark, members: Members, dead: Container[Path]
) -> list[StateNode]:
    """Lists where the job has put an object that no snapshot can hold in place of the set-up's."""
    others = (slot for slot in slots if slot.kind == "other" and slot.path[:2] not in dead)
    replaced = (slot for slot in others if _was_there(slot, start) and not start.had(slot))
    return [StateNode(s.path, "replaced", "new", None) for s in replaced if _is_jobs(s, members)]


def _was_there(slot: Slot, start: StateMark) -> bool:
    is_switched_on = start.signatures.get(slot.path) == "None" and callable(slot.value)
    return slot.path in start.ids or is_switched_on


def _is_jobs(slot: Slot, members: Members) -> bool:
    """Files, a library's handles and timers, and those of a model's hooks change no result."""
    if issubclass(type(slot.value), (io.IOBase, sys.modules["torch"].Tensor)):
        return False
    is_own = members.is_own(type(slot.holder).__module__)
    if slot.in_model:
        return is_own and callable(slot.value)
    return is_own or type(slot.holder) in (FrameType, ModuleType, dict, list)


def deleted_attributes(slots: list[Slot], start: StateMark) -> list[StateNode]:
    objects = (slot for slot in slots if slot.kind == "object" and start.had(slot))
    return [
        StateNode((*slot.path, name), "deleted", "new", None)
        for slot in objects
        for name in start.attributes.get(slot.path, ())
        if name not in (dict_of(slot.value) or ())
    ]
