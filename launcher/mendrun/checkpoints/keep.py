"""Keeps the files of this run that a relaunched job may overwrite, such as best.pt or a log."""

import filecmp
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mendrun.checkpoints.hold import CannotHold, HoldStore
from mendrun.checkpoints.layout import Layout
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.save import Part, stamp_of
from mendrun.probe.protocol import FileEvent

_MOST_FILES = 64  # of each of the two kinds
_MOST_COPIED_BYTES = 8 * 2**20  # a larger file is linked


class KeptFiles:
    """Takes copies before a relaunch, and afterwards drops those that were not needed."""

    def __init__(self, ledger: Ledger, layout: Layout, store: HoldStore) -> None:
        self._ledger = ledger
        self._layout = layout
        self._store = store
        self._at_start: dict[str, None] = {}  # written before the first step, as they will be again
        self._side_files: dict[str, None] = {}
        self._linked: list[Part] = []
        self._copied: dict[Path, Path] = {}

    def see(self, event: FileEvent) -> None:
        path = event.other if event.action == "rename" else event.path
        if event.action not in ("write", "tensors", "copy", "rename") or not event.pid:
            return
        if not event.updates and event.action == "write" and len(self._at_start) < _MOST_FILES:
            self._at_start[path] = None
        elif event.updates and self._layout.may_be_side_file(path):
            self._side_files.pop(path, None)
            self._side_files[path] = None
            if len(self._side_files) > _MOST_FILES:
                del self._side_files[next(iter(self._side_files))]

    def keep(self, parts: Iterable[Part] = ()) -> None:
        """These parts too. On a full disk nothing is kept, since the job needs the room more."""
        files = [Path(path) for path in (*self._at_start, *self._side_files)]
        own = [Part(file, stamp_of(file, ["."])) for file in files if self._ledger.owns(file)]
        for part in (*own, *(Part(part.path, part.stamp) for part in parts)):
            is_kept = part.path in self._copied or any(p.path == part.path for p in self._linked)
            if not is_kept and part.size and part.in_place:
                with suppress(CannotHold, OSError):
                    self._keep(part)

    def _keep(self, part: Part) -> None:
        if part.is_folder or part.size > _MOST_COPIED_BYTES:
            self._store.hold(part, "set-aside")
            self._linked.append(part)
        elif shutil.disk_usage(part.path).free > 16 * _MOST_COPIED_BYTES:
            self._copied[part.path] = self._store.back_up(part.path)

    def _went_with_its_save(self, path: Path) -> bool:
        """Such as an ema.pt in a checkpoint that the job has rotated away."""
        return str(path) in self._side_files and self._ledger.was_removed_by_job(path.parent)

    def take_changed(self) -> Iterator[tuple[Path, Path]]:
        """Yield each file that the ended attempt has changed, and where its old version is."""
        linked = self._linked
        copied = self._copied
        self._linked = []
        self._copied = {}
        for part in linked:
            if part.in_place or not part.is_steady or self._went_with_its_save(part.path):
                self._store.release(part)
            elif kept := self._store.unmark(part):
                yield part.path, kept
        for path, kept in copied.items():
            with suppress(OSError):
                is_same = path.is_file() and filecmp.cmp(path, kept, shallow=False)
                if is_same or self._went_with_its_save(path):
                    self._store.release(Part(path, {}, held=kept))
                    continue
            yield path, kept
