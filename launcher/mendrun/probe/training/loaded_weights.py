"""Tells whether a model's weights are ones that its checkpoint holds, such as an EMA."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from .. import device
from ..context import Probe
from .digests import sample, spread

_MOST_OBJECTS = 100_000
_MOST_CHECKED = 256
_VALUES = 8


class LoadedWeights:
    """Keeps a few values of each tensor that a resumed job loads from its resume point."""

    def __init__(self, probe: Probe) -> None:
        self._loaded: set[tuple[Any, ...]] = set()
        probe.events.loaded_resume_point.listen(self._note)

    def _note(self, loaded: Any) -> None:
        self._loaded.update(_keys(device.readable(list(_tensors(loaded)))))

    def has_all(self, parameters: list[Any]) -> bool:
        tensors = spread(device.readable(parameters), _MOST_CHECKED) if self._loaded else []
        return bool(tensors) and self._loaded.issuperset(_keys(tensors))


def _keys(tensors: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Samples tensors as floats, so that weights saved in half precision are found after a cast."""
    rows = [sample(tensor[(0,) * (tensor.dim() - 1)].contiguous(), _VALUES) for tensor in tensors]
    values = iter(device.read(rows, "float64"))
    for tensor, row in zip(tensors, rows):  # noqa: B905
        yield (*tensor.shape, *(next(values) for _ in range(len(row))))


def _tensors(loaded: Any) -> Iterator[Any]:
    torch = sys.modules["torch"]
    queue = [loaded]
    for each in queue:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, torch.nn.Module):
            yield from each.parameters()
        elif isinstance(each, (dict, list, tuple)) and len(queue) < _MOST_OBJECTS:
            queue += each.values() if isinstance(each, dict) else each[:_MOST_OBJECTS]
