"""Megatron-Core: its optimizer's skipped updates, its loss scale, and the loss of a pipeline."""

from __future__ import annotations

from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..training.models import innermost
from ..training.steps import Steps


class MegatronHooks:
    """Hooks Megatron's optimizers and its pipeline schedules."""

    def __init__(self, probe: Probe, steps: Steps) -> None:
        self._steps = steps
        wrap = probe.patcher.wrap
        wrap(table.MEGATRON_SCALE_LOSS, before=self._scaling)
        for row in table.MEGATRON_UPDATES:
            wrap(row, self._before_step, self._after_step)
        wrap(table.MEGATRON_FREE_OUTPUT, before=self._freeing)
        wrap(table.MEGATRON_BACKWARD, before=self._before_backward)

    def _scaling(self, call: Call) -> None:
        loss = call.get("loss")
        if loss.requires_grad:  # it also scales a plain 1, for auxiliary losses
            self._steps.note_unscaled(loss)

    def _before_step(self, call: Call) -> None:
        parts = _parts(call.args[0])
        for part in parts:
            self._steps.models.assign(innermost(part))
        if parts:
            self._steps.begin_managed(parts[0])

    def _after_step(self, call: Call, result: Any) -> None:
        """Closes the step, which on an overflow returns before the inner optimizer is called."""
        if parts := _parts(call.args[0]):
            self._steps.end_managed(parts[0], not result[0], parts[0].get_loss_scale())

    def _freeing(self, call: Call) -> None:
        """Keeps the loss, which a pipeline frees with its outputs before their backward pass."""
        output = call.args[0]
        if getattr(output, "shape", None) == ():
            output.mendrun_loss = output.detach()

    def _before_backward(self, call: Call) -> None:
        output = call.get("output_tensor")
        output = output[0] if isinstance(output, list) else output
        self._steps.note_unscaled(getattr(output, "mendrun_loss", None))


def _parts(optimizer: Any) -> list[Any]:
    """Lists the optimizers inside one.

    Experts have an optimizer of their own, and a rank with nothing to train has a stub.
    """
    chained = getattr(optimizer, "chained_optimizers", None)
    if chained is None:
        return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]
    return [part for each in chained for part in _parts(each)]
