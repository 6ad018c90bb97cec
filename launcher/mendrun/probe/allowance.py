"""Limits looks that may turn out useless, for a job that gives cause on every step."""

import time


class Allowance:
    """Grants `most` at once, and one more each `refill_seconds`."""

    def __init__(self, most: float = 20.0, refill_seconds: float = 30.0) -> None:
        self._most = most
        self._refill_seconds = refill_seconds
        self.refill()

    def refill(self) -> None:
        self._left = self._most
        self._counted_at = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._most, self._left + (now - self._counted_at) / self._refill_seconds)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True
