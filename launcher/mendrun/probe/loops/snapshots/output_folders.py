"""Brings the training's files along, for a script that makes a new output folder at each launch.

The resumed job knows its best score so far, and so expects `best.pt` in its folder.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...context import Probe
from ...frames import PROBE, STANDARD_LIBRARY, is_library, outwards
from ...protocol import has_tensor_suffix, linked_marker
from .written_files import files_of_job

_MOST_FOLDERS = 256


class MadeFolder(NamedTuple):
    """A folder, and the function that made it."""

    path: str
    file: str
    function: str


class OutputFolders:
    """Notes the folders that the script's set-up makes, also where another rank was quicker."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.made: dict[str, MadeFolder] = {}
        probe.events.making_folder.listen(self._note)

    def _note(self, path: str) -> None:
        if len(self.made) >= _MOST_FOLDERS:
            return self._probe.events.making_folder.remove(self._note)
        codes = (frame.f_code for frame in outwards(sys._getframe()))
        if code := next((each for each in codes if not _is_plumbing(each.co_filename)), None):
            self.made[path] = MadeFolder(path, code.co_filename, code.co_name)
        return None


def files_to_bring(
    probe: Probe, earlier: list[MadeFolder], own: list[MadeFolder], since: float
) -> Iterator[tuple[str, str]]:
    """Gives each file that the job has written to an `earlier` folder `since`, and its new path."""
    for folder, new_folder in _successors(earlier, own):
        inner = [each.path for each in earlier if each.path.startswith(folder.path + os.sep)]
        for old in files_of_job(probe, folder.path):
            is_in_inner = any(old.startswith(each + os.sep) for each in inner)
            is_library_s = is_library(folder.file) and not has_tensor_suffix(old)  # as a tracker's
            is_trainings = os.path.isfile(old) and os.path.getmtime(old) >= since
            if is_trainings and not (is_in_inner or is_library_s):
                yield old, os.path.join(new_folder, os.path.relpath(old, folder.path))


def link_or_copy(probe: Probe, old: str, new: str) -> None:
    """Checkpoints may be too large for a second copy. Another rank may be doing the same."""
    os.makedirs(os.path.dirname(new), exist_ok=True)
    if has_tensor_suffix(old):
        with suppress(OSError):
            with probe.own_writes():
                os.makedirs(markers := probe.orders.held_markers, 0o700, exist_ok=True)
                open(linked_marker(markers, os.stat(old)), "ab").close()
            os.link(old, new)
    if not os.path.lexists(new):
        shutil.copy2(old, new)


def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith((STANDARD_LIBRARY, "<")) and "-packages/" not in file
    return is_standard or file.startswith(PROBE)


def _successors(
    earlier: list[MadeFolder], own: list[MadeFolder]
) -> Iterator[tuple[MadeFolder, str]]:
    """Pairs folders of other names that the same function has made, at the same depth."""
    from difflib import get_close_matches

    both = {each.path for each in earlier} & {each.path for each in own}
    left = {each.path: each for each in earlier if each.path not in both}
    for new in (each for each in own if each.path not in both and os.path.isdir(each.path)):
        alike = [path for path, old in left.items() if _origin(old) == _origin(new)]
        for path in get_close_matches(new.path, alike, n=1, cutoff=0):
            yield left.pop(path), new.path


def _origin(folder: MadeFolder) -> tuple[str, str, int]:
    return folder.file, folder.function, folder.path.count(os.sep)
