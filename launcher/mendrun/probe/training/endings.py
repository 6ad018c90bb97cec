"""Sees how a hand-written loop was left: for good before a crash, or at a NaN that it found."""

from __future__ import annotations

import sys
from typing import Any

from .. import device
from .. import patch_table as table
from ..context import Probe
from ..protocol import QuitAtNan, TrainingEnded
from .models import Models
from .nan_checks import NanChecks
from .script.call_stack import CallStack, current_stack, stack_of
from .script.variables import Variables


class Endings:
    """A script that tests its loss before the backward pass shows the NaN only in a variable."""

    def __init__(self, probe: Probe, models: Models) -> None:
        self._probe = probe
        self._models = models
        self._losses: set[str] = set()  # the variables that held a loss at a backward pass
        self._told_at = -1  # after that many updates
        self._checks = NanChecks(probe)
        self._watched: Any = None  # the last loop that was looked at for them
        probe.events.uncaught.listen(self._crashed)
        probe.events.variables_read.listen(self._see_variables)
        probe.events.first_update.listen(self._watch_exit)

    def _crashed(self, error: BaseException) -> None:
        model = self._models.current
        if model and model.loop and isinstance(error, Exception) and not error.__context__:
            loops = stack_of(error).loops()
            if not any(loop.node is model.loop.node for loop in loops):
                self._probe.link.send(TrainingEnded(model.number, None))

    def _see_variables(self, stack: CallStack, variables: Variables) -> None:
        model = self._models.current
        if model is None or not model.step:
            self._losses = set(variables.tensors)
        elif model.loop and not any(loop.node is model.loop.node for loop in stack.loops()):
            self._check(variables.tensors)
        elif model.loop and model.loop.node is not self._watched:
            self._watched = model.loop.node
            if model.loop.function != "<module>" and (lines := model.loop.lines_to_nan_test):
                self._checks.watch(model.loop.function, lines)

    def _watch_exit(self) -> None:
        self._probe.patcher.wrap(
            table.EXIT_AT_NAN, before=lambda _: self._check(current_stack().variables)
        )
        self._probe.events.exit.listen(self._check_globals)

    def _check_globals(self) -> None:
        main = vars(sys.modules["__main__"])
        self._check({f"<module>:{name}": value for name, value in main.items()})

    def _check(self, named: dict[str, Any]) -> None:
        model = self._models.current
        if self._told_at == self._probe.updates or not (
            model and model.loop and model.loop.quits_at_nan
        ):
            return
        kept = Variables({name: named.get(name) for name in self._losses}).tensors
        losses = [*kept.values(), *self._checks.since_last_update()]
        gpu = next((loss.device for loss in losses if loss.is_cuda), None)
        if self._probe.can_read(gpu) and not all(device.are_finite([x.abs() for x in losses])):
            self._told_at = self._probe.updates
            self._probe.link.send(QuitAtNan(model.number, model.step))
