"""accelerate: the precision that a script passes to Accelerator."""

from __future__ import annotations

from typing import Any

from ..context import Probe
from ..options.framework_settings import expose
from ..training.steps import Steps
from ..training.trail import TrailRecorder


def hook_accelerate(probe: Probe, steps: Steps, trail: TrailRecorder) -> None:
    def hook(module: Any) -> None:
        expose(probe, module.Accelerator, "Accelerator", "mixed_precision")

    probe.hooks.on_import("accelerate.accelerator", hook)
