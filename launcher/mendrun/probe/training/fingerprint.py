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
    optimizers = [(record.number, record.optimizer()) for record in records]
    found = (
        _fingerprint(number, optimizer, weights)
        for number, optimizer in optimizers
        for weights in _weight_sets(optimizer)
    )
    return tuple(fingerprint for fingerprint in found if fingerprint is not None)


def _weight_sets(optimizer: Any) -> list[list[Any]]:
    """Gives the trained weights alone too. A step may move the frozen ones before its update."""
    weights = _weights_of(optimizer)
    trained = [each for each in weights if each.requires_grad]
    return [weights, trained] if 0 < len(trained) < len(weights) else [weights]


def _weights_of(optimizer: Any) -> list[Any]:
    """Between its updates, ZeRO-3's optimizer has no weights but the keys of its state."""
    return parameters_of(optimizer) or list(getattr(optimizer, "state", ()))


def shapes_of(optimizer: Any) -> str:
    return _digest_of_shapes(parameters_of(optimizer))


def _digest_of_shapes(weights: list[Any]) -> str:
    return digest([tuple(each.shape) for each in weights])


def _fingerprint(number: int, optimizer: Any, weights: list[Any]) -> Fingerprint | None:
    tensors = device.readable(weights)
    if not tensors or device.is_capturing():
        return None
    sampled = spread(tensors, _SAMPLED_TENSORS)
    each = max(1, _VALUES // len(sampled))
    values = [_row(t)[:: max(1, len(_row(t)) // each)][:each] for t in sampled]
    first = device.readable(weights[:_LEADING_TENSORS])
    leading = [t[(0,) * (t.dim() - 1)][:_LEADING_VALUES] for t in first]
    return Fingerprint(
        number,
        _digest_of_shapes(weights),
        digest([str(tensor.dtype) for tensor in tensors]),
        digest(device.read([sum_of_bits(tensor) for tensor in tensors], "int64")),
        tuple(device.read(values, "float64")),
        tuple(device.read(leading, "float64")),
        any(map(_is_filled, getattr(optimizer, "state", {}).values())),
        updates_of(optimizer),
        layout_of(weights),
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
    for parameter in _weights_of(optimizer):
        own = state.get(parameter)
        if isinstance(own, dict) and "step" in own:
            step: Any = getattr(own["step"], "_local_tensor", own["step"])
            return int(step)
    return 0
