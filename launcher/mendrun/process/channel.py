"""The supervisor's end of the probes' connections."""

import os
import selectors
import socket
import struct
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mendrun.probe import protocol
from mendrun.probe.protocol import Command, Gone, Message

BOOT = Path(protocol.__file__).with_name("boot")
LONGEST_FOLDER = 70  # a socket's path is limited to 108 bytes


@dataclass(eq=False)
class Peer:
    """One probe's connection."""

    socket: socket.socket
    pid: int  # as the kernel knows it, whatever the process says
    unread: bytes = b""

    @property
    def is_open(self) -> bool:
        return self.socket.fileno() >= 0

    def send(self, command: Command) -> None:
        with suppress(OSError):  # it has died, which its connection will show
            self.socket.sendall(protocol.encode(command))


@dataclass(frozen=True)
class Received:
    """A message, with its connection and the time at which it was sent."""

    peer: Peer
    time: float
    message: Message


class Channel:
    """The socket and the FIFO of one launch."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= LONGEST_FOLDER else "/tmp"
        self.folder = tempfile.mkdtemp(prefix="mendrun-", dir=parent)
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(os.path.join(self.folder, protocol.SOCKET))
        self.server.listen(socket.SOMAXCONN)
        os.mkfifo(os.path.join(self.folder, protocol.FIFO))
        self.fifo = os.open(os.path.join(self.folder, protocol.FIFO), os.O_RDWR | os.O_NONBLOCK)
        # The FIFO is left out: steps are read in bulk whenever something else wakes us.
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.server, selectors.EVENT_READ)

    def variables(self, env: dict[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (str(BOOT), env.get("PYTHONPATH"))))
        return {protocol.VARIABLE: self.folder, protocol.BOOT: str(BOOT), "PYTHONPATH": path}

    def note_ending(self) -> None:
        """Tells torchrun's probe that mendrun now limits the time for saving."""
        with suppress(OSError):
            Path(self.folder, protocol.ENDING).touch()

    def fileno(self) -> int:
        """Readable when `messages` has something."""
        return self.selector.fileno()

    def messages(self) -> list[Received]:
        """What has arrived. A connection that has ended gives Gone."""
        found: list[Received] = []
        for key, _ in self.selector.select(0):
            if key.data is None:
                self.accept()
            else:
                found += self.read(key.data)
        return found

    def accept(self) -> None:
        connection, _ = self.server.accept()
        connection.settimeout(5)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        peer = Peer(connection, struct.unpack("3i", credentials)[0])
        self.selector.register(connection, selectors.EVENT_READ, peer)

    def read(self, peer: Peer) -> list[Received]:
        data = b""
        with suppress(OSError):
            data = peer.socket.recv(2**18)
        if not data:
            self.selector.unregister(peer.socket)
            peer.socket.close()
            return [Received(peer, time.time(), Gone(exit_status(peer.pid)))]
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        found = []
        for line in lines:
            with suppress(ValueError):  # cut in two by a signal handler's own message
                found.append(Received(peer, *protocol.decode(line)))
        return found

    def steps(self) -> list[tuple[float, int, Message]]:
        """Each record in the FIFO, with its time and the reporter's own idea of its pid."""
        try:
            data = os.read(self.fifo, 2048 * protocol.STEP_BYTES)
        except BlockingIOError:
            return []
        steps = [(step.time, pid, step) for pid, step in protocol.unpack_steps(data)]
        return [*steps, *protocol.unpack_step_times(data)]

    def close(self) -> None:
        """Probes that lose their connection let the job go on by itself."""
        keys = list((self.selector.get_map() or {}).values())
        for key in keys:
            key.fileobj.close()  # type: ignore[union-attr]
        if keys:
            self.selector.close()
            os.close(self.fifo)


def exit_status(pid: int) -> int | None:
    """How a dying process ends, before its parent has asked. None if the parent was first."""
    with suppress(OSError, ValueError, IndexError):
        status = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[49])
        return os.waitstatus_to_exitcode(status)
    return None
