"""This node's ranks as a rescue sees them: what each has said, and the commands for them."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mendrun.monitor.workers import Worker, Workers
from mendrun.probe import protocol
from mendrun.probe.protocol import Message, Offered, Rescuable, RescueCommand, Rescued
from mendrun.process.launched_job import LaunchedJob
from mendrun.rescue.leader import Offer
from mendrun.supervisor.attempt.connections import Connections

_MOST_RANDOM_BYTES = 2**20


@dataclass(eq=False)
class RankLoop:
    """One rank's training loop."""

    loop: Rescuable
    random_file: int | None  # held open, since it is removed with the last process
    is_running: bool = True
    has_signal: bool = False  # it has put one off
    waits: bool = False  # to end
    offered: Offered | None = None
    has_begun: bool = False
    rescued: Rescued | None = None


class RescueRanks:
    """The ranks of one attempt that run a framework's loop."""

    def __init__(self, workers: Workers, connections: Connections, launched: LaunchedJob) -> None:
        self._workers, self._connections, self._launched = workers, connections, launched
        self._loops: dict[Worker, RankLoop] = {}
        self._paused: list[Worker] = []
        self.number = 0  # of the rescue that their answers are for
        self.asked_at = 0.0
        self.has_begun = False  # a loop has got past the loading of its checkpoint

    def see(self, worker: Worker, message: Message) -> None:
        rank = self._loops.get(worker)
        match message:
            case Rescuable() if not worker.is_helper:
                self._forget(worker)
                self.has_begun = True
                self._loops[worker] = RankLoop(message, self._open_random_file(message.rank))
            case protocol.LoopEnded(is_gone=True):
                self._forget(worker)
            case protocol.LoopEnded() if rank:
                rank.is_running = False
            case protocol.GotSignal() | protocol.WaitsToEnd() if worker not in self.all:
                self._connections.send(worker, protocol.EndRescue(may_end=True))
            case protocol.GotSignal() if rank:
                rank.has_signal = True
            case protocol.WaitsToEnd() if rank:
                rank.waits = True
            case Offered(self.number) if rank:
                rank.offered = message
            case protocol.BeganRescue(self.number) if rank:
                rank.has_begun = True
            case Rescued(self.number) if rank:
                rank.rescued = message

    def _open_random_file(self, rank: int) -> int | None:
        with suppress(OSError):
            if channel := self._launched.channel:
                return os.open(protocol.random_file(channel.folder, rank), os.O_RDONLY)
        return None

    def _forget(self, worker: Worker) -> None:
        rank = self._loops.pop(worker, None)
        if rank and rank.random_file is not None:
            os.close(rank.random_file)

    @property
    def all(self) -> dict[Worker, RankLoop]:
        ranks = self._workers.ranks if self._loops else []
        return {worker: self._loops[worker] for worker in ranks if worker in self._loops}

    @property
    def living(self) -> dict[Worker, RankLoop]:
        return {worker: rank for worker, rank in self.all.items() if worker.is_alive}

    @property
    def loop(self) -> Rescuable | None:
        """None unless this node's ranks all run one loop, as separate trainings do not."""
        loops = [rank.loop for rank in self.all.values()]
        is_one = len({loop.rank for loop in loops}) == len(loops) == len(self._workers.ranks)
        return loops[0] if loops and is_one else None

    @property
    def has_lost_one(self) -> bool:
        return any(worker.crash or not worker.is_alive for worker in self.all)

    def begin(self, number: int) -> None:
        self.number, self.asked_at = number, 0.0
        for rank in self._loops.values():
            rank.offered, rank.has_begun, rank.rescued = None, False, None

    def ask(self, at_once: bool) -> None:
        self.asked_at = time.monotonic()
        self.send(self.living, protocol.AskOffer(self.number, at_once))

    def offer(self) -> Offer | None:
        """Of those that have answered."""
        able = {r.loop.rank: r.offered for r in self.living.values() if r.offered}
        able = {rank: offered for rank, offered in able.items() if not offered.problem}
        if not (able and (loop := self.loop)):
            return None
        step = max(offered.step for offered in able.values())
        lowest = min(rank for rank, offered in able.items() if offered.step == step)
        are_alike = len({(offered.step, offered.error) for offered in able.values()}) == 1
        return Offer(
            len(able),
            loop.world_size,
            self._workers.bases.get(self._workers.position[0], 0) + step,
            lowest,
            max(offered.step_end for offered in able.values()),
            loop.is_replicated,
            able[lowest].error if are_alike else "",
        )

    def problem(self, answers: Iterable[tuple[RankLoop, Offered | Rescued | None]]) -> str:
        said = ((rank.loop.rank, answer.problem) for rank, answer in answers if answer)
        return next((f"on rank {rank}, {problem}" for rank, problem in said if problem), "")

    def copy_random_states(self, folder: Path) -> None:
        """For the rank that writes alone, which may be on another node."""
        for rank in self.all.values():
            if rank.random_file is not None:
                states = os.pread(rank.random_file, _MOST_RANDOM_BYTES, 0)
                Path(protocol.random_file(str(folder), rank.loop.rank)).write_bytes(states)

    def send(self, workers: Iterable[Worker], command: RescueCommand) -> None:
        for worker in workers:
            self._connections.send(worker, command)

    def pause_launchers(self) -> None:
        """Once a rank has died, a launcher kills the others within 30 s."""
        above = {pid for worker in self.living for pid in worker.ancestors}
        self._paused = [w for w in self._workers.all if w.is_launcher and w.os_pid in above]
        self._connections.signal(self._paused, signal.SIGSTOP)

    def resume_launchers(self) -> None:
        paused, self._paused = self._paused, []
        self._connections.signal(paused, signal.SIGCONT)

    def release(self, waiting_only: bool = False) -> None:
        """Let their signals and exceptions take effect."""
        for worker, rank in self.living.items():
            if rank.has_signal or rank.waits or not waiting_only:
                rank.has_signal = rank.waits = False
                self._connections.send(worker, protocol.EndRescue(may_end=True))

    def close(self) -> None:
        self.resume_launchers()
        for worker in list(self._loops):
            self._forget(worker)
