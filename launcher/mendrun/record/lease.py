"""Shows other machines that a run folder is in use. Many shared filesystems lock on one node only.

The lease is a file that names the holder's kernel, and that the holder touches every few seconds.
"""

import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

EXPIRY_SECONDS = 60.0
_RENEW_SECONDS = 10.0


class Lease:
    """The right to write in one run folder, for a process that has its `flock` too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._released = threading.Event()

    def take(self, by_force: bool) -> bool:
        """False if a mendrun on another machine has it."""
        with suppress(OSError):  # a full disk must not keep a run from its folder
            return self._take(by_force)
        return True

    def _take(self, by_force: bool) -> bool:
        if self._path.exists():
            if not by_force and self.is_held_elsewhere(now=self._time_on_disk()):
                return False
            self._path.unlink(missing_ok=True)
        try:
            with open(
                self._path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                file.write(_boot_id())
        except FileExistsError:
            return False
        threading.Thread(target=self._renew, name="lease", daemon=True).start()
        return True

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            self._path.unlink()

    def is_held_elsewhere(self, now: float) -> bool:
        """On this machine, the lock says it at once."""
        with suppress(OSError):
            is_fresh = now - self._path.stat().st_mtime < EXPIRY_SECONDS
            return is_fresh and self._path.read_bytes() != _boot_id()
        return False

    def is_being_renewed(self) -> bool:
        """Watch a lease of another machine for long enough to see whether its holder is alive."""
        with suppress(OSError):
            if self.is_held_elsewhere(now=self._time_on_disk()):
                first = self._renewed_at()
                end = time.monotonic() + 1.5 * _RENEW_SECONDS
                while self._renewed_at() == first and time.monotonic() < end:
                    time.sleep(_RENEW_SECONDS / 50)
                return self._renewed_at() != first
        return False

    def _renewed_at(self) -> int:
        with self._path.open("rb") as file:  # opening it makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime_ns

    def _time_on_disk(self) -> float:
        """The file server's clock, which may be far from this machine's."""
        os.utime(self._path.parent)
        return self._path.parent.stat().st_mtime

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(OSError):
                os.utime(self._path)


@cache
def _boot_id() -> bytes:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return os.fsencode(os.uname().nodename)
