"""Finds the tensors of a model or an optimizer that the job has moved to the host after its loop.

Lightning does that after an exception, before any rescue can read them.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ..state.members import Members
from ..state.walk import Path, Slot


class MovedTensors:
    """Is made as the loop is left. It keeps none of the job's objects alive."""

    def __init__(self, slots: list[Slot], members: Members) -> None:
        torch = sys.modules["torch"]
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        owners = {s.path[:-1]: s.holder for s in slots if issubclass(type(s.holder), kinds)}
        self._owners = {path: weakref.ref(owner) for path, owner in owners.items()}
        self._on_gpu = [s.path for s in slots if s.kind == "tensor" and _is(s.value, "is_cuda")]
        self._members = members

    def on_host(self) -> dict[Path, Any]:
        inside: dict[Path, Any] = {}

        def find(path: Path) -> Any:
            if path in self._owners or len(path) == 1:
                return self._owners[path]() if path in self._owners else None
            if path[:-1] not in inside:
                holder = find(path[:-1])
                inside[path[:-1]] = {} if holder is None else self._members.of(holder)
            return inside[path[:-1]].get(path[-1])

        return {path: now for path in self._on_gpu if _is(now := find(path), "is_cpu")}


def _is(value: Any, place: str) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor) and bool(getattr(value, place))
