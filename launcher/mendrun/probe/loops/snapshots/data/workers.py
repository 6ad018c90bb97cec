"""Has a resumed job's persistent workers go on where the earlier ones were.

They keep their random streams from pass to pass, and only their first pass draws a seed for them.
"""

from __future__ import annotations

import os
import sys
import time
import weakref
from typing import Any, NamedTuple

from .... import patch_table as table
from ....context import Probe
from ....hooks import Call
from ....protocol import random_file
from ....rescue.random_states import AT_ITERATOR, RandomStateFile, read_slot
from ..state.tensors import inline
from ..state.values import encode
from .passes import LoaderPasses, set_random

_WAIT_SECONDS = 1.0  # for a worker to come to the pass
_LATEST = 0  # the slot with a worker's state after its last batch


class SavedWorkers(NamedTuple):
    """Those of one loader."""

    loader: int
    passes: int  # that they have begun
    seed: int
    at_last_pass: list[Any]  # each one's random state
    latest: list[Any]


class PersistentWorkers:
    """A forked worker has a copy of this object, and keeps its own state in a file."""

    def __init__(self, probe: Probe, passes: LoaderPasses) -> None:
        self._probe = probe
        self._passes = passes
        self._begun: dict[int, int] = {}  # each loader's passes
        self._seeds: dict[int, int] = {}
        self.saved: dict[int, SavedWorkers] = {}  # in a resume, until those workers have started
        self.has_arrived = False
        # For the workers that start now.
        self._loader: int | None = None
        self._states: list[Any] = []
        self._file: RandomStateFile | None = None
        probe.patcher.wrap(table.NEW_LOADER_ITERATOR, after=self._before_workers)
        probe.patcher.wrap(table.START_PASS, after=self._count_pass)
        probe.patcher.wrap(table.NEW_FETCHER, after=self._in_worker)

    def __len__(self) -> int:
        return len(self._seeds)

    def start_anew(self, saved: SavedWorkers) -> None:
        """Ends those that run already, unless the job is in the middle of a pass of theirs."""
        loader = self._passes.loaders.get(saved.loader)
        if loader is not None and loader._iterator is not None:
            iterator = weakref.ref(loader._iterator)
            loader._iterator = None
            loader._iterator = iterator()
        if loader is None or loader._iterator is None:
            self._seeds.pop(saved.loader, None)
            self.saved[saved.loader] = saved

    def _before_workers(self, call: Call, _: None) -> None:
        iterator, loader = call.args[:2]
        own = self._passes.newest
        self._loader = own.number if own and loader.persistent_workers else None
        self._states = []
        if own is None or self._loader is None:
            return
        saved = self.saved.pop(self._loader, None)
        # On the way to the snapshot's place, the last pass is made again.
        self._begun[self._loader] = saved.passes - (not self.has_arrived) if saved else 0
        if saved and self._begun[self._loader]:
            iterator._base_seed = saved.seed
            own.restore_random(loader)
            self._states = saved.latest if self.has_arrived else saved.at_last_pass
        self._seeds[self._loader] = iterator._base_seed

    def _count_pass(self, *_: Any) -> None:
        if (own := self._passes.newest) and own.number in self._begun:
            self._begun[own.number] += 1

    def _in_worker(self, _: Call, fetcher: Any) -> None:
        """Acts as a worker begins a pass."""
        worker = sys.modules["torch.utils.data"].get_worker_info()
        if worker is None or self._loader is None:
            return
        if self._file is None:
            name = _file_name(os.getppid(), self._loader, worker.id)
            with self._probe.own_writes():
                self._file = RandomStateFile(self._probe.link.folder, name, None)
            if state := next(iter(self._states[worker.id :]), None):
                set_random(state)
        file = self._file
        self._begun[self._loader] += 1
        file.keep(self._begun[self._loader], AT_ITERATOR)
        file.keep(0, _LATEST)
        self._probe.patcher.wrap(table.FETCH, after=lambda *_: file.keep(0, _LATEST), on=fetcher)

    def described(self) -> list[list[Any]]:
        """Gives the fields of each loader's SavedWorkers."""
        living = (number for number in self._seeds if number in self._passes.loaders)
        return list(map(list, (*self.saved.values(), *map(self._read, living))))

    def _read(self, loader: int) -> SavedWorkers:
        workers = range(self._passes.loaders[loader].num_workers)
        names = (_file_name(os.getpid(), loader, worker) for worker in workers)
        paths = [random_file(self._probe.link.folder, name) for name in names]
        passes = self._begun[loader]
        end = time.monotonic() + _WAIT_SECONDS
        # A worker that was not forked writes no file.
        for path in filter(os.path.exists, paths):
            while (read_slot(path, AT_ITERATOR) or [0])[0] < passes and time.monotonic() < end:
                time.sleep(0.002)
        at_last_pass, latest = ([_state(p, slot) for p in paths] for slot in (AT_ITERATOR, _LATEST))
        return SavedWorkers(loader, passes, self._seeds[loader], at_last_pass, latest)


def _file_name(parent: int, loader: int, worker: int) -> str:
    return f"{parent}-{loader}-{worker}"


def _state(path: str, slot: int) -> Any:
    found = read_slot(path, slot)
    return found and encode(found[1].as_text(), inline)
