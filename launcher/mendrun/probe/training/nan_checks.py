"""Sees the value that a loop tests for NaN, where it then returns and its variables are gone."""

from __future__ import annotations

import math
import sys
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..frames import outwards
from ..hooks import Call


class NanChecks:
    """Hooks nothing until a loop has such a test."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._place: tuple[str, range] | None = None  # a function, and its lines up to the test
        self._updates = -1
        self._values: list[Any] = []  # tested since that many updates

    def watch(self, function: str, lines: range) -> None:
        if self._place is None:
            for row in table.NAN_TESTS:
                self._probe.patcher.wrap(row, before=self._note_check)
            for row in table.SCALAR_READS:
                self._probe.patcher.wrap(row, after=self._note_read)
        self._place = (function, lines)

    def since_last_update(self) -> list[Any]:
        return self._values if self._updates == self._probe.updates else []

    def _note_read(self, call: Call, value: Any) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            self._note_check(call)

    def _note_check(self, call: Call) -> None:
        assert self._place is not None
        function, lines = self._place
        tensor: Any = next(iter(call.args), None)
        if type(tensor) is sys.modules["torch"].Tensor and tensor.numel() == 1:
            frames = outwards(sys._getframe())
            if any(f.f_code.co_name == function and f.f_lineno in lines for f in frames):
                self._values = [*self.since_last_update()[-3:], tensor.detach()]
                self._updates = self._probe.updates
