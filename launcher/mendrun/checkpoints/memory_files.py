"""Keeps the files of a timed snapshot in this process's memory, where they outlive the workers.

Each is a memfd, and its folder has a symbolic link to it. So it takes no room in /dev/shm or on a
disk, and the kernel frees it however mendrun ends.
"""

import os
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mendrun.checkpoints.formats.zip_checksums import add_checksums

_ZEROS = 2**20  # bytes in one write


class MemoryFiles:
    """Has the descriptors, by their links."""

    def __init__(self) -> None:
        self._open: dict[Path, int] = {}
        # Writing over a file is several times quicker than filling a new one.
        self._reusable: set[int] = set()
        self._spare: dict[str, int] = {}
        self._fillers: list[threading.Thread] = []

    def make(self, folder: Path, names: Iterable[str]) -> None:
        """Raises OSError."""
        folder.mkdir(0o700, exist_ok=True)
        for name in names:
            spare = None if self.is_filling else self._spare.pop(name, None)
            descriptor = spare or _new_file(name)
            self._open[folder / name] = descriptor
            self._reusable.add(descriptor)
            (folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")

    def make_spares(self, names: Iterable[str], size: int) -> None:
        """Get the pages for the next files in the background, so that the job's pause need not."""
        for name in set(names) - self._spare.keys():
            self._spare[name] = descriptor = _new_file(name)
            filler = threading.Thread(target=_fill, args=(os.dup(descriptor), size), daemon=True)
            filler.start()
            self._fillers = [*filter(threading.Thread.is_alive, self._fillers), filler]

    @property
    def is_filling(self) -> bool:
        return any(map(threading.Thread.is_alive, self._fillers))

    @property
    def size(self) -> int:
        return _size_of(self._open.values()) + self.spare_size

    @property
    def spare_size(self) -> int:
        return _size_of(self._spare.values())

    def stop_reuse(self) -> None:
        """Let none of the present files be written over, since a resumed job may map them."""
        self._reusable.clear()
        while self._spare:
            os.close(self._spare.popitem()[1])

    def free(self, folder: Path) -> None:
        for link in [link for link in self._open if link.is_relative_to(folder)]:
            link.unlink(missing_ok=True)  # or it would come to name another file
            if self._open[link] in self._reusable and link.name not in self._spare:
                self._spare[link.name] = self._open.pop(link)
            else:
                os.close(self._open.pop(link))

    def move_to_disk(self, folder: Path) -> None:
        """Put a real file, with the same stamp, in each link's place. Raises OSError."""
        for link in [link for link in self._open if link.parent == folder]:
            copy = link.with_name(f".{link.name}")
            shutil.copyfile(link, copy)
            if link.suffix == ".pt":
                add_checksums(copy)
            shutil.copystat(link, copy)
            copy.replace(link)
            os.close(self._open.pop(link))
        for link in filter(Path.is_symlink, list(folder.iterdir())):  # ranks that share a file
            shared = link.resolve()
            link.unlink()
            link.hardlink_to(shared)


def _new_file(name: str) -> int:
    descriptor = os.memfd_create(f"mendrun-{name}")
    os.fchmod(descriptor, 0o600)
    return descriptor


def _fill(descriptor: int, size: int) -> None:
    zeros = bytes(_ZEROS)
    with suppress(OSError):
        for offset in range(0, size, _ZEROS):
            os.pwrite(descriptor, zeros, offset)
    os.close(descriptor)


def _size_of(descriptors: Iterable[int]) -> int:
    return sum(os.fstat(descriptor).st_size for descriptor in descriptors)
