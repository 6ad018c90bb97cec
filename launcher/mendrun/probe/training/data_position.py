"""Follows the pass over a DataLoader that the training draws its batches from."""

from __future__ import annotations

import sys
from typing import Any

from ..allowance import Allowance
from ..context import Probe
from ..hooks import Call
from ..protocol import DataPass
from .digests import Inputs, digest_now


class DataPosition:
    """An evaluation's loader may come in between, so the one that counts gave the last batch
    before an update."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._digests = Allowance(most=200, refill_seconds=0.1)
        self._latest: _Pass | None = None
        self._trained_on: _Pass | None = None
        self._updates = 0  # when the latest gave its last batch
        probe.on("batch_loaded", self._note)

    def _note(self, call: Call, batch: Any) -> None:
        iterator = call.args[0]
        if self._updates != self._probe.updates:
            self._updates, self._trained_on = self._probe.updates, self._latest
        own = vars(iterator).get("_mendrun_pass")
        if own is None or iterator._num_yielded == 1:  # persistent workers keep their iterator
            first = _digest(batch) if self._digests.take() else ""
            own = iterator._mendrun_pass = _Pass(iterator._index_sampler, first)
        own.taken = iterator._num_yielded
        self._latest = own

    def in_step(self) -> DataPass | None:
        """At a step's backward pass."""
        return self._latest.described() if self._latest else None

    def after_step(self) -> DataPass | None:
        own = self._trained_on if self._updates == self._probe.updates else self._latest
        return own.described() if own else None


class _Pass:
    """One pass. It keeps neither the loader nor a batch alive."""

    def __init__(self, sampler: Any, first_batch: str) -> None:
        data, inner = sys.modules["torch"].utils.data, getattr(sampler, "sampler", None)
        # A sampler of the job's own could take long over its length, or draw random numbers.
        plain = (data.RandomSampler, data.SequentialSampler, data.DistributedSampler)
        is_plain = getattr(type(inner), "__len__", None) in [each.__len__ for each in plain]
        self._length = len(sampler) if type(sampler) is data.BatchSampler and is_plain else None
        self._is_shuffled = type(inner).__name__.endswith("RandomSampler")
        self._first_batch = first_batch
        self.taken = 0

    def described(self) -> DataPass:
        return DataPass(self._first_batch, self.taken, self._length, self._is_shuffled)


def _digest(batch: Any) -> str:
    return digest_now([each for each in Inputs(batch).unchanged().values() if each.is_cpu])
