"""mendrun's own lines, as they reach a terminal."""

import os
import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

CONTROL_CHARACTERS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
UNDECODED_BYTES = re.compile("[\udc80-\udcff]+")


def as_unicode(text: str) -> str:
    """Read as UTF-8 the bytes of a path or an argument that an ASCII locale left undecoded."""
    return UNDECODED_BYTES.sub(
        lambda run: os.fsencode(run[0]).decode(errors="surrogateescape"), text
    )


def printable(text: str) -> str:
    """Text from a job or a log, without anything that a terminal would obey."""
    return CONTROL_CHARACTERS.sub("", as_unicode(text))


def display_path(path: Path | str) -> str:
    """A path as the user would type it."""
    inside = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else str(path)


def number_ranges(numbers: Iterable[int]) -> str:
    """Such as `3, 7 to 9`."""
    groups = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else f"{run[0]}" for run in runs)


def message(text: str, colour: bool) -> str:
    prefix = "[mendrun]"
    if colour and not os.environ.get("NO_COLOR"):
        prefix = f"\x1b[1;36m{prefix}\x1b[0m"
    return "".join(f"{prefix} {line}\n" for line in printable(text).split("\n"))
