"""Keeps a rank's random states in a file, for a save of the job's own that lacks them."""

from __future__ import annotations

import marshal
import os
from contextlib import suppress
from typing import Any

from .random_states import RandomState, Slots

_MOST_FILES = 16  # of one rank


def as_texts(slots: Slots) -> dict[int, Any]:
    return {slot: state.as_text() for slot, state in slots.items()}


def from_texts(texts: dict[int, Any]) -> Slots:
    return {slot: RandomState.from_text(text) for slot, text in texts.items()}


def keep_states(path: str, slots: Slots) -> None:
    """Writes the states to a file.

    A failure only makes a resume inexact, which its replay then shows.
    """
    with suppress(OSError):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(path, "wb") as file:
            marshal.dump(as_texts(slots), file)
        for old in sorted(os.scandir(os.path.dirname(path)), key=_modified)[:-_MOST_FILES]:
            os.unlink(old)


def _modified(entry: os.DirEntry[str]) -> int:
    return entry.stat().st_mtime_ns


def kept_states(path: str) -> Slots:
    with suppress(OSError, ValueError, EOFError), open(path, "rb") as file:
        return from_texts(marshal.load(file))
    return {}
