"""Says when a timed save is due."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean
from typing import Literal

SHORTEST_SECONDS = 30.0
_FIRST_AFTER_FAILURE = 5.0
_SHORTEST_IN_MEMORY = 1.0
_PAUSES_APART = 125  # so that saves which nobody asked for take under 1% of the job's time
_AVERAGED = 4  # so that one slow save does not leave a long time without any
_ASSUMED_SECONDS = 3600.0  # between two failures, until the run has shown more


def best_interval(save_seconds: float, run_seconds: float, failures: int) -> float:
    between_failures = (run_seconds + _ASSUMED_SECONDS) / (failures + 1)
    return max(SHORTEST_SECONDS, _youngs_interval(save_seconds, between_failures))


def memory_interval(
    save_seconds: float, run_seconds: float, failures: int, is_first: bool
) -> float:
    """Return the interval of saves in memory. Once the run has failed, its own rate counts.

    The first comes late, so that a short job never pays for one.
    """
    between_failures = run_seconds / failures if failures else run_seconds + _ASSUMED_SECONDS
    first = _FIRST_AFTER_FAILURE if failures else SHORTEST_SECONDS
    return max(
        first if is_first else _SHORTEST_IN_MEMORY,
        _youngs_interval(save_seconds, between_failures),
        _PAUSES_APART * save_seconds,
    )


def _youngs_interval(save_seconds: float, between_failures: float) -> float:
    """Return the interval at which saving and redone work together cost least."""
    return math.sqrt(2 * save_seconds * between_failures)


class Schedule:
    """Counts the time since the last save, whether that was a rescue or the job's own.

    With no `every`, it is the schedule of the saves in memory.
    """

    def __init__(self, every: float | Literal["auto"] | None) -> None:
        self._every = every
        self._saved_at: float | None = None
        self._costs: deque[float] = deque(maxlen=_AVERAGED)
        self.guessed_cost = 0.0  # counts until a save has shown one

    @property
    def has_saved(self) -> bool:
        return bool(self._costs)

    def start(self, now: float) -> None:
        """Start the clock, if no save has yet."""
        if self._saved_at is None:
            self._saved_at = now

    def restart(self, now: float) -> None:
        self._saved_at = now

    def note_cost(self, seconds: float) -> None:
        self._costs.append(seconds)

    def count_failures(self, steps_lost: Iterable[int]) -> int:
        """In memory, count only those that cost steps: more saves gain nothing at the others."""
        return sum(self._every is not None or lost > 1 for lost in steps_lost)

    def elapsed_interval(self, now: float, run_seconds: float, failures: int) -> float | None:
        """Return the interval if it has passed, and else None."""
        if self._saved_at is None:
            return None
        cost = fmean(self._costs or [self.guessed_cost])
        if self._every is None:
            seconds = memory_interval(cost, run_seconds, failures, not self.has_saved)
        elif self._every == "auto":
            seconds = best_interval(cost, run_seconds, failures)
        else:
            seconds = float(self._every)
        return seconds if now >= self._saved_at + seconds else None
