"""Judges one model's steps: non-finite losses, skipped updates, and a loss out of range."""

import math
from collections import deque
from statistics import median

from mendrun.causes import Cause
from mendrun.checkpoints.save import Baseline
from mendrun.probe.protocol import Step

_OPENING_STEPS = 30  # for these, the first three losses give a rough range
_OPENING_CLIMB = 5  # high losses in a row that make that rough range the range
_BLOCK = 10
# A loss that stays up for this long without doubling has a new range, as in a curriculum.
_NEW_RANGE_STEPS = 1000


class BadRun:
    """The unbroken run of bad steps that one rank is in."""

    def __init__(self) -> None:
        self.since: int | None = None
        self.nonfinite = 0
        self.futile_skips = 0
        self.scale = math.inf
        self.ever_finite = False
        self.ends_on_nan = False  # harmful or not
        self.has_gone_on = False  # from a non-finite loss, so the script does not quit at one

    def see(self, step: Step) -> None:
        self.ends_on_nan = step.loss is not None and not math.isfinite(step.loss)
        # A NaN term with no gradient, as an auxiliary loss can be, does the training no harm.
        nonfinite = self.ends_on_nan and not step.learns
        self.ever_finite |= not nonfinite
        self.has_gone_on |= bool(self.nonfinite) and not nonfinite
        self.nonfinite = self.nonfinite + (1 if step.updated else step.batches) if nonfinite else 0
        # A scaler that is still lowering a large scale is only finding its range.
        searching = 1 < step.scale < self.scale
        self.futile_skips = self.futile_skips + (not searching) if step.skipped else 0
        self.scale = step.scale
        if not (nonfinite or self.futile_skips):
            self.since = None
        elif self.since is None:
            self.since = step.number

    def cause(self, patience: int, ended: bool = False) -> Cause | None:
        """A run that the job ends in has no chance left to pass, so less of it is enough."""
        enough = patience if not ended else max(2, patience // 4 if self.ever_finite else 0)
        has_quit = ended and self.nonfinite and not self.has_gone_on
        if self.nonfinite >= enough or has_quit:
            return "nonfinite"
        return "loss_scale_collapse" if self.futile_skips >= max(enough, patience // 2) else None


class LossRange:
    """The lowest level that the loss has held, and whether it has left it upwards."""

    def __init__(self, baseline: Baseline | None = None) -> None:
        known = baseline or Baseline()
        self.level = known.level  # the median of the best block
        self.limit = known.limit
        self.top = known.top  # the median of the worst block that was in range
        self.first_far = known.far  # what was far above, before any new range
        self.risen_at = known.risen_at  # the first high loss of the climb that it is in
        self.steps_far_above = 0
        self.steps_above_first = 0
        self.latest = math.nan
        self._recent: deque[tuple[int, float]] = deque(maxlen=3)
        self._block: list[float] = []
        self._plateau: tuple[int, float] | None = None
        self._opening: list[float] | None = None if math.isfinite(known.limit) else []
        self._opening_risen_at: int | None = None

    @property
    def since(self) -> int | None:
        """The update that began the climb: a step's loss measures the weights of the one before."""
        risen_at = min(filter(None, (self.risen_at, self._opening_risen_at)), default=None)
        return risen_at and max(1, risen_at - 1)

    @property
    def low(self) -> float:
        return min(self.level, median(self._opening[:3]) if self._opening else math.inf)

    @property
    def far(self) -> float:
        if not math.isfinite(self.limit):
            return math.inf
        return max(self.limit, self.top + 3 * (self.top - self.level), self.level + 1)

    def see(self, step: int, loss: float) -> None:
        self._see_opening(step, loss)
        self._recent.append((step, loss))
        self.latest = sorted(loss for _, loss in self._recent)[(len(self._recent) - 1) // 2]
        self.steps_far_above = self.steps_far_above + 1 if self.latest > self.far else 0
        is_above_first = self.latest > min(self.far, self.first_far)
        self.steps_above_first = self.steps_above_first + 1 if is_above_first else 0
        if self.latest <= self.limit:
            self.risen_at = self._plateau = None
            self._learn(loss)
            return
        self.risen_at = self.risen_at or next(at for at, each in self._recent if each > self.limit)
        if not self._plateau or self.latest - self.level > 2 * (self._plateau[1] - self.level):
            self._plateau = (step, self.latest)
        elif step - self._plateau[0] >= _NEW_RANGE_STEPS:
            self.first_far = min(self.first_far, self.far)
            self.level, self.limit, self._block = math.inf, math.inf, []

    def _see_opening(self, step: int, loss: float) -> None:
        """A run can blow up before its first block is complete, or inside it."""
        if self._opening is None or len(self._opening) >= _OPENING_STEPS:
            self._opening = self._opening_risen_at = None
            return
        self._opening.append(loss)
        first = self._opening[:3]
        level = min(first[0], median(first))
        # From the first loss alone, if the three already climb steeply.
        spread = min(abs(first[0] - first[-1]), abs(first[0] - first[len(first) // 2]))
        limit = level + max(10 * min(spread, abs(level) / 2 + 0.1), abs(level), 0.01)
        risen_at = self._opening_risen_at
        self._opening_risen_at = (risen_at or step) if loss > limit else None
        if risen_at and step - risen_at >= _OPENING_CLIMB and loss <= limit:  # it was only noise
            self.level, self.limit, self._block = math.inf, math.inf, []
        elif risen_at and loss > limit and step - risen_at == _OPENING_CLIMB - 1:
            self.level, self.limit, self.top, self.risen_at = level, limit, level, risen_at

    def _learn(self, loss: float) -> None:
        self._block.append(loss)
        if len(self._block) < _BLOCK:
            return
        block, self._block = sorted(self._block), []
        middle, spread = median(block), block[-2] - block[1]
        self.top = max(self.top, middle)
        if middle <= self.level:
            # Losses can be noisy, near zero or negative, so take the widest of several margins.
            self.level = middle
            self.limit = middle + max(10 * spread, abs(middle), (self.top - middle) / 4, 0.01)
