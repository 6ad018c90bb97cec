"""Spares a resume the loading of batches that it only drops, which could take hours.

The loader and its wrappers run as usual, but each such batch is the last real one again.
"""

from __future__ import annotations

import itertools
import mmap
import sys
import time
import weakref
from collections.abc import Iterator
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

    def __init__(self, unneeded: int) -> None:
        self.unneeded = unneeded  # batches, if it does not
        self._loaded: list[Any] = []  # a list or a dict allows no weak reference
        self._tensors: list[Any] = []
        self._was_dropped = False

    def note_loaded(self, batch: Any) -> None:
        self._loaded = [batch]
        self._tensors += map(weakref.ref, tensors_in(batch))

    def is_gone(self, dropped: Any) -> bool:
        """Is given what each draw has come to, which a wrapper may have made of the batch."""
        if not self._was_dropped:
            self._was_dropped = True
            self._tensors += map(weakref.ref, tensors_in(dropped))
            return False
        if self._loaded and sys.getrefcount(self._loaded[0]) <= 2:  # the list's and the argument's
            self._loaded = []
        return not self._loaded and all(each() is None for each in self._tensors)


class BatchSkipping:
    """Is made in a resumed job, before any worker starts."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._unneeded = memoryview(mmap.mmap(-1, 8)).cast("q")  # forked workers see it change
        self._first: FirstBatch | None = None
        self.end = probe.patcher.wrap(table.NEW_FETCHER, after=self._made)

    @contextmanager
    def of(self, draws: int, open_passes: list[Any]) -> Iterator[None]:
        """Is for that many draws. A wrapper that packs or buffers batches needs the real ones."""
        ahead = [count - draws for count, *_ in open_passes]
        if ahead and all(0 <= each <= MOST_AHEAD for each in ahead):
            self._first = FirstBatch(draws - MOST_AHEAD)
            self._probe.events.batch_loaded.listen(self._note_loaded)
        try:
            yield
        finally:
            self._probe.events.batch_loaded.remove(self._note_loaded)
            self._first = None
            self._unneeded[0] = 0

    def _note_loaded(self, _: Any, batch: Any) -> None:
        self._probe.events.batch_loaded.remove(self._note_loaded)
        if self._first:
            self._first.note_loaded(batch)

    def note_dropped(self, item: Any) -> None:
        if self._first and self._first.is_gone(item):
            self._unneeded[0] = self._first.unneeded
            self._first = None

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
