"""Follows the passes over DataLoaders that the training draws its batches from."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from typing import Any

from ...allowance import Allowance
from ...context import Probe
from ...protocol import DataPass
from ..digests import Inputs, digest_now

_MOST_PASSES = 16


class DataPosition:
    """Knows the main pass, which gave the last batch before an update, and those beside it."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._digests = Allowance(most=200, refill_seconds=0.1)
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._first_batches: deque[str] = deque(maxlen=_MOST_PASSES)  # of the last passes
        self._latest: _Pass | None = None
        self._trained_on: _Pass | None = None
        self._updates = 0  # when the latest gave its last batch

    def note(self, iterator: Any, batch: Any) -> None:
        own = self._latest
        updates = self._probe.updates
        if self._updates != updates:
            self._updates = updates
            self._trained_on = own
        if own is None or own.iterator() is not iterator:
            own = self._passes.get(iterator)
        taken = iterator._num_yielded
        if own is None or taken == 1:  # persistent workers keep their iterator
            first = _digest(batch) if self._digests.take() else ""
            self._first_batches.append(first)
            own = self._passes[iterator] = _Pass(iterator, first, updates)
        own.taken = taken
        self._latest = own

    def open_passes(self, only_slow: bool = False) -> tuple[str, ...]:
        """Lists each by its first batch and its count. A slow one serves only some of the steps."""
        passes = [each for each in list(self._passes.values()) if each.is_open]
        passes = [each for each in passes if each.is_slow(self._probe.updates) or not only_slow]
        return tuple(f"{each.first_batch} {each.taken}" for each in passes[:_MOST_PASSES])

    def _main_pass(self) -> _Pass | None:
        return self._trained_on if self._updates == self._probe.updates else self._latest

    def first_batches(self) -> set[str]:
        return {*self._first_batches, *(each.first_batch for each in list(self._passes.values()))}

    def main_first_batch(self) -> str:
        """Gives the main pass's digest after an update, if something still holds that pass."""
        own = self._main_pass()
        return own.first_batch if own and own.iterator() is not None else ""

    def in_step(self) -> DataPass | None:
        """Describes the main pass, at a step's backward pass."""
        return self._latest.described() if self._latest else None

    def after_step(self) -> DataPass | None:
        own = self._main_pass()
        return own.described() if own else None


class _Pass:
    """One pass. It keeps neither the loader nor a batch alive."""

    def __init__(self, iterator: Any, first_batch: str, updates: int) -> None:
        torch = sys.modules["torch"]
        sampler = iterator._index_sampler
        data = torch.utils.data
        inner = getattr(sampler, "sampler", None)
        # A sampler of the job's own could take long over its length, or draw random numbers.
        plain = (data.RandomSampler, data.SequentialSampler, data.DistributedSampler)
        is_plain = getattr(type(inner), "__len__", None) in [each.__len__ for each in plain]
        self._length = len(sampler) if type(sampler) is data.BatchSampler and is_plain else None
        self._is_shuffled = type(inner).__name__.endswith("RandomSampler")
        self._began_at = updates
        self._is_for_training = torch.is_grad_enabled()
        self.iterator = weakref.ref(iterator)
        self.first_batch = first_batch
        self.taken = 0

    @property
    def is_open(self) -> bool:
        return bool(self._is_for_training and self.first_batch and self.taken != self._length)

    def is_slow(self, updates: int) -> bool:
        return self.taken < updates - self._began_at

    def described(self) -> DataPass:
        return DataPass(self.first_batch, self.taken, self._length, self._is_shuffled)


def _digest(batch: Any) -> str:
    return digest_now([each for each in Inputs(batch).unchanged().values() if each.is_cpu])
