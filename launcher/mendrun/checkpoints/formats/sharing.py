"""Spares a node of a large job from reading other nodes' files, or any file twice."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from mendrun.checkpoints.save import shape
from mendrun.checkpoints.verdict import State, Verdict

_MOST_REMEMBERED = 4096

Remembered = dict[tuple[int, int, int, int], Verdict]


class Share:
    """This node's share of one checkpoint folder."""

    def __init__(self, others: Collection[Path] = (), remembered: Remembered | None = None) -> None:
        self.others = frozenset(others)
        self._remembered = {} if remembered is None else remembered
        self._shapes: set[str] = set()

    def is_first_of_its_kind(self, path: Path) -> bool:
        """One header shows what all files of such a name hold."""
        is_first = shape(path) not in self._shapes
        self._shapes.add(shape(path))
        return is_first

    def once(self, path: Path, read: Callable[[], Verdict]) -> Verdict:
        """Ranks may share a file, and a folder is verified again when another node adds to it."""
        status = os.stat(path)
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        verdict = self._remembered.get(key) or read()
        if len(self._remembered) >= _MOST_REMEMBERED:
            self._remembered.clear()
        if verdict.state is State.SOUND:
            self._remembered[key] = verdict
        return verdict
