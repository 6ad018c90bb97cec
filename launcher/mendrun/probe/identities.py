"""Has torch and pickle take a function's replacement for the function, which they know by identity.

Tables that are built later find the replacement by its name, so only existing ones are amended.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

_Function = Callable[..., Any]


def stand_in(replacement: _Function, original: _Function) -> _Function:
    """Gives the replacement the original's name, signature and places in torch's tables."""
    functools.update_wrapper(replacement, original)
    # TorchScript would compile the original's source with the probe's globals.
    vars(replacement).setdefault("__prepare_scriptable__", lambda: original)
    share_entries(replacement, original)
    return replacement


def name_by_place(replacement: _Function, original: _Function, owner: Any, name: str) -> None:
    """Lets pickle find it where it is put, if the original's name leads somewhere else."""
    if isinstance(owner, ModuleType):
        replacement.__module__ = owner.__name__
    elif isinstance(owner, type) and not (name in vars(owner) and type(original) is FunctionType):
        replacement.__module__ = owner.__module__
        replacement.__qualname__ = f"{owner.__qualname__}.{name}"


def share_entries(new: _Function, known: _Function) -> None:
    """Enters one function wherever another is known."""
    for share in (_share_script_builtin, _share_dynamo_rule, _share_override):
        # The module is not imported yet, or this version of torch keeps no such table.
        with suppress(LookupError, AttributeError, TypeError):
            share(new, known)


def _share_script_builtin(new: _Function, known: _Function) -> None:
    builtins = sys.modules["torch.jit._builtins"]
    operator = builtins._builtin_table[id(known)]
    builtins._builtin_ops.append((new, operator))  # it keeps the id from being used again
    builtins._builtin_table[id(new)] = operator


def _share_dynamo_rule(new: _Function, known: _Function) -> None:
    rules = _if_built(sys.modules["torch._dynamo.trace_rules"].get_torch_obj_rule_map)
    rules[new] = rules[known]


def _share_override(new: _Function, known: _Function) -> None:
    names = _if_built(sys.modules["torch.overrides"]._get_overridable_functions)[1]
    names[new] = names[known]


def _if_built(table: Any) -> Any:
    """Returns one of torch's tables, or an empty one if it is not built yet.

    Building a table would cost time, and fix its contents earlier than the job does.
    """
    return table() if table.cache_info().currsize else {}
