"""Keeps the saves that mendrun had the job write, which lie apart from the job's own."""

import os
import shutil
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mendrun.checkpoints.layout import KEPT_FOLDER, part_at
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.memory_files import MemoryFiles
from mendrun.checkpoints.save import Part, Save, merit
from mendrun.checkpoints.save_list import Origin, SaveList
from mendrun.checkpoints.verdict import Verdict


class RescueStore:
    """Keeps this node's rescues on disk for as long as they are in the list of saves."""

    def __init__(self, saves: SaveList) -> None:
        self._saves = saves
        self.folders: list[Path] = []  # those that this node removes once no rescue is in them
        self.homes: set[Path] = set()  # where this node has made rescues, or would put them
        self.callbacks: list[str] = []  # the job's that were seen to add files to its own saves
        self.memory = MemoryFiles()
        self._rank_copies: Path | None = None
        self.checks: dict[Save, Future[Verdict]] = {}

    def add(self, save: Save, check: Future[Verdict] | None = None) -> None:
        if save not in self._saves.rescues:
            self._saves.add(save, Origin.RESCUE)
        if check:
            self.checks[save] = check

    def size_in_memory(self, estimate: int) -> int:
        """Give the size of the next snapshot in memory, by the last ones if there are any."""
        return max((s.main.size for s in self._saves.rescues if s.is_in_memory), default=estimate)

    def take_verdict(self, save: Save) -> None:
        """Take the verdict in, if it is there."""
        if (check := self.checks.get(save)) and check.done():
            save.main.verdict = self.checks.pop(save).result() if save.main.is_steady else None

    def keep_only(self, kept: Collection[Save | None]) -> None:
        """Remove all other rescues, from the list and from the disk."""
        for save in self._saves.rescues:
            if save not in kept:
                self._saves.remove(save, Origin.RESCUE)
        rescues = self._saves.rescues
        for save in [save for save in self.checks if save not in rescues]:
            self.checks.pop(save).cancel()
        for folder in list(self.folders):
            if not any(save.main.path.is_relative_to(folder) for save in rescues):
                self._remove_folder(folder)

    def clear(self) -> None:
        self.keep_only([])

    def give_up_memory(self) -> None:
        """Remove the timed snapshots. A survivor's goes to disk, since the restart needs it."""
        for save in self._saves.rescues:
            if save.rescue and save.rescue.is_at_end:
                self._to_disk(save)
        self.keep_only([save for save in self._saves.rescues if not save.is_in_memory])

    def refuse(self, save: Save) -> None:
        """Leave a rescue on disk that the job could not resume from, and stop offering it."""
        self._to_disk(save)
        self.leave_folder(save.main.path)
        self._saves.replace(Origin.REFUSED_RESCUE, [save])

    def offer_refused(self) -> None:
        """Offer the refused rescue again, as its user has asked."""
        saves = [*self._saves.rescues, *self._saves.of(Origin.REFUSED_RESCUE)]
        self._saves.replace(Origin.RESCUE, sorted(saves, key=merit))

    def keep_as_last(self, save: Save, ledger: Ledger) -> bool:
        """Keep only this rescue, among the job's own saves if it can go there. Say if it went."""
        self._to_disk(save)
        is_moved = not save.is_snapshot and move_home(save, ledger)  # the job has no place for one
        if is_moved:
            self._saves.add(save, Origin.JOB)
        self.keep_only([save])
        return is_moved

    def _to_disk(self, save: Save) -> None:
        if save.rescue and save.is_in_memory:
            with suppress(OSError):
                self.memory.move_to_disk(save.main.path)
                save.rescue = replace(save.rescue, is_in_memory=False)

    def leave_folder(self, inside: Path) -> None:
        """Leave the folder with this path in it for another node or the user to remove."""
        self.folders[:] = [folder for folder in self.folders if not inside.is_relative_to(folder)]

    def use_rank_copies(self, folder: Path | None) -> None:
        """Remove the last attempt's copies of the ranks' files, which any node may have needed."""
        if self._rank_copies and self._rank_copies != folder:
            self._remove_folder(self._rank_copies)
        self._rank_copies = folder

    def _remove_folder(self, folder: Path) -> None:
        self.leave_folder(folder)
        self.memory.free(folder)
        shutil.rmtree(folder, ignore_errors=True)
        for parent in list(folder.parents)[:3]:
            if parent.name == "rescue" or KEPT_FOLDER in parent.parts:
                with suppress(OSError):
                    parent.rmdir()


def rescue_part(path: Path, written: Collection[str] | None) -> Part:
    """Describe a rescue's files. `written` has this node's, if other nodes have written some."""
    part = part_at(path)
    if written is not None and part.is_folder:
        part.unseen = part.unread = tuple(n for n in part.stamp if str(path / n) not in written)
    return part


def move_home(save: Save, ledger: Ledger) -> bool:
    """Put it where the framework would have, if that name is free. Another node may be first."""
    assert save.rescue
    part = save.main
    home = Path(save.rescue.home)
    with suppress(OSError):
        use = ledger.folder(home)
        if part.in_place and use and use.created:
            home.rmdir()  # the job died before it had written anything there
    with suppress(OSError):
        if part.in_place and not os.path.lexists(home):
            home.parent.mkdir(parents=True, exist_ok=True)
            part.path.rename(home)
    if part.path.exists() or not part.is_unchanged_at(home):
        return False
    own = [name for name in part.stamp if name not in part.unseen] if save.files else []
    part.path = home
    save.files = [home / name for name in own]
    for name in own:
        ledger.note_written(home / name, part.stamp[name])
    return True


def existing_folder(path: Path) -> Path:
    """Find the nearest folder that exists, since a framework may make its own at its first save."""
    return next(each for each in (path, *path.parents) if each.is_dir())
