"""Sums up the timed steps of each rank."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from mendrun.monitor.workers import Worker, number
from mendrun.probe.protocol import FetchTime, Peers, StepTime

Phase = Literal["data", "compute"]
WINDOW = 24  # timed steps
# A loader's workers deliver in bursts, so its time is judged as the mean of this many steps.
_BURST = 8
_WARM_UP = 2
_KEPT_FETCHES = 8
_DIGITS = 6


@dataclass(frozen=True)
class Split:
    """Seconds of one step."""

    data: float = 0.0
    compute: float = 0.0
    wait: float = 0.0

    @property
    def total(self) -> float:
        return self.data + self.compute + self.wait


@dataclass(frozen=True)
class Spread:
    """The quartiles of some seconds."""

    low: float
    middle: float
    high: float


@dataclass(frozen=True)
class CoreUse:
    """The median seconds of a step or a batch: in all, waiting for a core, and on one."""

    seconds: float = 0.0
    queued: float = 0.0
    running: float = 0.0


@dataclass(frozen=True)
class Workload:
    """What a rank is compared by, once it has a full window of timed steps."""

    role: str  # ranks with the same one do the same work
    cores: str  # ranks with the same ones compete for them
    size: float  # of what it loads and computes on
    busy: Spread  # all but its waiting
    training: Spread  # only its loader, and its forward and backward passes
    step: CoreUse
    fetch: CoreUse | None  # of its loader's workers, if it has any; all 0 if they are not seen
    reports: bool  # scripts give this rank their logging and saving
    timed: int  # its steps so far


@dataclass(frozen=True)
class Pace:
    """How one rank's recent steps went."""

    rank: int
    step: int
    recent: Split | None = None
    overall: Split | None = None  # in the whole attempt
    workload: Workload | None = None


class PaceMeter:
    """The last timed steps of one rank."""

    def __init__(self) -> None:
        self.peers = Peers()
        self._times: deque[StepTime] = deque(maxlen=WINDOW)
        self.fetches: deque[FetchTime] = deque(maxlen=_KEPT_FETCHES)
        self._count = 0
        self._has_loader = False
        self._sums = [0.0] * 4  # of the steps, their loading, their leading and their waiting

    def see(self, time: StepTime) -> None:
        self._count += 1
        self._has_loader |= time.loading > 0
        self._times.append(time)
        for index, seconds in enumerate((time.seconds, time.loading, time.leading, time.waiting)):
            self._sums[index] += seconds

    def pace(self, worker: Worker, step: int, has_neighbours: bool) -> Pace:
        rank, times = worker.rank or 0, self._times
        if not times:
            return Pace(rank, step)
        sums = [sum(column) for column in zip(*times, strict=True)]
        recent = self._split(*(sums[index] / len(times) for index in (0, 1, 2, 4)))
        overall = self._split(*(seconds / self._count for seconds in self._sums))
        is_first_of_node = has_neighbours and number(worker.env.get("LOCAL_RANK")) == 0
        workload = self._workload(worker, reports=rank == 0 or is_first_of_node)
        return Pace(rank, step, recent, overall, workload)

    def _split(self, seconds: float, loading: float, leading: float, waiting: float) -> Split:
        """A loop with no DataLoader gets its data between one step and the next."""
        data = loading if self._has_loader else leading
        parts = (data, max(0.0, seconds - data - waiting), waiting)
        return Split(*(round(part, _DIGITS) for part in parts))

    def _workload(self, worker: Worker, reports: bool) -> Workload | None:
        """None where it is not known who does the same work, or how much there is."""
        times, peers = list(self._times), self.peers
        shapes = worker.main.first_update.shapes if worker.main and not peers.is_stage else ""
        size = fmean(time.size for time in times)
        if self._count < WINDOW + _WARM_UP or not size or not (peers.group or shapes):
            return None
        bursts = [times[first : first + _BURST] for first in range(0, WINDOW, _BURST)]
        loading = [mean for b in bursts for mean in [fmean(t.loading for t in b)] * _BURST]
        steps = list(zip(times, loading, strict=True))
        return Workload(
            f"{peers.group or shapes}{'+loader' * any(loading)}",
            peers.cores,
            round(size, 1),
            _spread([t.seconds - t.waiting - t.loading + loaded for t, loaded in steps]),
            _spread([t.passes + loaded for t, loaded in steps]),
            _core_use(times),
            _core_use(self.fetches) if peers.has_workers else None,
            reports,
            self._count,
        )


def _spread(values: Sequence[float]) -> Spread:
    ordered = sorted(values)
    return Spread(*(round(ordered[len(ordered) * n // 4], _DIGITS) for n in (1, 2, 3)))


def _core_use(times: Sequence[StepTime | FetchTime]) -> CoreUse:
    columns = zip(*((time.seconds, time.queued, time.running) for time in times), strict=True)
    return CoreUse(*(round(median(column), _DIGITS) for column in columns))
