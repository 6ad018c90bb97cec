"""Copies what an update changes on the host, such as Adam's counters, while its GPU may be stuck.

The GPU's own tensors need no copy: they stay as they were for as long as its stream does not move.
"""

from __future__ import annotations

import sys
from typing import Any

from ..state import tensors
from ..state.values import is_array
from ..state.walk import Path, Slot

_MOST_BYTES = 2**18


class HostTensors:
    """Serves one survey. `left_out` has those that are too large, or not in one piece."""

    def __init__(self, slots: list[Slot]) -> None:
        self._parts: dict[Path, Any] = {}
        self.left_out: list[Path] = []
        room = _MOST_BYTES
        for slot in slots:
            part = slot.value if is_array(slot.value) else tensors.local(slot.value)
            if not getattr(part, "is_cpu", True):
                continue
            is_whole = part.flags.c_contiguous if is_array(part) else part.is_contiguous()
            if is_whole and tensors.size_of(part) <= room:
                room -= tensors.size_of(part)
                self._parts[slot.path] = part
            else:
                self.left_out.append(slot.path)
        self._memory = [p if is_array(p) else tensors.memory_of(p) for p in self._parts.values()]

    def copy(self) -> bytes:
        return b"".join(self._memory)

    def rebuilt(self, copy: bytes) -> dict[Path, Any]:
        found = {}
        start = 0
        for path, part in self._parts.items():
            end = start + tensors.size_of(part)
            found[path] = _like(part, copy[start:end])
            start = end
        return found


def _like(part: Any, data: bytes) -> Any:
    if is_array(part):
        return sys.modules["numpy"].frombuffer(data, part.dtype).reshape(part.shape)
    tensor = sys.modules["torch"].empty_like(part)
    if data:
        tensors.memory_of(tensor).raw = data
    return tensor
