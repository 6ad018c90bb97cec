"""Compares the weights that a job starts from with those that it had at a save."""

import math
import struct
from collections.abc import Collection, Sequence

from mendrun.probe.protocol import Fingerprint


def same_weights(
    saved: Sequence[Fingerprint], now: Sequence[Fingerprint], untrained: Collection[str] = ()
) -> bool | None:
    """None if there is nothing to compare. `untrained` has the checksums from before step 1.

    A save may have several fingerprints of one optimizer. Any of them will do.
    """
    answers = []
    for optimizer in {each.optimizer for each in saved}:
        pairs = [(a, b) for a, b in _pairs(saved, now) if a.optimizer == optimizer]
        if pairs:
            answers.append(any(_is_same(old, new, untrained) for old, new in pairs))
    if not all(answers):
        return False
    return True if answers and not is_resharded(saved, now) else None


def is_resharded(saved: Sequence[Fingerprint], now: Sequence[Fingerprint]) -> bool:
    """Whether some optimizer cannot be compared, since the rank holds another part of it now."""
    compared = {old.optimizer for old, _ in _pairs(saved, now)}
    return any(
        old.layout != new.layout and (old.shapes == new.shapes or old.optimizer == new.optimizer)
        for old in saved
        for new in now
        if old.optimizer not in compared
    )


def optimizer_is_back(saved: Sequence[Fingerprint], now: Sequence[Fingerprint]) -> bool:
    """Whether each optimizer has state where it had some, and has made as many updates."""
    return all(
        any(
            new.has_state >= old.has_state and old.updates in (0, new.updates)
            for old, new in _pairs(saved, now)
            if old.optimizer == optimizer
        )
        for optimizer in {old.optimizer for old, _ in _pairs(saved, now)}
    )


def _pairs(
    saved: Sequence[Fingerprint], now: Sequence[Fingerprint]
) -> list[tuple[Fingerprint, Fingerprint]]:
    return [(old, new) for old in saved for new in now if _can_compare(old, new)]


def _can_compare(old: Fingerprint, new: Fingerprint) -> bool:
    """Earlier versions noted no layout, so only a match with one of theirs says anything."""
    if not old.shapes:  # one from version 0.1.0 has only its leading values
        has_as_many = len(old.leading) == len(new.leading)
        return has_as_many and (not new.layout or _is_rounding(old.leading, new.leading))
    is_match = not old.layout and old.checksum == new.checksum
    return old.shapes == new.shapes and (old.layout == new.layout or is_match)


def _is_same(old: Fingerprint, new: Fingerprint, untrained: Collection[str]) -> bool:
    if not old.shapes:
        return _is_rounding(old.leading, new.leading)
    if old.checksum == new.checksum and old.dtypes == new.dtypes:
        return True
    # In one dtype, equal samples with another checksum mean that other weights differ.
    if new.checksum in untrained or (old.dtypes == new.dtypes and old.values == new.values):
        return False
    return _is_rounding(old.values, new.values)


def _is_rounding(old: Sequence[float], new: Sequence[float]) -> bool:
    """Whether each new value is the old one, or what a cast or two would make of it."""
    return len(old) == len(new) and all(
        b in _roundings(a) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(old, new, strict=True)
    )


def _roundings(value: float) -> tuple[float, ...]:
    single = _cast(value, "f")
    half, brain = _cast(single, "e"), _bfloat16(single)
    return (value, single, half, brain, _bfloat16(half), _cast(brain, "e"))


def _cast(value: float, code: str) -> float:
    try:
        return float(struct.unpack(code, struct.pack(code, value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def _bfloat16(value: float) -> float:
    """The upper half of a float32, rounded to nearest and to even."""
    if not math.isfinite(value):
        return value
    (bits,) = struct.unpack("I", struct.pack("f", value))
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return float(struct.unpack("f", struct.pack("I", rounded))[0])
