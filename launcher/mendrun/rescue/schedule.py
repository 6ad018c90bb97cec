"""How often to save, for `rescue.every: auto`."""

import math

SHORTEST_SECONDS = 30.0
_ASSUMED_SECONDS = 3600.0  # between two failures, until the run has shown more


def best_interval(save_seconds: float, run_seconds: float, failures: int) -> float:
    """Young's interval, at which saving and redone work together cost least."""
    between_failures = (run_seconds + _ASSUMED_SECONDS) / (failures + 1)
    return max(SHORTEST_SECONDS, math.sqrt(2 * save_seconds * between_failures))
