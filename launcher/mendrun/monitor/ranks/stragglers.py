"""Finds a rank that is steadily slower than those that do the same work, and holds them up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import TypeVar

from mendrun.monitor.ranks.paces import CoreUse, Pace, Phase, Split, Spread, Workload

_LEAST_RATIO = 1.15  # of a slow rank's usual time to its peers'
_LEAST_SECONDS = 0.004
_LEAST_SHARE = 0.1  # of the whole step
_CONFIRMING_STEPS = 6
# A virtual machine's cores can differ in speed by up to this ratio, for some seconds at a time.
_CORE_RATIO, _CORE_SECONDS = 2.0, 10.0
_QUEUED_SHARE = 0.25  # of the delay

_Seconds = TypeVar("_Seconds", Spread, CoreUse)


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
    confirming_steps: int = _CONFIRMING_STEPS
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
        slow = [s for s in suspects if timed[s.rank] >= self._since[s.rank] + s.confirming_steps]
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
    step: CoreUse
    fetch: CoreUse
    # For each set of cores, the least that a rank on them is queued: in a step, and for a batch.
    least_queued: dict[str, tuple[float, float]]


def slow_ranks(paces: Iterable[Pace]) -> Iterator[SlowRank]:
    roles: dict[str, list[tuple[int, Split, Workload]]] = defaultdict(list)
    for pace in paces:
        if pace.recent and pace.workload:
            roles[pace.workload.role].append((pace.rank, pace.recent, pace.workload))
    for members in roles.values():
        usual = _usual([split for _, split, _ in members], [work for _, _, work in members])
        yield from filter(None, (_if_slow(*member, usual) for member in members))


def _usual(splits: list[Split], loads: list[Workload]) -> _Usual:
    least_queued: dict[str, tuple[float, float]] = {}
    for load in loads:
        own = load.step.queued, (load.fetch or CoreUse()).queued
        step, fetch = least_queued.get(load.cores, own)
        least_queued[load.cores] = min(step, own[0]), min(fetch, own[1])
    return _Usual(
        Split(
            median_low(split.data for split in splits),
            median_low(split.compute for split in splits),
            -median_low(-split.wait for split in splits),  # the faster ranks wait longer
        ),
        median_low(load.size for load in loads),
        _medians([load.busy for load in loads]),
        _medians([load.training for load in loads]),
        _medians([load.step for load in loads]),
        _medians([load.fetch or CoreUse() for load in loads]),
        least_queued,
    )


def _medians(values: list[_Seconds]) -> _Seconds:
    columns = zip(*(vars(value).values() for value in values), strict=True)
    return type(values[0])(*map(median_low, columns))


def _if_slow(rank: int, split: Split, load: Workload, usual: _Usual) -> SlowRank | None:
    own, peers = (load.training, usual.training) if load.reports else (load.busy, usual.busy)
    # A larger batch may take longer, and with attention by the square of its size.
    scale = max(1.0, load.size / usual.size) ** 2
    # Among ranks that share their cores, it is luck which of them has to wait for one.
    least_queued, least_for_fetch = usual.least_queued[load.cores]
    luck = load.step.queued - least_queued
    delay = own.middle - luck - peers.middle * scale
    least = max(_LEAST_SECONDS, _LEAST_SHARE * split.total, (_LEAST_RATIO - 1) * peers.middle)
    is_steady = own.low - luck > peers.high * scale
    if delay < least or not is_steady or usual.split.wait - split.wait < delay / 2:
        return None
    in_data = split.data - usual.split.data > split.compute - usual.split.compute
    may_be_core = _may_be_core(load.step, usual.step, delay, peers.middle)
    if in_data and (fetch := load.fetch):
        # With its workers as fast as the others', the job would still wait for those.
        seconds = fetch.seconds - (fetch.queued - least_for_fetch)
        longer = seconds - usual.fetch.seconds * scale
        if not usual.fetch.seconds or longer < (_LEAST_RATIO - 1) * usual.fetch.seconds:
            return None
        delay = min(delay, split.total * longer / seconds)
        may_be_core = _may_be_core(fetch, usual.fetch, longer, usual.fetch.seconds)
    return SlowRank(
        rank,
        "data" if in_data else "compute",
        split.data if in_data else split.compute,
        usual.split.data if in_data else usual.split.compute,
        delay,
        min(1.0, delay / split.total),
        load.step.queued if least_queued - usual.step.queued > _QUEUED_SHARE * delay else 0.0,
        max(_CONFIRMING_STEPS, round(_CORE_SECONDS / split.total) * may_be_core),
    )


def _may_be_core(own: CoreUse, usual: CoreUse, delay: float, usual_seconds: float) -> bool:
    """Whether a core that is slow for the moment would explain the delay."""
    return own.running - usual.running > delay / 2 and delay < (_CORE_RATIO - 1) * usual_seconds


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
