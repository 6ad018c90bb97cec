"""One verdict from those on a checkpoint's parts."""

import math
from collections.abc import Iterable
from dataclasses import replace

from mendrun.checkpoints.verdict import State, Verdict

_WORST_FIRST = (State.BROKEN, State.NONFINITE, State.UNKNOWN, State.SOUND)
_MOST_DIMENSIONS = 8


def combine(parts: list[Verdict], format: str) -> Verdict:
    if any(part.has_weights and not part.weights_guessed for part in parts):
        parts = [_without_guess(part) for part in parts]
    worst = min(parts, key=lambda part: _WORST_FIRST.index(part.state))
    return Verdict(
        worst.state,
        worst.reason,
        format,
        has_weights=any(part.has_weights for part in parts),
        has_optimizer=any(part.has_optimizer for part in parts),
        step=_first(part.step for part in parts),
        world_size=_first(part.world_size for part in parts),
        optimizer_step=_first(part.optimizer_step for part in parts),
        weights_guessed=any(part.weights_guessed for part in parts),
        missing=worst.missing,
        largest_shape=largest(part.largest_shape for part in parts if part.has_weights),
    )


def largest(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    plausible = (tuple(shape) for shape in shapes if len(shape) <= _MOST_DIMENSIONS)
    return max(plausible, key=lambda shape: (math.prod(shape), shape), default=())


def _without_guess(part: Verdict) -> Verdict:
    """Beside real weights, a file of unnamed tensors is something else, such as predictions."""
    if not part.weights_guessed:
        return part
    if part.state is State.NONFINITE and not part.has_optimizer:
        part = replace(part, state=State.SOUND, reason="")
    return replace(part, has_weights=False, weights_guessed=False)


def _first(values: Iterable[int | None]) -> int | None:
    return next((value for value in values if value is not None), None)
