"""Links the monitor's workers to their processes and to their probes' connections."""

import os
import re
import select
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil

from mendrun.job.shell import SHELLS, runs_repeatedly
from mendrun.monitor.workers import Worker, Workers
from mendrun.probe import protocol
from mendrun.probe.protocol import (
    Answering,
    Command,
    Flushed,
    FlushOutput,
    Gone,
    Hello,
    Message,
    Stack,
)
from mendrun.process.channel import Peer, Received
from mendrun.process.launched_job import LaunchedJob
from mendrun.process.tree import send

_MOST_READS = 64  # so that a flood of messages cannot starve the rest of the loop
_FLUSH_SECONDS = 0.1
_STACK_SECONDS = 0.2
_MOST_SCRIPT_BYTES = 2**18


@dataclass
class _Connection:
    """The ways to reach one worker."""

    peer: Peer
    process: psutil.Process | None
    own_logs: dict[Path, int]  # files that a wrapper has sent its output to, with their sizes then
    answerer: Peer | None = None  # the thread that answers while the main one is stuck


class Connections:
    """Reads the probes' messages in the order in which they were sent, and sends commands."""

    def __init__(self, launched: LaunchedJob, workers: Workers) -> None:
        self._launched = launched
        self._workers = workers
        self._of: dict[Worker, _Connection] = {}
        self._by_peer: dict[Peer, Worker] = {}

    def read(self) -> Iterator[tuple[Worker, Message, float]]:
        """Yield each new message with its worker and its time. A Hello makes a new worker."""
        channel = self._launched.channel
        received = self._launched.backlog
        self._launched.backlog = []
        for _ in range(_MOST_READS):
            if not (channel and select.select([channel], [], [], 0)[0]):
                break
            received += channel.messages()
        news: list[tuple[float, Peer | int, Message]] = [
            (r.time, r.peer, r.message) for r in received
        ]
        news += channel.steps() if channel else ()
        for when, source, message in sorted(news, key=lambda entry: entry[0]):
            if isinstance(source, int):
                worker = self._workers.by_pid.get(source)
            else:
                worker = self._sender(Received(source, when, message))
            if worker:
                yield worker, message, when
        if len(self._of) > 2 * len(self._workers.all):
            self._of = {worker: self._of[worker] for worker in self._workers.all}

    def _sender(self, received: Received) -> Worker | None:
        peer = received.peer
        message = received.message
        if isinstance(message, Hello):
            return self._add(peer, message, received.time)
        if isinstance(message, Answering) and (worker := self._workers.by_pid.get(message.pid)):
            self._of[worker].answerer = peer
            self._by_peer[peer] = worker
            worker.can_answer = True
            return None
        worker = (
            self._by_peer.pop(peer, None) if isinstance(message, Gone) else self._by_peer.get(peer)
        )
        if worker not in self._of or isinstance(message, Flushed):
            return None
        return worker if isinstance(message, Stack) or self._of[worker].peer is peer else None

    def _add(self, peer: Peer, hello: Hello, when: float) -> Worker:
        process = None
        parents = []
        with suppress(psutil.Error):
            process = psutil.Process(peer.pid)
            parents = process.parents()
        worker = Worker(hello, when, peer.pid, [parent.pid for parent in parents])
        own = takewhile(lambda parent: parent.pid != self._launched.tree.guard.pid, parents)
        worker.is_in_shell_loop = any(runs_repeatedly(_script_of(p), hello.program) for p in own)
        self._of[worker] = _Connection(peer, process, _output_files(peer.pid))
        self._by_peer[peer] = worker
        self._workers.add(worker)
        return worker

    def was_greeted(self, worker: Worker) -> bool:
        return self._of[worker].peer in self._launched.greeted

    def send(self, worker: Worker, command: Command) -> None:
        connection = self._of[worker]
        is_awaited = isinstance(command, protocol.Orders | protocol.Reply)  # by the main thread
        if peer := connection.peer if is_awaited else connection.answerer:
            peer.send(command)

    def signal(self, workers: list[Worker], number: int) -> None:
        processes = [self._of[worker].process for worker in workers]
        send([process for process in processes if process], number)

    def own_logs(self, workers: list[Worker]) -> dict[Path, int]:
        return {path: size for w in workers for path, size in self._of[w].own_logs.items()}

    def flush_output(self) -> None:
        """Ask for buffered output before the kill, since it may say what went wrong."""
        answerers = [self._of[worker].answerer for worker in self._workers.living]
        peers = [peer for peer in answerers if peer and peer.is_open]
        for peer in peers:
            peer.send(FlushOutput())
        end = time.monotonic() + _FLUSH_SECONDS
        for peer in peers:
            select.select([peer.socket], [], [], max(0, end - time.monotonic()))

    def force_stack(self, worker: Worker) -> Stack:
        """Get the stack of a process that cannot answer: it is stopped, or holds the GIL."""
        for number in (protocol.STACK_SIGNAL, signal.SIGCONT):
            self.signal([worker], number)
        time.sleep(_STACK_SECONDS)
        channel = self._launched.channel
        frames = []
        with suppress(OSError):
            dump = Path(protocol.stack_file(channel.folder if channel else "", worker.hello.pid))
            frames = re.findall(
                r'File "(.*)", line (\d+) (in .*)', dump.read_text(errors="replace")
            )
        return Stack(tuple(f"{path}:{line} {function}" for path, line, function in frames[::-1]))


def _script_of(process: psutil.Process) -> str:
    """Read a shell's script. It is empty for a process that is no shell."""
    with suppress(psutil.Error, OSError, ValueError, StopIteration):
        shell, *args = process.cmdline()
        if os.path.basename(shell) in SHELLS:
            given = next(arg for arg in args if not arg.startswith("-"))
            path = Path(process.cwd(), given)
            if args[0] == "-c" or not path.is_file():  # reading a pipe would take its text away
                return given
            with path.open(errors="replace") as script:
                return script.read(_MOST_SCRIPT_BYTES)
    return ""


def _output_files(pid: int) -> dict[Path, int]:
    files = {}
    for fd in (1, 2):
        with suppress(OSError):
            path = Path(os.readlink(f"/proc/{pid}/fd/{fd}"))
            if path.is_absolute() and path.is_file():
                files[path] = path.stat().st_size
    return files
