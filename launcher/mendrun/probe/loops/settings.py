"""Reads the settings that a callback may change during a training, and that no checkpoint holds."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ..training.script.variables import digest


def numbers_in(values: Mapping[str, Any], owner: str) -> dict[str, str]:
    return {
        f"`{owner}.{name}`": repr(value)
        for name, value in values.items()
        if type(value) in (int, float, bool, type(None)) and not name.startswith("_")
    }


def layer_settings(model: Any) -> dict[str, str]:
    """Reads those of torch's own layers, such as a rate of dropout, and which are in eval mode."""
    modules = list(sys.modules["torch"].nn.Module.modules(model))
    numbers = [
        value
        for module in modules
        if type(module).__module__.startswith("torch.nn.modules.")
        for value in vars(module).values()
        if type(value) is float
    ]
    found = {"a layer's setting, such as its dropout,": f"#{digest(numbers)}"}
    if model.training:  # or else this is an evaluation
        found["the number of layers in eval mode"] = str(sum(not m.training for m in modules))
    return found
