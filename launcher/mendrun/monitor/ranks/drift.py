"""Compares the checksums of weights that DistributedDataParallel should keep equal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mendrun.probe.protocol import CHECKSUM_DIGITS

Moment = tuple[int, int]
# With no gradient sync at all, the script may yet average its weights, as local SGD does.
UNSYNCED_PATIENCE = 1000
_KEPT_MOMENTS = 32
_MOST_NAMED = 4


@dataclass(frozen=True)
class Checksums:
    """What some ranks of one node had alike at one moment."""

    replica: str
    moment: Moment
    step: int
    checksums: str  # empty if the ranks may differ by design
    was_synced: bool
    ranks: tuple[int, ...]


@dataclass
class _Comparison:
    """What all ranks had at one moment."""

    step: int
    was_synced: bool
    ranks: dict[str, set[int]] = field(default_factory=dict)  # by their checksums

    @property
    def count(self) -> int:
        return sum(map(len, self.ranks.values()))


class _History:
    """The comparisons of one replicated model."""

    def __init__(self) -> None:
        self.comparisons: dict[Moment, _Comparison] = {}
        self.ranks: set[int] = set()
        self.first_apart: _Comparison | None = None  # since the ranks were last equal
        self.equal_at: int | None = None
        self.is_closed = False  # warned about, or different by design

    def see(self, seen: Checksums) -> None:
        self.is_closed |= not seen.checksums
        fresh = _Comparison(seen.step, seen.was_synced)
        comparison = self.comparisons.setdefault(seen.moment, fresh)
        comparison.ranks.setdefault(seen.checksums, set()).update(seen.ranks)
        self.ranks.update(seen.ranks)
        if len(self.comparisons) > _KEPT_MOMENTS:
            del self.comparisons[min(self.comparisons, key=sum)]

    def verdict(self, is_final: bool) -> _Comparison | None:
        """One difference could be a passing one, unless the training ends with it."""
        last = None
        for moment in sorted(self.comparisons, key=sum):
            each = self.comparisons[moment]
            if len(each.ranks) > 1:
                last = each
                if self.first_apart is None or each.step < self.first_apart.step:
                    self.first_apart = each
            elif each.count == len(self.ranks) > 1:
                last, self.equal_at = None, each.step
                if self.first_apart and self.first_apart.step <= each.step:
                    self.first_apart = None
        if last is None or self.first_apart is None:
            return None
        patience = 1 if last.was_synced else UNSYNCED_PATIENCE
        return (
            self.first_apart if is_final or last.step >= self.first_apart.step + patience else None
        )


class DriftJudge:
    """Warns once for each model whose replicas have come apart and stay so."""

    def __init__(self) -> None:
        self._histories: dict[str, _History] = defaultdict(_History)

    def judge(
        self, seen: Iterable[Checksums], names: Mapping[str, Sequence[str]], is_final: bool = False
    ) -> Iterator[str]:
        """`names` has the weights of those models that this node has too."""
        changed = set(self._histories) if is_final else set()
        for checksums in seen:
            self._histories[checksums.replica].see(checksums)
            changed.add(checksums.replica)
        for replica in sorted(changed):
            history = self._histories[replica]
            if not history.is_closed and (apart := history.verdict(is_final)):
                history.is_closed = True
                yield _describe(apart, history.equal_at, names.get(replica, ()))


def _describe(apart: _Comparison, equal_at: int | None, names: Sequence[str]) -> str:
    groups = sorted(apart.ranks.items(), key=lambda group: (-len(group[1]), min(group[1])))
    (usual, most), (odd, fewer) = groups[:2]
    starts = range(0, len(usual), CHECKSUM_DIGITS)
    differing = [
        index
        for index, start in enumerate(starts)
        if usual[start : start + CHECKSUM_DIGITS] != odd[start : start + CHECKSUM_DIGITS]
    ] or [len(starts)]
    first = names[differing[0]] if differing[0] < len(names) else f"number {differing[0] + 1}"
    others = {rank for _, ranks in groups[1:] for rank in ranks}
    text = (
        f"The replicas of the model have drifted apart: after step {apart.step}, the weights of"
        f" {rank_list(others)} differ from those of {rank_list(most)}. The first that differs is"
        f" {first}; {len(differing)} of {len(starts)} do."
    )
    if equal_at is not None:
        text += f" They were equal after step {equal_at}."
    if len(most) == len(fewer):
        text += " With no majority, mendrun cannot tell which are right."
    if not apart.was_synced:
        return f"{text} That step had no gradient sync: look for no_sync(), or a call of .module."
    return (
        f"{text} Look for an update with no gradient sync, code that changes weights on some ranks"
        " only, or faulty hardware."
    )


def rank_list(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    named = [str(rank) for rank in ordered[:_MOST_NAMED]]
    if len(ordered) == 1:
        return f"rank {named[0]}"
    last = f"{len(ordered) - _MOST_NAMED} more" if ordered[_MOST_NAMED:] else named.pop()
    return f"ranks {', '.join(named)} and {last}"
