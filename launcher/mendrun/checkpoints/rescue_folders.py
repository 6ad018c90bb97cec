"""The saves that mendrun had the job write. They lie outside the job's output folder."""

import os
import shutil
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from mendrun.checkpoints.layout import KEPT_FOLDER, part_at
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.save import Part, Save
from mendrun.checkpoints.verdict import Verdict


class Rescues:
    """This node's rescues, oldest first. The job's own saves are tracked without regard to them."""

    def __init__(self) -> None:
        self.saves: list[Save] = []
        self.refused: list[Save] = []  # the job could not resume from these; they stay on disk
        self.folders: list[Path] = []  # those that this node removes once no rescue is in them
        self.homes: set[Path] = set()  # where this node has made rescues, or would put them
        self.callbacks: list[str] = []  # the job's that were seen to add files to its own saves
        self.checks: dict[Save, Future[Verdict]] = {}

    def take_verdict(self, save: Save) -> None:
        """Take the verdict in, if it is there."""
        if (check := self.checks.get(save)) and check.done():
            save.main.verdict = self.checks.pop(save).result() if save.main.is_steady else None

    def keep_only(self, kept: Collection[Save | None]) -> None:
        for save in self.saves:
            if save not in kept and (check := self.checks.pop(save, None)):
                check.cancel()
        self.saves[:] = [save for save in self.saves if save in kept]
        for folder in list(self.folders):
            if not any(save.main.path.is_relative_to(folder) for save in self.saves):
                self.remove_folder(folder)

    def remove_folder(self, folder: Path) -> None:
        self.leave_folder(folder)
        shutil.rmtree(folder, ignore_errors=True)
        for parent in list(folder.parents)[:3]:
            if parent.name == "rescue" or KEPT_FOLDER in parent.parts:
                with suppress(OSError):
                    parent.rmdir()

    def leave_folder(self, inside: Path) -> None:
        """The folder with this path in it is another node's to remove, or the user's."""
        self.folders[:] = [folder for folder in self.folders if not inside.is_relative_to(folder)]

    def drop_outdated(self, own: list[Save], trouble_since: int | None) -> None:
        """Keep the newest good one, and the newest from before the loss went wrong.

        Neither is needed once one of the job's `own` good saves does as well.
        """
        good = [save for save in self.saves if save.is_sound]
        kept = [save for save in self.saves if save in self.checks]
        for limit in {None, trouble_since}:
            earlier = [s for s in (*own, *good) if limit is None or s.step < limit]
            kept += [max(earlier, key=merit)] if earlier else []
        self.keep_only(kept)


def merit(save: Save) -> tuple[int, int, bool, bool]:
    """Of two alike, the job's own is the better: its step has no work left undone."""
    return save.model, save.step, save.has_optimizer, save.rescue is None


def rescue_part(path: Path, written: Collection[str] | None) -> Part:
    """`written` has this node's files, where other nodes have written some too."""
    part = part_at(path)
    if written is not None and part.is_folder:
        part.unseen = part.unread = tuple(n for n in part.stamp if str(path / n) not in written)
    return part


def move_home(save: Save, ledger: Ledger) -> bool:
    """Put it where the framework would have, if that name is free. Another node may be first."""
    assert save.rescue
    part, home = save.main, Path(save.rescue.home)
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
    part.path, save.files = home, [home / name for name in own]
    for name in own:
        ledger.note_written(home / name, part.stamp[name])
    return True


def existing_folder(path: Path) -> Path:
    """A framework may make its checkpoints' folder only at its first save."""
    return next(each for each in (path, *path.parents) if each.is_dir())
