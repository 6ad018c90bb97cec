"""Gives each launch the input that the first one had: standard input, and files such as <(...).

A file is read from the same offset again. A pipe whose writer had finished is copied, without
taking anything out of it. A pipe that is still being written is only watched.
"""

import ctypes
import fcntl
import os
import re
import select
import socket
import stat
import threading
from contextlib import suppress

from mendrun.job.launchers import Launch
from mendrun.job.launchers.python import PYTHON
from mendrun.job.shell import SHELLS

_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
_WRITER_SECONDS = 1.0  # for a pipe that the command is known to read
_MOST_PEEKED = 2**20
_IN_ACCESS = 1


class JobInputs:
    """The open files that the job inherits from mendrun, and may read."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._pipes: list[_Pipe] = []

    def remember(self, launch: Launch) -> None:
        """Note what each input holds, before anything has read it."""
        named = {int(fd) for word in launch.command for fd in _DESCRIPTOR_PATH.findall(word)}
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # the listing's own descriptor is closed by now
                if _is_input(fd):
                    self._remember(fd, launch, is_named=fd in named)

    def _remember(self, fd: int, launch: Launch, is_named: bool) -> None:
        mode = os.fstat(fd).st_mode
        if stat.S_ISREG(mode):
            self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
        # Other pipes, such as make's job tokens, are not the job's input.
        elif (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)) and (fd == 0 or is_named):
            if fd == _python_source(launch):
                self._pipes.append(_Pipe(fd, _read_to_end(fd)))
            else:
                is_read = is_named or _is_shell_on_stdin(launch)
                self._pipes.append(_Pipe(fd, wait=_WRITER_SECONDS if is_read else 0))

    @property
    def were_read(self) -> bool:
        """Whether a launch that was started earlier would find its input changed."""
        return bool(self._moved_files()) or any(pipe.was_read() for pipe in self._pipes)

    def _moved_files(self) -> list[int]:
        return [fd for fd, first in self._offsets.items() if os.lseek(fd, 0, os.SEEK_CUR) != first]

    def why_lost(self) -> str | None:
        """Give the cause and the cure, if another launch cannot have the same input."""
        for pipe in self._pipes:
            if pipe.was_read() and not pipe.is_whole:
                name = f"/dev/fd/{pipe.fd}" if pipe.fd else "standard input"
                return (
                    f"The job is not restarted: it has read from {name}, a pipe whose contents"
                    " cannot be given to it again. Write them to a file, and name that file in"
                    " the command or redirect it with <."
                )
        return None

    def rewind(self) -> None:
        """Put the inputs back as the first launch found them."""
        for fd in self._moved_files():
            with suppress(OSError):  # the caller shares the offset, and may be reading too
                _put_in_place(os.open(f"/proc/self/fd/{fd}", os.O_RDONLY), fd)
            os.lseek(fd, self._offsets[fd], os.SEEK_SET)
        for pipe in self._pipes:
            if pipe.is_whole and pipe.was_read():
                pipe.refill()


class _Pipe:
    """A pipe or a socket, with what it held at first."""

    def __init__(self, fd: int, taken: bytes | None = None, wait: float = 0) -> None:
        self.fd = fd
        self.is_whole = taken is not None or _has_no_writer(fd, wait)
        self._first = _peek(fd) if taken is None else taken
        self._is_used = taken is not None
        self._reads = None if self.is_whole else _watch_reads(fd)

    def was_read(self) -> bool:
        if not self._is_used:
            is_seen = self._take_reads()
            now = _peek(self.fd)
            self._take_reads()  # the peek counts as one
            is_changed = is_seen or not now.startswith(self._first)
            self._is_used = is_changed and not self._repeats_one_line(now)
        return self._is_used

    def _repeats_one_line(self, now: bytes) -> bool:
        """Whether it is like the output of `yes`, which is the same wherever one starts."""
        lines = set(self._first.split(b"\n")[:-1])
        is_endless = not self.is_whole and len(self._first) >= select.PIPE_BUF
        return is_endless and len(lines) == 1 and set(now.split(b"\n")[:-1]) == lines

    def _take_reads(self) -> bool:
        with suppress(BlockingIOError):
            return self._reads is not None and bool(os.read(self._reads, 4096))
        return False

    def refill(self) -> None:
        """Put a new pipe in its place. A file would show through, as in Python's sys.path."""
        reading, writing = os.pipe()
        _put_in_place(reading, self.fd)
        threading.Thread(target=_feed, args=(writing, self._first), daemon=True).start()


def _put_in_place(new: int, fd: int) -> None:
    os.dup2(new, fd)
    os.close(new)


def _is_input(fd: int) -> bool:
    is_read_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    if fd == 0 and stat.S_ISREG(os.fstat(fd).st_mode):  # seeking must not move its output
        return is_read_only or not any(os.path.sameopenfile(fd, out) for out in (1, 2))
    return fd == 0 or (is_read_only and os.get_inheritable(fd))


def _python_source(launch: Launch) -> int | None:
    """Find the descriptor that Python reads to its end before it runs anything."""
    has_other_source = any(re.match(r"-[A-Za-z]*[ciVh]|--[hv]", flag) for flag in launch.flags)
    if launch.launcher is not PYTHON or has_other_source:
        return None
    if launch.program in (None, "-", "/dev/stdin"):
        return 0
    named = _DESCRIPTOR_PATH.fullmatch(launch.program or "")
    return int(named[1]) if named else None


def _is_shell_on_stdin(launch: Launch) -> bool:
    shell, *words = launch.command
    has_script = any(not word.startswith("-") and word != "/dev/stdin" for word in words)
    return os.path.basename(shell) in SHELLS and ("-s" in words or not has_script)


def _read_to_end(fd: int) -> bytes:
    chunks = []
    while select.select([fd], [], []) and (chunk := os.read(fd, _MOST_PEEKED)):
        chunks.append(chunk)
    return b"".join(chunks)


def _has_no_writer(fd: int, wait: float) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLHUP | select.POLLRDHUP)
    return bool(poll.poll(wait * 1000))


def _peek(fd: int) -> bytes:
    """Return what is waiting to be read, and leave it there."""
    if stat.S_ISSOCK(os.fstat(fd).st_mode):
        with suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
            return connection.recv(_MOST_PEEKED, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        return b""
    reading, writing = os.pipe()
    try:
        with suppress(OSError):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))
        most = ctypes.c_size_t(_MOST_PEEKED)
        size = ctypes.CDLL(None).tee(fd, writing, most, os.SPLICE_F_NONBLOCK)
        return os.read(reading, size) if size > 0 else b""
    finally:
        os.close(reading)
        os.close(writing)


def _watch_reads(fd: int) -> int | None:
    """Return an inotify descriptor, which also shows reads of what is written later."""
    libc = ctypes.CDLL(None)
    watcher: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if watcher < 0:
        return None
    libc.inotify_add_watch(watcher, f"/proc/self/fd/{fd}".encode(), _IN_ACCESS)
    return watcher


def _feed(fd: int, data: bytes) -> None:
    with suppress(OSError), open(fd, "wb") as pipe:
        pipe.write(data)
