"""Takes the fingerprint of an optimizer's live weights."""

from __future__ import annotations

import sys
from typing import Any

from .. import device
from ..protocol import Fingerprint
from .digests import spread
from .layout import layout_of
from .model_records import OptimizerRecord
from .models import parameters_of
from .script.variables import digest

_VALUES = 512
_SAMPLED_TENSORS = 128
_LEADING_TENSORS = 8
_LEADING_VALUES = 4


def fingerprints(records: list[OptimizerRecord]) -> tuple[Fingerprint, ...]:
    """Takes the fingerprints of those optimizers that are alive, and whose weights can be read."""
    found = (_fingerprint(record.number, record.optimizer()) for record in records)
    return tuple(fingerprint for fingerprint in found if fingerprint is not None)


def shapes_of(optimizer: Any) -> str:
    return digest([tuple(parameter.shape) for parameter in parameters_of(optimizer)])


def _fingerprint(number: int, optimizer: Any) -> Fingerprint | None:
    tensors = device.readable(parameters_of(optimizer))
    if not tensors or device.is_capturing():
        return None
    sampled = spread(tensors, _SAMPLED_TENSORS)
    each = max(1, _VALUES // len(sampled))
    values = [_row(t)[:: max(1, len(_row(t)) // each)][:each] for t in sampled]
    first = device.readable(parameters_of(optimizer)[:_LEADING_TENSORS])
    leading = [t[(0,) * (t.dim() - 1)][:_LEADING_VALUES] for t in first]
    return Fingerprint(
        number,
        shapes_of(optimizer),
        digest([str(tensor.dtype) for tensor in tensors]),
        digest(device.read([sum_of_bits(tensor) for tensor in tensors], "int64")),
        tuple(device.read(values, "float64")),
        tuple(device.read(leading, "float64")),
        any(map(_is_filled, getattr(optimizer, "state", {}).values())),
        updates_of(optimizer),
        layout_of(parameters_of(optimizer)),
    )


def _row(tensor: Any) -> Any:
    """Returns one row of a tensor, or all of it where that takes no copy."""
    return tensor.view(-1) if tensor.is_contiguous() else tensor[(0,) * (tensor.dim() - 1)]


def sum_of_bits(tensor: Any) -> Any:
    """Sums a tensor's bits.

    A sum of integers that wraps round is exact, in any order, and allocates nothing.
    """
    integer = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return tensor.view(integer).sum(dtype=integer)


def _is_filled(state: Any) -> bool:
    return isinstance(state, dict) and any(value is not None for value in state.values())


def updates_of(optimizer: Any) -> int:
    """Returns the first parameter's count, since counts differ if some had no gradient."""
    state = getattr(optimizer, "state", {})
    for parameter in parameters_of(optimizer):
        own = state.get(parameter)
        if isinstance(own, dict) and "step" in own:
            step: Any = getattr(own["step"], "_local_tensor", own["step"])
            return int(step)
    return 0
