"""Keeps what each of this node's ranks has said about its training loop and about a rescue."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mendrun.monitor.workers import Worker, Workers
from mendrun.probe import protocol
from mendrun.probe.protocol import EndRescue, Message, Offered, Rescuable, RescueCommand, Rescued
from mendrun.rescue.messages import Offer


@dataclass(eq=False)
class RankLoop:
    """Holds what is known of one rank's training loop."""

    loop: Rescuable
    is_running: bool = True
    takes_snapshots: bool = False
    snapshot_size: int = 0  # roughly
    has_signal: bool = False  # it has put one off
    waits: bool = False  # to end
    # Its answers to the present order.
    offered: Offered | None = None
    has_begun: bool = False
    rescued: Rescued | None = None


class RescueRanks:
    """Follows the ranks of one attempt whose loop can be made to save."""

    def __init__(self, workers: Workers, send: Callable[[Worker, RescueCommand], None]) -> None:
        self._workers = workers
        self._send = send
        self._loops: dict[Worker, RankLoop] = {}
        self.number = 0  # of the order that their answers are for
        self.has_begun = False  # a loop has got past the loading of its checkpoint
        self._obstacles: dict[Worker, str] = {}
        self.mid_step_obstacle = ""
        self.timed_obstacle = ""  # to snapshots of a framework's loop
        self.followed: protocol.FollowsSnapshot | None = None  # the last such message

    def see(self, worker: Worker, message: Message) -> None:
        rank = self._loops.get(worker)
        match message:
            case Rescuable() if not worker.is_helper:
                self.has_begun = True
                self._obstacles.pop(worker, None)
                self._loops[worker] = RankLoop(
                    message, takes_snapshots=bool(message.snapshots_of), snapshot_size=message.size
                )
            case protocol.NoSnapshots(only_in_mid_step=True) if not worker.is_helper:
                self.mid_step_obstacle = message.obstacle
            case protocol.NoSnapshots() if not worker.is_helper:
                self._obstacles[worker] = message.obstacle
            case protocol.TakesSnapshots() if rank:
                rank.takes_snapshots = message.is_ready
                rank.snapshot_size = message.size
                self.timed_obstacle = message.obstacle
            case protocol.FollowsSnapshot():
                self.followed = message
            case protocol.LoopEnded(is_gone=True):
                self._loops.pop(worker, None)
            case protocol.LoopEnded() if rank:
                rank.is_running = False
            case protocol.GotSignal() | protocol.WaitsToEnd() if worker not in self.all:
                self._send(worker, EndRescue(may_end=True))
            case protocol.GotSignal() if rank:
                rank.has_signal = True
            case protocol.WaitsToEnd() if rank:
                rank.waits = True
            case Offered(self.number) if rank:
                rank.offered = message
            case protocol.BeganRescue(self.number) if rank:
                rank.has_begun = True
            # A rank that has saved answers again if its loop ends before the order is over.
            case Rescued(self.number) if rank and not rank.rescued:
                rank.rescued = message

    @property
    def obstacle(self) -> str:
        """Say what stands in the way of snapshots, as the first rank has named it."""
        return next(iter(self._obstacles.values()), "")

    @property
    def all(self) -> dict[Worker, RankLoop]:
        ranks = self._workers.ranks if self._loops else []
        return {worker: self._loops[worker] for worker in ranks if worker in self._loops}

    @property
    def living(self) -> dict[Worker, RankLoop]:
        return {worker: rank for worker, rank in self.all.items() if worker.is_alive}

    @property
    def loop(self) -> Rescuable | None:
        """Return the loop that all of this node's ranks run. Separate trainings have none."""
        loops = [rank.loop for rank in self.all.values()]
        is_one = len({loop.rank for loop in loops}) == len(loops) == len(self._workers.ranks)
        return loops[0] if loops and is_one else None

    @property
    def is_replicated(self) -> bool:
        loop = self.loop
        return loop is not None and loop.is_replicated

    @property
    def are_training(self) -> bool:
        ranks = self.living.values()
        return bool(ranks) and all(rank.is_running for rank in ranks)

    @property
    def take_snapshots(self) -> bool:
        return all(rank.takes_snapshots for rank in self.all.values())

    @property
    def snapshot_size(self) -> int:
        return sum(rank.snapshot_size for rank in self.all.values())

    @property
    def have_stepped(self) -> bool:
        return any(worker.step for worker in self.all)

    @property
    def has_lost_one(self) -> bool:
        return any(worker.crash or not worker.is_alive for worker in self.all)

    @property
    def has_exception(self) -> bool:
        """Say whether a rank waits with an exception, and none has died without one."""
        ranks = self.all
        return all(w.is_alive for w in ranks) and any(rank.waits for rank in ranks.values())

    def begin(self, number: int) -> None:
        """Forget their answers, and from now on take only those to the order of this number."""
        self.number = number
        for rank in self._loops.values():
            rank.offered = None
            rank.has_begun = False
            rank.rescued = None

    def offer(self) -> Offer | None:
        """Make one offer of the answers that have come so far."""
        able = {r.loop.rank: r.offered for r in self.living.values() if r.offered}
        able = {rank: offered for rank, offered in able.items() if not offered.problem}
        if not (able and (loop := self.loop)):
            return None
        step = max(offered.step for offered in able.values())
        lowest = min(rank for rank, offered in able.items() if offered.step == step)
        are_alike = len({(offered.step, offered.error) for offered in able.values()}) == 1
        return Offer(
            ranks=len(able),
            world_size=loop.world_size,
            step=self._workers.bases.get(self._workers.position[0], 0) + step,
            rank=lowest,
            step_end=max(offered.step_end for offered in able.values()),
            is_replicated=loop.is_replicated,
            error=able[lowest].error if are_alike else "",
        )

    def send(self, workers: Iterable[Worker], command: RescueCommand) -> None:
        for worker in workers:
            self._send(worker, command)

    def release(self, waiting_only: bool) -> None:
        """Let their signals and exceptions take effect."""
        for worker, rank in self.living.items():
            if rank.has_signal or rank.waits or not waiting_only:
                rank.has_signal = False
                rank.waits = False
                self._send(worker, EndRescue(may_end=True))

    def forget_all(self) -> None:
        self._loops.clear()


def first_problem(answers: Iterable[tuple[RankLoop, Offered | Rescued | None]]) -> str:
    said = ((rank.loop.rank, answer.problem) for rank, answer in answers if answer)
    return next((f"on rank {rank}, {problem}" for rank, problem in said if problem), "")
