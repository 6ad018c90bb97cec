"""Sets up the following of loops. It imports that code only in a job that may need it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...context import Probe
from ...training.models import Models
from ...training.steps import Steps
from ...training.trail import TrailRecorder

if TYPE_CHECKING:
    from .frameworks.hooks import FrameworkSnapshots
    from .heads import Observers
    from .plain_hooks import PlainLoopHooks
    from .resume import SnapshotResume


class Snapshots:
    """Has the hooks for hand-written loops, and those for a framework's."""

    def __init__(self, probe: Probe, models: Models, steps: Steps, trail: TrailRecorder) -> None:
        self._probe = probe
        self._parts = (probe, models, steps, trail)
        self._started: tuple[Observers, PlainLoopHooks] | None = None
        self._frameworks: FrameworkSnapshots | None = None
        self._resume: SnapshotResume | None = None

    def prepare(self) -> tuple[Observers, PlainLoopHooks]:
        """Is called before the job imports anything."""
        from .data.positions import Positions
        from .heads import Observers
        from .plain_hooks import PlainLoopHooks

        if self._started is None:
            observers = Observers(*self._parts, Positions(self._probe, self._parts[3].data))
            self._started = (observers, PlainLoopHooks(observers))
        return self._started

    def follow_orders(self) -> None:
        """Acts just before the script's first line. A standby worker has its orders only now."""
        orders = self._probe.orders
        if not (orders.snapshots or self._started):
            return
        observers, plain = self.prepare()
        if orders.snapshots and orders.resume and orders.resume.is_snapshot:
            from .resume import SnapshotResume

            self._resume = SnapshotResume(self._probe, orders.resume.path, observers.positions)
        plain.follow_orders(self._resume)

    def for_frameworks(self) -> FrameworkSnapshots | None:
        if self._frameworks is None and self._probe.orders.snapshots:
            from .frameworks.hooks import FrameworkSnapshots

            self._frameworks = FrameworkSnapshots(self.prepare()[0], self._resume)
        return self._frameworks
