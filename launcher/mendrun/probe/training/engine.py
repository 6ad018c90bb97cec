"""Sees backward passes that call autograd's engine directly, as Megatron's do."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..frames import PROBE, outwards
from ..hooks import Call


class EngineCalls:
    """Stands in for the engine. It leaves at the first update, unless it was of use."""

    def __init__(self, probe: Probe, on_backward: Callable[[Any], None]) -> None:
        self._probe = probe
        self._on_backward = on_backward
        self._is_needed = False
        probe.patcher.use(table.ENGINE_OWNER, self._replace_engine)

    def _replace_engine(self, variable: Any) -> None:
        original = variable._execution_engine
        # The engine's own class is compiled and cannot be changed. Its objects hold no state.
        subclass = type("Engine", (type(original),), {})
        self._probe.patcher.wrap(table.RUN_BACKWARD, before=self._running, on=subclass)
        ours = variable._execution_engine = subclass()

        def leave() -> None:
            if not self._is_needed and variable._execution_engine is ours:
                variable._execution_engine = original

        self._probe.events.first_update.listen(leave)

    def _running(self, call: Call) -> None:
        frames = outwards(sys._getframe())
        caller = next(frame for frame in frames if not frame.f_code.co_filename.startswith(PROBE))
        accumulates = call.args[7] if call.args[7:] else call.kwargs.get("accumulate_grad")
        if accumulates and not caller.f_globals.get("__name__", "").startswith("torch."):
            self._is_needed = True
            self._on_backward(call.args[1] if call.args[1:] else call.kwargs["tensors"])
