"""DeepSpeed: its config, its own updates and loss scaler, and what a resume restores."""

from __future__ import annotations

import copy
import os
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..options.framework_settings import edited, flatten, report_settings
from ..training.steps import Steps

SCALER_STATE = ("loss_scaler", "dynamic_loss_scale", "loss_scale_config")


class DeepSpeedHooks:
    """Hooks DeepSpeed's config and its engine."""

    def __init__(self, probe: Probe, steps: Steps) -> None:
        self.probe = probe
        self.steps = steps
        self.scaler_state: dict[str, Any] = {}
        wrap = probe.patcher.wrap
        wrap(table.DEEPSPEED_CONFIG, before=self.configuring)
        wrap(table.NEW_DEEPSPEED_ENGINE, self.before_setup, self.after_setup)
        wrap(table.DEEPSPEED_BACKWARD, before=lambda call: steps.note_unscaled(call.get("loss")))
        wrap(table.DEEPSPEED_UPDATE, self.before_update, self.after_update)
        wrap(table.DEEPSPEED_LOAD, self.before_load, self.after_load)

    def configuring(self, call: Call) -> None:
        config = call.get("config")
        if isinstance(config, (str, os.PathLike)) and os.path.isfile(config):
            import hjson

            with open(config, encoding="utf-8-sig") as file:
                config = hjson.load(file)
        if isinstance(config, dict):
            edits = report_settings(self.probe, "DeepSpeed", flatten(config))
            if edits:
                call.set("config", edited(config, edits))

    def before_setup(self, call: Call) -> None:
        # Some releases create the optimizer's state with a dummy step.
        self.steps.managed = True

    def after_setup(self, call: Call, _: None) -> None:
        self.steps.managed = False
        self.steps.models.has_optimizer |= call.args[0].optimizer is not None

    def before_update(self, call: Call) -> None:
        self.steps.begin_managed(call.args[0].optimizer)

    def after_update(self, call: Call, _: None) -> None:
        engine = call.args[0]
        scaler = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)  # without ZeRO
        scaler = getattr(engine.optimizer, "loss_scaler", scaler)
        scale = getattr(scaler, "cur_scale", 0.0)
        self.steps.end_managed(engine.optimizer, not engine.was_step_applied(), scale)

    def before_load(self, call: Call) -> None:
        optimizer = call.args[0].optimizer
        if self.probe.orders.precision:
            known = [name for name in SCALER_STATE if name in getattr(optimizer, "__dict__", ())]
            self.scaler_state = {name: copy.copy(getattr(optimizer, name)) for name in known}

    def after_load(self, call: Call, _: Any) -> None:
        """Undoes ZeRO's restoring of the fp16 loss scaler into a run that has left fp16."""
        for name, value in self.scaler_state.items():
            setattr(call.args[0].optimizer, name, value)
