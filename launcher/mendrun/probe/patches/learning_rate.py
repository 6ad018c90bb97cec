"""Scales the learning rate on the live optimizer."""

from __future__ import annotations

from typing import Any

from ..context import Probe


class RateScale:
    """Scales the rate only during an update, so schedules and checkpoints keep their own."""

    def __init__(self, probe: Probe, factor: float) -> None:
        self.factor = factor
        self.rates: list[tuple[dict[str, Any], Any]] = []
        self.scaled: bool | None = None  # None until an update is made
        probe.events.updating.listen(self.scale)
        probe.events.updated.listen(self.restore)
        probe.events.describe.listen(lambda setup: setup.update(lr_scaled=self.scaled))

    def scale(self, optimizer: Any) -> None:
        self.restore(optimizer)  # a subclass's step may call its parent's
        self.rates = [(g, g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None]
        self.scaled = bool(self.rates)
        for group, rate in self.rates:
            group["lr"] = rate * self.factor

    def restore(self, optimizer: Any) -> None:
        for group, rate in self.rates:
            group["lr"] = rate
        self.rates = []
