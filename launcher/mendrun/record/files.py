"""Tells the record's files from others of the same name, and writes them for the user alone."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_EVENT_START = b'{"time": '
_METRICS_START = b"# HELP mendrun_attempts_total "


def read_object(path: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def is_summary(path: Path) -> bool:
    found = read_object(path)
    return {"format", "outcome"} <= found.keys() and isinstance(found.get("attempts"), list)


def is_state(path: Path) -> bool:
    return {"format", "remedies"} <= read_object(path).keys()


def is_events(path: Path) -> bool:
    return attempts_begun(path) is not None


def is_metrics(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_METRICS_START)) == _METRICS_START
    return False


def is_lock(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


def attempts_begun(events: Path) -> int | None:
    """How many attempts an events.jsonl tells of. None if any line in it is not mendrun's."""
    if not events.is_file():
        return None
    numbers = []
    try:
        with events.open("rb") as lines:
            for line in lines:
                if not line.startswith(_EVENT_START):
                    return None
                with suppress(ValueError):  # torn by a kill
                    event = json.loads(line)
                    if "event" not in event or type(event.get("attempt")) is not int:
                        return None
                    numbers.append(event["attempt"])
    except OSError:
        return None
    return max(numbers, default=None)


def open_private(path: Path) -> IO[bytes]:
    """Open a file to append to it. A new one gets mode 0600."""
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def write_beside(path: Path, data: bytes) -> Path:
    """A private file of a new name, ready to be renamed to `path`."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        os.unlink(name)
        raise
    return Path(name)


def holds(path: Path, data: bytes) -> bool:
    """Whether the file has exactly these bytes."""
    with suppress(OSError):
        return path.stat().st_size == len(data) and path.read_bytes() == data
    return False
