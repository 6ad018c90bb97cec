"""Checkpoints that this run did not see written, and the two cases in which they count."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mendrun.checkpoints.choose import Wait
from mendrun.checkpoints.layout import part_at
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Part, Save, series
from mendrun.checkpoints.verdict import State
from mendrun.probe.protocol import has_tensor_suffix

_MOST_SIBLINGS = 3  # that are read to find out whether a series holds optimizer state
_DEPTH = 3


def adopt_failed_resume(
    manager: CheckpointManager, damaged: Part, given: list[Path], wait: Wait
) -> bool:
    """If the job tried to resume from it, it and its predecessors become candidates.

    That is so if a resume setting (`given`) names it, or if it is in the output folder and its
    intact predecessors hold optimizer state. Anything else is an input, and is left alone.
    """
    folder = damaged.path.parent
    is_given = any(path in (damaged.path, folder) or damaged.path in path.parents for path in given)
    is_output = folder in manager.layout.output_folders or manager.ledger.folder(folder) is not None
    if not (is_given or is_output):
        return False
    earlier = [part_at(path) for path in _predecessors(damaged.path)]
    for part in earlier[: -_MOST_SIBLINGS - 1 : -1]:
        part.verdict = wait(manager.verify(part), part.path)
        if part.verdict.state is State.SOUND:
            break
    has_optimizer = any(part.verdict and part.verdict.has_optimizer for part in earlier)
    if is_given or has_optimizer:
        known = {part.path for save in manager.saves.own for part in save.parts}
        manager.add_oldest(Save(0, parts=[p], ours=False) for p in earlier if p.path not in known)
        manager.add_newest(Save(0, parts=[damaged], ours=False))
    return is_given or has_optimizer


def _predecessors(path: Path) -> list[Path]:
    """List the earlier checkpoints of its series, oldest first."""

    def numbers(each: Path) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", each.name)]

    with suppress(OSError):
        same = [other for other in path.parent.iterdir() if series(other) == series(path)]
        return sorted((other for other in same if numbers(other) < numbers(path)), key=numbers)
    return []


def adopt_declared(manager: CheckpointManager, folder: Path, since: float) -> None:
    """Where writes cannot be seen, `checkpoints.dir` says what is the job's."""
    files = [file for file in _written_since(folder, since, _DEPTH) if not manager.save_at(file)]
    parts = {part.path: part for part in map(manager.layout.part_around, files)}
    wanted = [part for part in parts.values() if not manager.layout.is_side_file(part.path)]
    for part in sorted(wanted, key=lambda part: max(time for _, time in part.stamp.values())):
        manager.add_newest(Save(0, began=since, parts=[part], took_state=False))
        for name, stamp in part.stamp.items():
            manager.ledger.seal(part.path / name, stamp)
    kinds = [series(part.path) for part in wanted]
    for save in manager.saves.own[len(manager.saves.own) - len(wanted) :]:
        save.took_state = kinds.count(series(save.main.path)) > 1  # so a torn one is set aside


def _written_since(folder: Path, since: float, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        for entry in os.scandir(folder):
            if entry.name.startswith(".") or entry.is_symlink():
                continue
            if entry.is_dir() and depth:
                yield from _written_since(Path(entry.path), since, depth - 1)
            elif has_tensor_suffix(entry.name) and entry.stat().st_mtime >= since:
                yield Path(entry.path)
