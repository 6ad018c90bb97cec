"""Chooses among the runs of one command, such as those of a sweep whose seed is in a variable."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mendrun.record.variables import marks_of


@dataclass(frozen=True)
class EarlierRun:
    """What tells a run from others with the same command."""

    marks: frozenset[bytes]
    began: float
    written: float
    is_unfinished: bool

    @classmethod
    def read(cls, variables: Path, summary: Path, is_unfinished: bool) -> "EarlierRun":
        marks: frozenset[bytes] = frozenset()
        began = 0.0
        written = 0.0
        with suppress(OSError):
            began = written = summary.stat().st_mtime
            marks = frozenset(variables.read_bytes().split())
            began = variables.stat().st_mtime
        return cls(marks, began, written, is_unfinished)


def continued_first(runs: Sequence[EarlierRun], env: Mapping[str, str]) -> list[int]:
    """Order the indices of the runs that may be continued: most variables in common, then last.

    A run is left to its own rerun if another that ran beside or after it fits better in every way.
    """
    own = frozenset(marks_of(env).split())

    def is_outdone(run: EarlierRun) -> bool:
        return any(own & run.marks < own & each.marks for each in runs if each.written >= run.began)

    fitting = [n for n, run in enumerate(runs) if run.is_unfinished and not is_outdone(run)]
    return sorted(fitting, key=lambda n: (len(own & runs[n].marks), n), reverse=True)
