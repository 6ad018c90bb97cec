"""Lends the probe CUDA events and pinned memory, and never frees one.

Freeing either calls CUDA. That aborts a forked loader worker, and a job that has had a CUDA error
before it can print its traceback.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_LEAST_PINNED_BYTES = 2**12
_free: dict[Any, list[Any]] = {}


class _Lease:
    """Gives its object back as it is dropped, for the same stream, since work may be pending."""

    def __init__(self, stream: Any, kind: Any, make: Callable[[], Any]) -> None:
        free = _free.setdefault((stream, kind), [])
        try:
            self._lent = free.pop()
        except IndexError:
            self._lent = _immortal(make())
        self._free = free

    def __del__(self) -> None:
        if hasattr(self, "_free"):
            self._free.append(self._lent)


def _immortal(value: Any) -> Any:
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class RecordedEvent(_Lease):
    """An event after all that the stream has queued so far."""

    def __init__(self, stream: Any, is_timed: bool = False) -> None:
        kind = "timed event" if is_timed else "event"
        super().__init__(stream, kind, lambda: sys.modules["torch"].cuda.Event(is_timed))
        self._lent.record(stream)

    def query(self) -> bool:
        return bool(self._lent.query())

    def synchronize(self) -> None:
        self._lent.synchronize()

    def seconds_to(self, later: RecordedEvent) -> float:
        return float(self._lent.elapsed_time(later._lent)) / 1000


class PinnedBytes(_Lease):
    """At least that many, for copies on that stream."""

    def __init__(self, stream: Any, size: int) -> None:
        size = max(_LEAST_PINNED_BYTES, 1 << (size - 1).bit_length())
        super().__init__(stream, size, lambda: _pinned(size))

    def fill(self, source: Any) -> Any:
        """Starts to copy a flat tensor. The result is good for as long as this object lives."""
        return self._lent[: source.nbytes].view(source.dtype).copy_(source, non_blocking=True)


def _pinned(size: int) -> Any:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # it outlives that mode
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
