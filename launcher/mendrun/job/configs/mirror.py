"""A folder in which copies of configs find their neighbours where the originals do.

A copy stands at its original's absolute path under the folder, and what it refers to is linked
beside it. Only that much is linked, since tools such as `scp -r` follow links.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mendrun.job.program import is_yaml_name

# A reference may leave out its suffix.
_SUFFIXES = ("", ".yaml", ".yml")


class ConfigMirror:
    """The folder that holds one attempt's copies of configs, and links to their neighbours."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def path_of(self, original: Path) -> Path:
        return self.folder.joinpath(*original.parts[1:])

    def write(self, original: Path, text: str) -> Path:
        """Write the copy of a file. Links in its way are replaced, never written through."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for parent in reversed(original.parents[:-1]):
            self._make_real(parent)
        copy = self.path_of(original)
        copy.unlink(missing_ok=True)
        with copy.open("xb") as file:
            shutil.copymode(original, copy)
            file.write(text.encode())
        return copy

    def link(self, target: Path) -> None:
        """Make as much of `target` as exists reachable at its path in the mirror."""
        for step in (*reversed(target.parents[:-1]), target):
            mirrored = self.path_of(step)
            # Unlike Path.exists, this does not raise on text too long to be a file name.
            if not os.path.exists(step) or mirrored.is_symlink():
                return
            if not mirrored.exists():
                # A link to a folder that holds the mirror would make a loop.
                if not self.folder.resolve().is_relative_to(step.resolve()):
                    mirrored.symlink_to(step)
                return
        self._link_children(target)

    def _make_real(self, folder: Path) -> None:
        mirrored = self.path_of(folder)
        if mirrored.is_symlink():
            mirrored.unlink()
            mirrored.mkdir()
            self._link_children(folder)
        mirrored.mkdir(exist_ok=True)

    def _link_children(self, folder: Path) -> None:
        for child in folder.glob("*"):
            self.link(child)


def references(config: Path, data: Any) -> Iterator[Path]:
    """Each path that the config may mean relative to its own folder. Most will not exist."""
    for text in set(_texts(data)):
        if text.strip() and not text.startswith("/") and "\0" not in text:
            for suffix in _SUFFIXES:
                yield Path(os.path.normpath(config.parent / (text + suffix)))
    if isinstance(data, dict) and "defaults" in data:
        yield from _hydra_groups(config.parent)


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for child in data.values() if isinstance(data, dict) else data:
            yield from _texts(child)
    elif data is not None:
        yield str(data)  # `model: 7` may name 7.yaml


def _hydra_groups(folder: Path) -> Iterator[Path]:
    """All of them, since the command line can pick groups that the config does not name."""
    for entry in folder.glob("[!.]*"):
        inside = (path for depth in ("", "*/") for path in entry.glob(f"{depth}*.[yY]*[lL]"))
        if is_yaml_name(entry.name) or any(is_yaml_name(path.name) for path in inside):
            yield entry
