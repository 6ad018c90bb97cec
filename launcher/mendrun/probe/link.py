"""The probe's connection to the supervisor. If it breaks, the job simply goes on unwatched."""

from __future__ import annotations

import _socket
import _thread
import os
import time
from contextlib import suppress

from . import protocol
from .protocol import Command, Message, Reply

PATIENCE = 30.0
_POLL_SECONDS = 0.5


class Link:
    """One process's socket, and its ends of the step FIFO and of the ledger."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.socket: _socket.socket | None = None
        self.is_forked = False  # and has not tried to connect since
        self._fifo: int | None = None
        self._ledger: int | None = None
        # Re-entrant, because a signal handler may save a checkpoint in the middle of a send.
        self._sending = _thread.RLock()
        self._receiving = _thread.RLock()
        self._unread = b""
        self._last_id = 0
        self._last_reply = Reply(0)

    def connect(self) -> bool:
        self.is_forked = False
        try:
            self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
            self.socket.settimeout(PATIENCE)
            self.socket.connect(os.path.join(self.folder, protocol.SOCKET))
        except OSError:
            self.close()
        return self.socket is not None

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
        self.socket = None

    def leave_to_parent(self) -> None:
        """Closes a forked child's copy of the connection, which must end when the parent does."""
        self._sending = _thread.RLock()
        self._receiving = _thread.RLock()
        self._unread = b""
        self.is_forked = True
        self.close()

    def send(self, message: Message) -> None:
        line = protocol.encode([time.time(), message])
        with self._sending:
            try:
                if self.socket is not None:
                    self.socket.settimeout(PATIENCE)
                    self.socket.sendall(line, _socket.MSG_NOSIGNAL)
            except OSError:
                self.close()

    def offer(self, message: Message) -> None:
        """Sends it unless the supervisor is behind, so that a frequent message never blocks."""
        import select

        if self.socket is not None:
            poller = select.poll()
            poller.register(self.socket, select.POLLOUT)
            if poller.poll(0):
                self.send(message)

    def receive(self, timeout: float | None = PATIENCE) -> Command | None:
        try:
            while self.socket is not None and b"\n" not in self._unread:
                self.socket.settimeout(timeout)
                data = self.socket.recv(65536)
                if not data:
                    self.close()
                self._unread += data
        except (_socket.timeout, BlockingIOError):
            return None
        except OSError:
            self.close()
        if self.socket is None:
            return None
        line, _, self._unread = self._unread.partition(b"\n")
        command: Command = protocol.decode(line)
        return command

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def wait_for_reply(self, request: int, timeout: float | None = None) -> Reply | None:
        """Returns the Reply, or None after the timeout.

        Replies come in the order of their requests, so one to an earlier id is passed over.
        """
        end = None if timeout is None else time.monotonic() + timeout
        while self._last_reply.id < request and self.socket is not None:
            left = _POLL_SECONDS if end is None else max(0.0, end - time.monotonic())
            with self._receiving:
                command = self.receive(min(left, _POLL_SECONDS))
                if isinstance(command, Reply):
                    self._last_reply = command
            if command is None and not left:
                break
        return self._last_reply if self._last_reply.id >= request else None

    def send_step(self, record: bytes) -> None:
        # A full FIFO drops the record. Read-write mode rules out SIGPIPE.
        try:
            if self._fifo is None:
                path = os.path.join(self.folder, protocol.FIFO)
                self._fifo = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            os.write(self._fifo, record)
        except OSError:
            pass

    def open_ledger(self, path: str) -> None:
        with suppress(OSError):
            self._ledger = os.open(path, os.O_WRONLY | os.O_APPEND)

    def append_to_ledger(self, entry: bytes) -> None:
        """Appends an entry, or fails in silence.

        An entry that cannot be written leaves its file a stranger's, which is safe.
        """
        try:
            if self._ledger is not None:
                os.write(self._ledger, entry)
        except OSError:
            pass
