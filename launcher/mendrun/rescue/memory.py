"""Says how much of the host's memory timed snapshots may take. The job always comes first."""

_SHARE = 4  # they take at most a quarter of what would be free without them
_RESERVE = 2**29


def has_room(size: int, held: int, available: int) -> bool:
    """Say whether one more of this size fits. `available` is what is free beside the `held` bytes.

    The last good one stays until its successor is good, so there must be room for two.
    """
    return max(2 * size, held + size) * _SHARE + _RESERVE <= available + held


def must_give_up(held: int, available: int) -> bool:
    """Say whether the job has grown so much that it may soon lack what they hold."""
    return held > 0 and available < held + _RESERVE // 2
