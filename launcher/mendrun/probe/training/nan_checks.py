"""Sees the value that a loop tests for NaN, where it then returns and its variables are gone."""

from __future__ import annotations

import math
import sys
from typing import Any

from ..context import Probe
from ..frames import outwards
from ..hooks import Call

_CHECKS, _READS = ("isnan", "isinf", "isfinite"), ("item", "__float__")


class NanChecks:
    """Hooks nothing until a loop has such a test."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._place: tuple[str, range] | None = None  # a function, and its lines up to the test
        self._updates = -1
        self._values: list[Any] = []  # tested since that many updates

    def watch(self, function: str, lines: range) -> None:
        if self._place is None:
            torch, wrap = sys.modules["torch"], self._probe.hooks.wrap
            for name in _CHECKS:
                wrap(torch, name, before=self._note_check)
                wrap(torch.Tensor, name, before=self._note_check)
            for name in _READS:
                wrap(torch.Tensor, name, after=self._note_read)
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
