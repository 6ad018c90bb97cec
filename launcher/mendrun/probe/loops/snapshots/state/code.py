"""Describes the functions and hooks that the job has put in place. No snapshot can hold those.

A resume skips the epoch that has registered a hook, so it must notice that the hook is missing.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from .members import Members, dict_of
from .values import is_tensor
from .walk import Path, Slot, is_trained

_OF_WEIGHTS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_OF_OBJECTS = (
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks",
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks",
)  # fmt: skip


def code_by_path(slots: Iterable[Slot], members: Members) -> dict[Path, str]:
    holders = (slot for slot in slots if slot.kind in ("tensor", "object", "other"))
    return {slot.path: code for slot in holders if (code := code_of(slot.value, members))}


def code_of(value: Any, members: Members) -> str:
    """Names a function, or the job's own hooks or methods on a weight, a module or an optimizer."""
    torch = sys.modules["torch"]
    if type(value) is FunctionType:
        return f"the function {value.__qualname__}"
    if is_tensor(value) and is_trained(value):
        tables = [getattr(value, name, None) for name in _OF_WEIGHTS]
    elif issubclass(type(value), (torch.nn.Module, torch.optim.Optimizer)):
        tables = [*map((dict_of(value) or {}).get, _OF_OBJECTS), _patched_methods(value)]
    else:
        return ""
    hooks = (_function_in(hook) for table in tables if table for hook in list(table.values()))
    names = [each.__qualname__ for each in hooks if _is_jobs(each.__module__, members)]
    return f"the hooks {', '.join(names)}" if names else ""


def _patched_methods(value: Any) -> dict[str, Any]:
    """Finds those such as `model.forward = other`. A library may leave the class's own there."""
    own = (dict_of(value) or {}).items()
    methods = (
        (name, each, getattr(type(value), name, None)) for name, each in own if callable(each)
    )
    return {
        name: each
        for name, each, first in methods
        if type(first) is FunctionType and _function_in(each) is not first
    }


def _is_jobs(module: str, members: Members) -> bool:
    """Pruning and quantization change the model at the job's word. DDP's hooks come back."""
    return members.is_own(module) or str(module).startswith(("torch.nn.utils.", "torch.ao."))


def _function_in(hook: Any) -> Any:
    """Looks through a bound method or a partial. Any other object is known by its class."""
    inner = getattr(hook, "__func__", None) or getattr(hook, "func", hook)
    return inner if type(inner) is FunctionType else type(inner)
