"""Finds a rank that is steadily slower than those that do the same work, and holds them up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_low

from mendrun.monitor.paces import Pace, Phase, Split, Spread, Workload

_LEAST_RATIO = 1.2  # of a slow rank's usual time to its peers'
_LEAST_SECONDS = 0.004
_LEAST_SHARE = 0.1  # of the whole step
_CONFIRMING_STEPS = 6
_QUEUED_SHARE = 0.25  # of the delay


@dataclass(frozen=True)
class SlowRank:
    """A rank that the others wait for."""

    rank: int
    phase: Phase
    seconds: float  # that it spends in that phase of a step
    usual: float  # and that its peers do
    delay: float  # of each step
    share: float  # of the job's time that the delay is
    queued: float = 0.0  # seconds of a step in which it had no core, if that explains much
    others: int = 0  # more ranks that are slow


class StragglerJudge:
    """A rank has to stay slow for some more steps before it is named."""

    def __init__(self) -> None:
        self._since: dict[int, int] = {}
        self._named: int | None = None

    def judge(self, paces: Sequence[Pace]) -> SlowRank | None:
        timed = {pace.rank: pace.workload.timed for pace in paces if pace.workload}
        suspects = list(slow_ranks(paces))
        self._since = {s.rank: self._since.get(s.rank, timed[s.rank]) for s in suspects}
        slow = [s for s in suspects if timed[s.rank] >= self._since[s.rank] + _CONFIRMING_STEPS]
        worst = max(slow, key=lambda s: (s.rank == self._named, s.delay), default=None)
        self._named = worst.rank if worst else None
        return worst and replace(worst, others=len(slow) - 1)


@dataclass(frozen=True)
class _Usual:
    """The median of the ranks that have one role. Of two it is the lower."""

    split: Split
    size: float
    busy: Spread
    training: Spread
    queued: float
    cores: frozenset[str]  # those that several of the ranks compete for


def slow_ranks(paces: Iterable[Pace]) -> Iterator[SlowRank]:
    roles: dict[str, list[tuple[int, Split, Workload]]] = defaultdict(list)
    for pace in paces:
        if pace.recent and pace.workload:
            roles[pace.workload.role].append((pace.rank, pace.recent, pace.workload))
    for members in roles.values():
        usual = _usual([split for _, split, _ in members], [work for _, _, work in members])
        yield from filter(None, (_if_slow(*member, usual) for member in members))


def _usual(splits: list[Split], loads: list[Workload]) -> _Usual:
    def spread(spreads: list[Spread]) -> Spread:
        return Spread(*map(median_low, zip(*(vars(s).values() for s in spreads), strict=True)))

    cores = sorted(load.cores for load in loads)
    return _Usual(
        Split(
            median_low(split.data for split in splits),
            median_low(split.compute for split in splits),
            -median_low(-split.wait for split in splits),  # the faster ranks wait longer
        ),
        median_low(load.size for load in loads),
        spread([load.busy for load in loads]),
        spread([load.training for load in loads]),
        median_low(load.queued for load in loads),
        frozenset(one for one, following in pairwise(cores) if one == following),
    )


def _if_slow(rank: int, split: Split, load: Workload, usual: _Usual) -> SlowRank | None:
    own, peers = (load.training, usual.training) if load.reports else (load.busy, usual.busy)
    # A larger batch may take longer, and with attention by the square of its size.
    scale = max(1.0, load.size / usual.size) ** 2
    # Among ranks that share their cores, it is luck which of them has to wait for one.
    luck = load.queued if load.cores in usual.cores else 0.0
    delay = own.middle - luck - peers.middle * scale
    least = max(_LEAST_SECONDS, _LEAST_SHARE * split.total, (_LEAST_RATIO - 1) * peers.middle)
    is_steady = own.low - luck > peers.high * scale
    if delay < least or not is_steady or usual.split.wait - split.wait < delay / 2:
        return None
    in_data = split.data - usual.split.data > split.compute - usual.split.compute
    return SlowRank(
        rank,
        "data" if in_data else "compute",
        split.data if in_data else split.compute,
        usual.split.data if in_data else usual.split.compute,
        delay,
        min(1.0, delay / split.total),
        load.queued if load.queued - usual.queued > _QUEUED_SHARE * delay else 0.0,
    )


def describe_slow(slow: SlowRank, node: str, evidence: Sequence[str]) -> str:
    doing = "getting its data" if slow.phase == "data" else "in compute"
    sentences = [
        f"{slow_prefix(slow.rank)}{node}, is slow: it spends {_ms(slow.seconds)} of each step"
        f" {doing}, and its peers {_ms(slow.usual)}. They wait for it, which costs the job about"
        f" {slow.share:.0%} of its time."
    ]
    if slow.others:
        sentences += [f"{slow.others} more {'ranks are' if slow.others > 1 else 'rank is'} slow."]
    if slow.queued:
        sentences += [f"Its CPU is busy: it waits {_ms(slow.queued)} of each step for a core."]
    if evidence:
        sentences += [f"On its node, {'; '.join(evidence)}."]
    return " ".join(sentences)


def slow_prefix(rank: int) -> str:
    """How the warning about this rank begins."""
    return f"Rank {rank}, on "


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"
