"""Spares a resume the loading of batches that it only drops, which could take hours.

The loader and its wrappers run as usual, but each such batch is the last real one again.
"""

from __future__ import annotations

import itertools
import mmap
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .... import patch_table as table
from ....context import Probe
from ....hooks import Call, Hook
from ....rescue.random_states import RandomState
from ....training.digests import tensors_in
from .passes import MOST_AHEAD

_LOADING_SECONDS = 2.0  # for so long they are loaded all the same, since that is the surer way


class FirstBatch:
    """Shows whether the job keeps its batches for later passes, as `itertools.cycle` does."""

    def __init__(self) -> None:
        self._loaded: list[Any] = []  # a list or a dict allows no weak reference
        self._loaded_tensors: list[Any] = []
        self._dropped_tensors: list[Any] = []  # a wrapper may have made these of those
        self._drops = 0

    def note_loaded(self, _: Any, batch: Any) -> None:
        if not (self._drops or self._loaded):
            self._loaded = [batch]
            self._loaded_tensors = list(map(weakref.ref, tensors_in(batch)))

    def note_dropped(self, item: Any) -> None:
        if not self._drops:
            self._dropped_tensors = list(map(weakref.ref, tensors_in(item)))
        self._drops += 1
        if self._loaded and sys.getrefcount(self._loaded[0]) <= 2:  # the list's and the argument's
            self._loaded = []

    @property
    def is_gone(self) -> bool:
        return not (self._loaded or any(_alive(self._loaded_tensors + self._dropped_tensors)))

    @property
    def is_kept(self) -> bool:
        """One tensor that lives on may be a constant, such as a mask that each batch has."""
        is_whole = self._loaded or (self._dropped_tensors and all(_alive(self._dropped_tensors)))
        return bool(is_whole) and self._drops > MOST_AHEAD + 1


def _alive(references: list[Any]) -> list[bool]:
    return [each() is not None for each in references]


class BatchSkipping:
    """Is made in a resumed job, before any worker starts."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._unneeded = memoryview(mmap.mmap(-1, 8)).cast("q")  # forked workers see it change
        self.has_kept_batches = False
        self.end = probe.patcher.wrap(table.NEW_FETCHER, after=self._made)

    @contextmanager
    def of(self, draws: int, open_passes: list[Any]) -> Iterator[Callable[[Any], None]]:
        """Is for that many draws, and gives what to call with each one's item.

        A wrapper that packs, buffers or keeps batches needs the real ones.
        """
        ahead = [count - draws for count, *_ in open_passes]
        is_one_to_one = ahead and all(0 <= each <= MOST_AHEAD for each in ahead)
        first = FirstBatch()

        def drop(item: Any) -> None:
            first.note_dropped(item)
            if is_one_to_one and not self._unneeded[0] and first.is_gone:
                self._unneeded[0] = draws - MOST_AHEAD

        self._probe.events.batch_loaded.listen(first.note_loaded)
        try:
            yield drop
        finally:
            self._probe.events.batch_loaded.remove(first.note_loaded)
            self._unneeded[0] = 0
        self.has_kept_batches |= first.is_kept

    def _made(self, _: Call, fetcher: Any) -> None:
        if not isinstance(fetcher.dataset, sys.modules["torch"].utils.data.IterableDataset):
            self._probe.patcher.wrap(table.FETCH, replace=self._sparing, on=fetcher)

    def _sparing(self, original: Hook) -> Hook:
        worker = sys.modules["torch.utils.data"].get_worker_info()
        numbers = itertools.count(worker.id, worker.num_workers) if worker else itertools.count()
        # Nothing restores a worker's random state, so one that draws must load every batch.
        random = RandomState.now(None) if worker else None
        spent = 0.0
        last: list[Any] = []

        def fetch(indices: Any) -> Any:
            nonlocal spent
            if next(numbers) >= self._unneeded[0]:
                last.clear()
            if last:
                return last[0]
            began = time.monotonic()
            batch = original(indices)
            spent += time.monotonic() - began
            is_slow = self._unneeded[0] and spent > _LOADING_SECONDS
            if is_slow and (random is None or random == RandomState.now(None)):
                last.append(batch)
            return batch

        return fetch
