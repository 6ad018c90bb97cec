"""Scans a checkpoint's storages, and holds each tensor to what its role allows."""

from collections import defaultdict
from collections.abc import Iterable

from mendrun.checkpoints.formats.contents import Contents
from mendrun.checkpoints.formats.parts import largest
from mendrun.checkpoints.formats.reading import Meter, Unverifiable
from mendrun.checkpoints.formats.roles import Role
from mendrun.checkpoints.formats.tensors import (
    FLOATS,
    Storage,
    Tensor,
    Worst,
    holds,
    span,
    worst_values,
)
from mendrun.checkpoints.verdict import State, Verdict

# A tensor's name, the tensor, and the mildest value that it must not hold.
_Check = tuple[str, Tensor, Worst]

_FORBIDDEN = {
    Role.OPTIMIZER: Worst.MINUS_INFINITY,
    # Gates and masks are Parameters that hold -inf from the start.
    Role.WEIGHT: Worst.INFINITY,
    Role.BUFFER: Worst.NAN,
}
# Views can overlap without end, so the second look at a storage is bounded.
_MAX_REREADS = 64


def scan(contents: Contents, storages: Iterable[Storage], meter: Meter, format: str) -> Verdict:
    evident = contents.has(Role.WEIGHT, Role.BUFFER)
    forbidden = _FORBIDDEN if evident else {**_FORBIDDEN, Role.LOOSE: Worst.NAN}
    checks: dict[Storage, list[_Check]] = defaultdict(list)
    guessed = False
    for name, tensor, role in contents.tensors:
        if role in forbidden and tensor.dtype in FLOATS and all(tensor.shape):
            checks[tensor.storage].append((name, tensor, forbidden[role]))
            guessed |= role is Role.LOOSE
    problems = (_problem(storage, checks[storage], meter) for storage in storages)
    reason = next(filter(None, problems), "")
    return Verdict(
        State.NONFINITE if reason else State.SOUND,
        reason,
        format,
        has_weights=evident or guessed,
        has_optimizer=contents.has_optimizer,
        step=contents.step(),
        optimizer_step=contents.optimizer_step(),
        weights_guessed=guessed,
        largest_shape=_largest_shape(contents),
    )


def _largest_shape(contents: Contents) -> tuple[int, ...]:
    roles = (Role.WEIGHT,) if contents.has(Role.WEIGHT) else (Role.BUFFER, Role.LOOSE)
    return largest(t.shape for _, t, role in contents.tensors if role in roles)


def _problem(storage: Storage, checks: list[_Check], meter: Meter) -> str:
    worst = worst_values(storage, {tensor.dtype for _, tensor, _ in checks}, meter)
    allowance = _MAX_REREADS * storage.region.size
    for name, tensor, forbidden in checks:
        size = span(tensor).size
        if worst[tensor.dtype] < forbidden:
            continue
        allowance -= size
        if allowance < 0:
            raise Unverifiable("has too many tensors that overlap")
        if worst[tensor.dtype] is Worst.NAN and holds(tensor, Worst.NAN, meter):
            return f"{name} holds NaN"
        if forbidden < Worst.NAN and holds(tensor, forbidden, meter):
            return f"{name} holds an infinity"
    return ""
