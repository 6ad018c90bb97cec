"""Says which part of its sharded weights a rank holds."""

from __future__ import annotations

import sys
from typing import Any

from .script.variables import digest


def layout_of(parameters: list[Any]) -> str:
    """Digests which part of each weight this rank holds.

    A DTensor has the shape of the whole weight, while its bits are only this rank's.
    """
    parts = [_part_of(parameter) for parameter in parameters]
    return digest(parts) if any(part is not None for part in parts) else ""


def _part_of(parameter: Any) -> object:
    """Describes this rank's part of one weight.

    The number of replicas is left out, since it changes nothing that a rank holds.
    """
    if hasattr(parameter, "_local_tensor"):
        mesh = parameter.device_mesh
        splits = zip(parameter.placements, mesh.shape, mesh.get_coordinate() or ())  # noqa: B905
        return [
            (type(how).__name__, getattr(how, "dim", None), size, index)
            for how, size, index in splits
            if not how.is_replicate()
        ]
    distributed = sys.modules["torch"].distributed
    if getattr(parameter, "_fsdp_flattened", False) and distributed.is_initialized():
        return distributed.get_world_size()  # FSDP cuts a flat copy, and leaves no note of where
    return None
