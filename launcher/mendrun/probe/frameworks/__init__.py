"""The frameworks that the probe knows. A new one is one file here, and one row below."""

from __future__ import annotations

from collections.abc import Callable

from ..context import Probe
from ..observers.steps import Steps
from ..training.trail import Trail
from .accelerate import hook_accelerate
from .composer import Composer
from .deepspeed import DeepSpeed
from .lightning import Lightning
from .megatron import Megatron
from .trainer import HuggingFaceTrainer

# Called as the process starts, to set hooks that wait for the framework's import.
Framework = Callable[[Probe, Steps, Trail], object]

FRAMEWORKS: tuple[Framework, ...] = (
    Composer,
    DeepSpeed,
    HuggingFaceTrainer,
    Lightning,
    Megatron,
    hook_accelerate,
)
