"""What this job was seen to write. Nothing else lets mendrun move a file or resume from it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from mendrun.checkpoints.save import FileStamp, stamp_of_file
from mendrun.probe import protocol
from mendrun.probe.protocol import FileEvent, LedgerEntry

# Past these, new paths are left out, which makes them a stranger's. A save's files always get in.
_MOST_IN_FOLDER = 10_000
_MOST_FOLDERS = 50_000
_MOST_REMOVED = 4096
_MOST_RENAMES = 4096
_MOST_READS = 4096
_MOST_SEARCHED = 16
_CHUNK_BYTES = 2**20
_RACE_SECONDS = 2.0  # within which several ranks may each believe that they make one folder
_WRITES = ("tensors", "data", "write", "copy", "log", "symlink")


@dataclass
class Folder:
    """A folder that the job made or wrote into."""

    first_time: float
    first_updates: int
    created: bool = False
    # Each file's stamp once its write is known to be over. Until then it is None.
    files: dict[str, FileStamp | None] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)


class Ledger:
    """Reads the file that the job's probes append to, and answers questions about paths."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.reads: list[FileEvent] = []  # in this attempt, with the loads that failed
        self._folders: dict[str, Folder] = {}
        self._removed: dict[str, None] = {}
        self._former_names: dict[str, str] = {}

    def new_entries(self, until: int | None = None) -> Iterator[LedgerEntry]:
        """Yield the entries since the last call, up to that offset. Each is first taken in."""
        with suppress(OSError):
            end = os.stat(self.path).st_size if until is None else until
            while self.offset < end and (lines := self._read_lines(end)):
                for line in filter(None, lines.split(b"\n")):
                    try:
                        entry = protocol.decode_entry(line)
                    except (ValueError, TypeError):
                        continue  # torn by a full disk
                    if isinstance(entry, FileEvent):
                        self._take_in(entry)
                    yield entry

    def _read_lines(self, end: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(min(_CHUNK_BYTES, end - self.offset))
            data += file.readline() if len(data) == _CHUNK_BYTES else b""
        data = data[: data.rfind(b"\n") + 1]
        self.offset += len(data)
        return data

    def _take_in(self, event: FileEvent) -> None:
        action = event.action
        path = event.path
        if action in _WRITES:
            self._add(path, event, _stamp_in(event))
        elif action in ("mkdir", "folder"):
            self._make_folder(event)
        elif action == "rename":
            self._rename(event)
        elif action == "remove":
            self._remove(path)
            if not event.pid:  # mendrun's own
                del self._removed[path]
        elif action == "unreadable" or (action == "read" and len(self.reads) < _MOST_READS):
            self.reads[_MOST_READS:] = []
            self.reads.append(event)

    def _folder(self, path: str, time: float, updates: int, always: bool = False) -> Folder:
        folder = self._folders.get(path)
        if folder is None:
            folder = Folder(time, updates)
            if always or len(self._folders) < _MOST_FOLDERS:
                self._folders[path] = folder
                parent, name = os.path.split(path)
                if parent in self._folders:
                    self._folders[parent].folders.add(name)
        return folder

    def _make_folder(self, event: FileEvent) -> None:
        old = self._folders.get(event.path)
        is_new = event.action == "mkdir"
        if is_new and old and event.time - old.first_time > _RACE_SECONDS:
            for inner in list(self._tree(event.path)):  # somebody else has removed it
                del self._folders[inner]
        elif old and old.first_updates and not self._has_tensors(event.path):
            old.first_time = event.time  # a save begins again
            old.first_updates = event.updates
        self._folder(event.path, event.time, event.updates).created |= is_new

    def _has_tensors(self, path: str) -> bool:
        """Or may have: a large folder is not searched, since the job may ask on every step."""
        folder = self._folders[path]
        is_large = bool(folder.folders) or len(folder.files) > _MOST_SEARCHED
        return is_large or any(map(protocol.has_tensor_suffix, folder.files))

    def _add(self, path: str, event: FileEvent, stamp: FileStamp | None) -> None:
        parent, _, name = path.rpartition(os.sep)
        files = self._folder(parent or os.sep, event.time, event.updates).files
        if name in files or len(files) < _MOST_IN_FOLDER:
            files[name] = stamp
        self._removed.pop(path, None)

    def _rename(self, event: FileEvent) -> None:
        source = event.path
        target = event.other
        folders = [(path, self._folders[path]) for path in self._tree(source)]
        parent, name = os.path.split(source)
        is_ours = parent in self._folders and name in self._folders[parent].files
        stamp = self._folders[parent].files[name] if is_ours else None
        self._remove(source)
        self._remove(target)  # what replaces it may be a stranger's
        if is_ours:
            self._add(target, event, stamp)
        for path, old in folders:
            new = self._folder(target + path[len(source) :], old.first_time, old.first_updates)
            new.created = old.created
            new.files = old.files
        if is_ours or folders:
            self._removed.pop(target, None)
        self._former_names[target] = source
        if len(self._former_names) > 2 * _MOST_RENAMES:
            self._former_names = dict(list(self._former_names.items())[-_MOST_RENAMES:])

    def _remove(self, path: str) -> None:
        parent, name = os.path.split(path)
        if parent in self._folders:
            self._folders[parent].files.pop(name, None)
            self._folders[parent].folders.discard(name)
        for inner in list(self._tree(path)):
            del self._folders[inner]
        self._removed[path] = None
        if len(self._removed) > 2 * _MOST_REMOVED:
            self._removed = dict.fromkeys(list(self._removed)[-_MOST_REMOVED:])

    def _tree(self, path: str) -> Iterator[str]:
        """This folder and those in it, as far as the job has used them."""
        if path in self._folders:
            yield path
            for name in list(self._folders[path].folders):
                yield from self._tree(os.path.join(path, name))

    def folder(self, path: Path) -> Folder | None:
        return self._folders.get(str(path))

    def made_in(self, folder: Path, since: float) -> list[Path]:
        """Return the folders that the job has created in it since then."""
        made = [p for p, use in self._folders.items() if use.created and use.first_time > since]
        return [Path(path) for path in made if os.path.dirname(path) == str(folder)]

    def wrote(self, path: Path) -> bool:
        folder = self.folder(path.parent)
        return folder is not None and path.name in folder.files

    def owns(self, path: Path) -> bool:
        """Say whether the job wrote the file that is there now, and nobody has replaced it."""
        folder = self.folder(path.parent)
        if folder is None or path.name not in folder.files:
            return False
        stamp = folder.files[path.name]
        return os.path.lexists(path) if stamp is None else stamp == stamp_of_file(path)

    def was_removed_by_job(self, path: Path) -> bool:
        """Itself or with a folder, and it has not been written again."""
        is_removed = any(str(each) in self._removed for each in (path, *path.parents))
        return is_removed and not (self.wrote(path) or self.folder(path))

    def former_name(self, path: Path) -> Path:
        """What the job last renamed to this path, or else the path itself."""
        return Path(self._former_names.get(str(path), path))

    def files_in(self, folder: Path, nested: bool = False) -> list[Path]:
        folders = list(self._tree(str(folder)))[: None if nested else 1]
        return [Path(path, name) for path in folders for name in self._folders[path].files]

    def seal(self, path: Path, stamp: FileStamp) -> None:
        """The write is over. If the file changes with no new entry, somebody else changed it."""
        self._folder(str(path.parent), 0.0, 0, always=True).files[path.name] = stamp

    def note_written(self, path: Path, stamp: FileStamp) -> None:
        """mendrun itself has put one of the job's files here."""
        self._append(FileEvent("copy", 0, 0, 0.0, True, str(path), "{} {}".format(*stamp)))

    def note_put_back(self, path: Path) -> None:
        """A file that the job had removed is there again, with the folders that lead to it."""
        if self.wrote(path) or not path.exists():
            return
        missing = list(takewhile(self.was_removed_by_job, path.parents))
        for folder in reversed(missing):
            self._append(FileEvent("folder", 0, 0, 0.0, True, str(folder)))
        self._append(FileEvent("copy", 0, 0, 0.0, True, str(path)))

    def note_removed(self, folder: Path) -> None:
        """mendrun is done with all of it, so the job's next use of the name is a first one."""
        self._append(FileEvent("remove", 0, 0, 0.0, True, str(folder)))

    def _append(self, event: FileEvent) -> None:
        with suppress(OSError), self.path.open("ab") as file:
            file.write(protocol.encode_file_event(*event))
        self._take_in(event)


def _stamp_in(event: FileEvent) -> FileStamp | None:
    """Only mendrun's own entries have one, since it makes them after the write."""
    if event.pid or not event.other:
        return None
    size, time = event.other.split()
    return int(size), int(time)
