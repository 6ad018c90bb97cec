"""Flushes the files that the job writes as it trains, whose buffers would die with its process."""

from __future__ import annotations

import io
import weakref
from collections.abc import Iterable
from typing import Any

from .state.walk import Slot


class OpenFiles:
    """Has those that a look at the job's objects has found."""

    def __init__(self) -> None:
        self.files: dict[int, weakref.ref[Any]] = {}

    def note(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot.kind == "other" and _is_plain_file(slot.value):
                self.files[id(slot.value)] = weakref.ref(slot.value)

    def flush(self) -> None:
        for key, file in list(self.files.items()):
            try:
                file().flush()  # type: ignore[union-attr]
            except (AttributeError, ValueError, OSError, RuntimeError):  # gone, closed or failing
                del self.files[key]


def _is_plain_file(value: Any) -> bool:
    """A flush would change the bytes of a compressed one, and might wait on a pipe."""
    try:
        buffer = value.buffer if type(value) is io.TextIOWrapper else value
        is_buffered = type(buffer) in (io.BufferedWriter, io.BufferedRandom)
        return is_buffered and type(buffer.raw) is io.FileIO and buffer.raw.seekable()
    except ValueError:  # it is closed
        return False
