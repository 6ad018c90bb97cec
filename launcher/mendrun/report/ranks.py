"""The ranks' rows in a table or a chart. Where not all have room, the outliers are shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median, median_low

from mendrun.record.live import RankRow, Slow, read_live, rows_of

_MOST_CHARTED = 17
Times = tuple[float, float, float]  # of data, compute and wait


@dataclass(frozen=True)
class RankLine:
    """One rank, or the median of those that are left out."""

    label: str
    node: int | None
    step: int
    times: Times | None
    is_slow: bool = False


def rank_lines(
    rows: Sequence[RankRow], slow: int | None, most: int, overall: bool = False
) -> list[RankLine]:
    """At most `most` lines. The slow rank comes first, then those that work the longest."""

    def times(row: RankRow) -> Times | None:
        return row.overall if overall else row.recent

    def line(row: RankRow) -> RankLine:
        return RankLine(str(row.rank), row.node, row.step, times(row), row.rank == slow)

    if len(rows) <= most:
        return list(map(line, rows))
    # Nodes write at different moments, so a rank is behind only by its own node's count.
    furthest: dict[int, int] = {}
    for row in rows:
        furthest[row.node] = max(row.step, furthest.get(row.node, 0))

    def interest(row: RankRow) -> tuple[bool, bool, float]:
        is_behind = row.step < furthest[row.node] - 1
        return row.rank == slow, is_behind, sum((times(row) or ())[:2])

    ordered = sorted(rows, key=interest, reverse=True)
    shown, rest = ordered[: most - 1], ordered[most - 1 :]
    known = [each for each in map(times, rest) if each]
    data, compute, wait = (median(each[n] for each in known) if known else 0.0 for n in range(3))
    step = median_low(row.step for row in rest)
    others = RankLine(f"{len(rest):,} more", None, step, (data, compute, wait) if known else None)
    return [*map(line, shown), others]


@dataclass(frozen=True)
class RankChart:
    """The mean step of each rank in the last attempt, as the page's template draws it."""

    attempt: int
    lines: list[RankLine]
    longest: float
    mean: Times  # over all ranks
    slow: Slow | None


def rank_chart(run: Path) -> RankChart | None:
    statuses = [status for _, status in read_live(run)]
    rows = rows_of(statuses)
    known = [row.overall for row in rows if row.overall and sum(row.overall) > 0]
    if not known:
        return None
    data, compute, wait = (sum(column) / len(known) for column in zip(*known, strict=True))
    lead = statuses[0]
    lines = rank_lines(rows, lead.slow.rank if lead.slow else None, _MOST_CHARTED, overall=True)
    return RankChart(lead.attempt, lines, max(map(sum, known)), (data, compute, wait), lead.slow)
