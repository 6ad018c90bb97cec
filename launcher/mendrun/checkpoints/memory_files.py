"""Keeps the files of a timed snapshot in this process's memory, where they outlive the workers.

Each is a memfd, and its folder has a symbolic link to it. So it takes no room in /dev/shm or on a
disk, and the kernel frees it however mendrun ends.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


class MemoryFiles:
    """Has the descriptors, by their links."""

    def __init__(self) -> None:
        self._open: dict[Path, int] = {}

    def make(self, folder: Path, names: Iterable[str]) -> None:
        """Raises OSError."""
        folder.mkdir(0o700, exist_ok=True)
        for name in names:
            self._open[folder / name] = descriptor = os.memfd_create(f"mendrun-{name}")
            os.fchmod(descriptor, 0o600)
            (folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")

    def names_in(self, folder: Path) -> list[str]:
        return [link.name for link in self._open if link.parent == folder]

    @property
    def size(self) -> int:
        return sum(os.fstat(descriptor).st_size for descriptor in self._open.values())

    def free(self, folder: Path) -> None:
        for link in [link for link in self._open if link.is_relative_to(folder)]:
            link.unlink(missing_ok=True)  # or it would come to name another file
            os.close(self._open.pop(link))

    def move_to_disk(self, folder: Path) -> None:
        """Put a real file, with the same stamp, in each link's place. Raises OSError."""
        for link in [link for link in self._open if link.parent == folder]:
            copy = link.with_name(f".{link.name}")
            shutil.copy2(link, copy)
            copy.replace(link)
            os.close(self._open.pop(link))
