"""Brings the training's files along, for a script that makes a new output folder at each launch.

The resumed job knows its best score so far, and so expects `best.pt` in its folder.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Container, Iterator
from contextlib import suppress

from ...context import Probe
from ...frames import PROBE, STANDARD_LIBRARY, is_library, outwards
from ...protocol import has_tensor_suffix
from ...saves.ledger import detach
from .state.capture import StateNode

FOLDER = "folder"  # the kind of a node that names a folder, and the function that made it
_MOST_FOLDERS = 256


class OutputFolders:
    """Notes the folders that the script's set-up makes, also where another rank was quicker."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._made: dict[str, StateNode] = {}
        self._linked: set[str] = set()
        probe.events.making_folder.listen(self._note)

    def _note(self, path: str) -> None:
        if self._probe.updates or len(self._made) >= _MOST_FOLDERS:
            return self._probe.events.making_folder.remove(self._note)
        codes = (frame.f_code for frame in outwards(sys._getframe()))
        if code := next((each for each in codes if not _is_plumbing(each.co_filename)), None):
            self._made[path] = StateNode((code.co_filename, code.co_name), FOLDER, "new", path)
        return None

    def nodes(self) -> list[StateNode]:
        return list(self._made.values())

    def bring_along(
        self, earlier: list[StateNode], own: list[StateNode], since: float
    ) -> dict[str, str]:
        """Puts what was written `since` then into the folders that stand for the `earlier` ones.

        Returns each file there that is not a link, with the earlier one of its name.
        """
        taken = {}
        earlier, own = ([n for n in each if n.kind == FOLDER] for each in (earlier, own))
        set_up = {node.data for node in earlier}
        for node, new_folder in _successors(earlier, own):
            for old in _written_files(node.data, since, set_up):
                new = os.path.join(new_folder, os.path.relpath(old, node.data))
                if is_library(str(node.path[0])) and not has_tensor_suffix(old):
                    continue  # such as a tracker's own record
                if not os.path.lexists(new):
                    self._link_or_copy(old, new)
                if os.path.exists(new) and os.path.samefile(old, new):
                    self._linked.add(os.path.realpath(new))
                elif os.path.isfile(new):
                    taken[os.path.realpath(new)] = old
        if self._linked:
            self._probe.events.replacing_file.listen(self._before_replacing)
        return taken

    def _link_or_copy(self, old: str, new: str) -> None:
        """Checkpoints may be too large for a second copy. Another rank may be doing the same."""
        with self._probe.own_writes():
            os.makedirs(os.path.dirname(new), exist_ok=True)
            if has_tensor_suffix(old):
                with suppress(OSError):
                    os.link(old, new)
            if not os.path.lexists(new):
                shutil.copy2(old, new)

    def _before_replacing(self, path: str, is_truncated: bool) -> None:
        """Keeps a write from reaching the earlier folder."""
        path = os.path.realpath(path)
        if is_truncated and path in self._linked and (status := os.stat(path)).st_nlink > 1:
            detach(path, status, truncating=True)


def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith((STANDARD_LIBRARY, "<")) and "-packages/" not in file
    return is_standard or file.startswith(PROBE)


def _successors(earlier: list[StateNode], own: list[StateNode]) -> Iterator[tuple[StateNode, str]]:
    """Pairs folders of other names that the same function has made, at the same depth."""
    from difflib import get_close_matches

    both = {node.data for node in earlier} & {node.data for node in own}
    left = {node.data: node for node in earlier if node.data not in both}
    for new in (each for each in own if each.data not in both and os.path.isdir(each.data)):
        depth = new.data.count(os.sep)
        alike = [p for p, old in left.items() if (old.path, p.count(os.sep)) == (new.path, depth)]
        for path in get_close_matches(new.data, alike, n=1, cutoff=0):
            yield left.pop(path), new.data


def _written_files(folder: str, since: float, left_out: Container[str]) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if os.path.join(parent, each) not in left_out]
        for path in (os.path.join(parent, name) for name in names):
            if os.path.isfile(path) and os.path.getmtime(path) >= since:
                yield path
