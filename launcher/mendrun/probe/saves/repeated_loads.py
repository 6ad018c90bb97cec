"""Sees a script give its resume option to each fold, even to one that then makes no step."""

from __future__ import annotations

from typing import Any

from ..context import Probe
from ..protocol import Identity, ResumedTwice
from ..training.identity import describe_training


class RepeatedLoads:
    """It takes two rounds of a loop that each load the resume point, and each make a like model."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._rounds: set[str] = set()  # the calls and loop variables at each load
        self._first: Identity | None = None
        self._has_twin = False
        probe.events.loaded_resume_point.listen(self._note_load)
        probe.events.optimizer_described.listen(self._note_optimizer)

    def _note_load(self, _: Any) -> None:
        if self._probe.orders.resume and not self._probe.orders.resume.in_process:
            self._rounds.add(describe_training(self._probe, [], {}).calls)
            self._report()

    def _note_optimizer(self, identity: Identity) -> None:
        first = self._first = self._first or identity
        is_alike = (first.lines, first.settings) == (identity.lines, identity.settings)
        self._has_twin |= is_alike and first.calls != identity.calls
        self._report()

    def _report(self) -> None:
        if self._has_twin and len(self._rounds) > 1:
            self._rounds.clear()
            request = self._probe.link.new_id()
            self._probe.link.send(ResumedTwice(request))
            self._probe.link.wait_for_reply(request)
