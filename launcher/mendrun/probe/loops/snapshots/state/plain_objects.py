"""Recognises an installed package's object that is only data, such as a meter or an early stopper.

One that has a file, a thread or a connection serves its process alone, and must be left as it is.
"""

from __future__ import annotations

from types import BuiltinFunctionType, FunctionType
from typing import Any

from .members import SEQUENCES, Members, generator_state
from .values import is_array, is_scalar, is_tensor

_MOST_MEMBERS = 64
_MOST_DEPTH = 4


def is_plain_object(value: Any, members: Members, depth: int = 0) -> bool:
    if not members.may_be_plain(type(value)):
        return False
    inside = members.of(value).values()
    is_small = 0 < len(inside) <= _MOST_MEMBERS
    return is_small and all(_is_data(each, members, depth + 1) for each in inside)


def _is_data(value: Any, members: Members, depth: int) -> bool:
    kind = type(value)
    if is_scalar(value) or is_tensor(value) or is_array(value):
        return True
    if kind in (FunctionType, BuiltinFunctionType) or generator_state(value) is not None:
        return True
    if depth > _MOST_DEPTH:
        return False
    if kind in (set, *SEQUENCES) or issubclass(kind, dict):
        items = dict.values(value) if issubclass(kind, dict) else value
        return _is_data(next(iter(items), None), members, depth + 1)
    return is_plain_object(value, members, depth)
