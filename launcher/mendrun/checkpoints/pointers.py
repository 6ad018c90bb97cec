"""Pointers: small files and symlinks of the job's, such as `latest`, that name one of its saves."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from mendrun.checkpoints.save import Save

_MOST_BYTES = 1024
_MOST_CANDIDATES = 2000


def read_pointer(path: Path) -> str | None:
    """Read a pointer's text. None means that the file cannot be one."""
    with suppress(OSError, UnicodeDecodeError):
        if path.is_symlink():
            return os.readlink(path)
        if path.stat().st_size <= _MOST_BYTES:
            return path.read_text(encoding="utf-8")
    return None


def pointers_to(save: Save, files: Iterable[Path], recent: Sequence[Save]) -> dict[str, str]:
    """Find the files that name the save, each with its text.

    A number that names no recent save gets "": such a file is no pointer, whatever it says later.
    """
    found = {}
    own = {part.path / name for part in save.parts for name in part.stamp}
    for file in [file for file in files if file not in own][:_MOST_CANDIDATES]:
        text = read_pointer(file) or ""
        if text and names(save, file, text):
            found[str(file)] = text
        elif text.strip().isdecimal() and not any(s.parts and names(s, file, text) for s in recent):
            found[str(file)] = ""
    return found


def names(save: Save, pointer: Path, text: str) -> bool:
    """Say whether the text names the save: by its path, or by its number as in Megatron."""
    if name_in(save, pointer, text):
        return True
    is_beside = pointer.parent == save.main.path.parent
    return is_beside and text.strip().isdecimal() and str(int(text)) == number_in(save)


def number_in(save: Save) -> str:
    """Return the number in its name, if there is just one."""
    numbers = re.findall(r"\d+", save.main.path.name)
    return str(int(numbers[0])) if len(numbers) == 1 else ""


def name_in(save: Save, pointer: Path, text: str) -> str | None:
    """Return the name of the save's file or folder, if the text is a path to it."""
    if not any(part.path.name in text or pointer.is_relative_to(part.path) for part in save.parts):
        return None
    paths = targets(pointer, text)
    for part in save.essential:
        for target in paths:
            if target == part.path or os.path.relpath(target, part.path) in part.stamp:
                return part.path.name
    return None


def targets(pointer: Path, text: str) -> set[Path]:
    """Return the paths that the text could mean."""
    if "\0" in text or not text.strip():
        return set()
    return {Path(os.path.abspath(base / text.strip())) for base in (pointer.parent, Path())}


def write_pointer(pointer: Path, text: str) -> None:
    spare = pointer.with_name(f".{pointer.name}.mendrun")
    spare.unlink(missing_ok=True)
    if pointer.is_symlink():
        spare.symlink_to(text)
    else:
        spare.write_text(text, encoding="utf-8")
    spare.replace(pointer)
