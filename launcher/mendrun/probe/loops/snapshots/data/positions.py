"""Counts the draws from the job's iterators, and draws up to such a count in a resumed job."""

from __future__ import annotations

import sys
import weakref
from contextlib import nullcontext, suppress
from itertools import compress, islice, repeat
from operator import length_hint
from typing import Any

from .... import patch_table as table
from ....context import Probe
from ....frames import outwards
from ....hooks import Call
from ....training.data.position import DataPosition
from ..state.tensors import TensorTable, inline
from ..state.values import CannotSnapshot, decode, encode
from .passes import LoaderPasses, random_now, set_random
from .skipping import BatchSkipping
from .workers import PersistentWorkers, SavedWorkers

_MOST_STARTS = 4
_MOST_CHECKED = 64  # held iterators, for each new one; a job may have thousands


class Draws:
    """How far one iterator has come.

    A DataLoader's order comes from the random state as its pass begins. So that state is kept for
    the last few draws in which one began, as it does inside `cycle(loader)`.
    """

    __slots__ = ("_caught_up", "_tally", "count", "iterators", "starts")

    def __init__(self) -> None:
        self.count = 0
        self.starts: dict[int, Any] = {}
        self.iterators: list[Any] = []  # where those that a loop shares stood as it began
        self._tally: Any = None  # it shrinks with each draw that runs no Python code
        self._caught_up = sys.maxsize  # its length when `count` last had all of those

    def counted(self, iterator: Any) -> Any:
        self._tally = self._tally or repeat(True, sys.maxsize)
        return map(next, compress(repeat(iterator), self._tally))

    def catch_up(self) -> Draws:
        if self._tally:
            left = length_hint(self._tally)
            self.count += self._caught_up - left
            self._caught_up = left
        return self

    def encoded(self) -> dict[str, Any]:
        found = {"count": self.count, "starts": [list(each) for each in self.starts.items()]}
        return {**found, "iterators": self.iterators} if self.iterators else found


class Positions:
    """Knows the `Draws` of each iterator that a rewritten `next` or a framework draws from."""

    def __init__(self, probe: Probe, data: DataPosition) -> None:
        self._probe = probe
        self.data = data
        self.passes = LoaderPasses(probe)
        self._workers = PersistentWorkers(probe, self.passes)
        self._weak: weakref.WeakKeyDictionary[Any, Draws] = weakref.WeakKeyDictionary()
        self._held: dict[int, tuple[Any, Draws]] = {}  # those that allow no weak reference, by id
        self.by_line: dict[tuple[Any, int], Draws] = {}  # of what each line has drawn from last
        self.loops_by_line: dict[tuple[Any, int], Draws] = {}
        self.changes = 0  # of what a snapshot's places say, besides the counts
        self._known_workers = 0
        # In a resume.
        self._skipping: BatchSkipping | None = None
        self._open_passes: list[Any] = []
        self._skipped = 0
        probe.events.activity.listen(lambda facts: facts.update(skipped=self._skipped))
        probe.patcher.wrap(table.START_PASS, after=self._after_pass)

    def note_draw(self, iterator: Any, code: Any, line: int) -> None:
        self.by_line[code, line] = draws = self.draws_from(iterator)
        draws.count += 1

    def draws_from(self, iterator: Any) -> Draws:
        """Is called just before a draw."""
        draws = self._known_or_new(iterator)
        if not (draws.count or draws.starts):
            draws.starts[0] = random_now(self._probe)
        return draws

    def counted(self, iterator: Any) -> Any:
        """Gives its items, at next to no cost for each. Its first draw must be noted."""
        return self._known_or_new(iterator).counted(iterator)

    def _known_or_new(self, iterator: Any) -> Draws:
        draws = self._draws_of(iterator)
        if draws is None:
            draws = Draws()
            self._remember(iterator, draws)
        return draws

    def _remember(self, iterator: Any, draws: Draws) -> None:
        try:
            self._weak[iterator] = draws
        except TypeError:
            newest = islice(reversed(self._held), _MOST_CHECKED)
            for key in [key for key in newest if not _is_in_use(self._held[key])]:
                del self._held[key]
            self._held[id(iterator)] = (iterator, draws)

    def _draws_of(self, iterator: Any) -> Draws | None:
        with suppress(TypeError):
            if iterator in self._weak:
                return self._weak[iterator].catch_up()
        held = self._held.get(id(iterator))
        return held[1].catch_up() if held else None

    def forget(self, iterator: Any) -> None:
        """Is for one that begins again, as that of persistent workers does."""
        with suppress(TypeError):
            self._weak.pop(iterator, None)

    def let_go(self) -> None:
        self._held = {}
        self.by_line = {}
        self.loops_by_line = {}

    def _after_pass(self, _: Call, iterator: Any) -> None:
        self.forget(iterator)
        self.changes += len(self._workers) != self._known_workers
        self._known_workers = len(self._workers)
        begun = self.passes.newest
        lines = [(frame.f_code, frame.f_lineno) for frame in outwards(sys._getframe())]
        drawing = (*map(self.by_line.get, lines), *map(self.loops_by_line.get, lines))
        for draws in filter(None, drawing):
            if begun and draws.catch_up().count:
                draws.starts.setdefault(draws.count - 1, begun.random)
                draws.starts = dict(list(draws.starts.items())[-_MOST_STARTS:])
                self.changes += 1

    def count_of(self, iterator: Any) -> int | None:
        """A DataLoader's own count also has the draws of code that is not rewritten."""
        with suppress(TypeError, KeyError):
            if iterator in self.passes.by_iterator:
                return int(vars(iterator)["_num_yielded"])
        draws = self._draws_of(iterator)
        return draws.count if draws else None

    def position_of(self, iterator: Any) -> dict[str, Any] | None:
        count = self.count_of(iterator)
        if count is None:
            return None
        position = {**(self._draws_of(iterator) or Draws()).encoded(), "count": count}
        with suppress(TypeError):
            own = self.passes.by_iterator.get(iterator)
            position["pass"] = own and [own.number, own.random, own.generator]
        return position

    def of_loaders(self) -> dict[str, Any]:
        """Gives what the innermost place has about DataLoaders."""
        return {**encoded_passes(self.passes.open_passes()), "workers": self._workers.described()}

    # In a resumed job.

    def expect(self, of_loaders: dict[str, Any]) -> None:
        self._open_passes = decode(of_loaders.get("passes", []), TensorTable().get)
        saved = (SavedWorkers(*each) for each in of_loaders.get("workers", ()))
        self._workers.saved = {each.loader: each for each in saved}
        self._workers.has_arrived = False
        self._skipping = self._skipping or BatchSkipping(self._probe)

    def start_workers_anew(self, of_loaders: dict[str, Any]) -> None:
        for each in of_loaders.get("workers", ()):
            self._workers.start_anew(SavedWorkers(*each))

    def arrive(self) -> None:
        if self._skipping and self._skipping.has_kept_batches and self.passes.has_drawn_otherwise:
            raise CannotSnapshot(
                "it keeps its batches for later passes, as itertools.cycle does, and they cannot"
                " be loaded again with the random numbers that they had"
            )
        self._open_passes = []
        self._workers.has_arrived = True
        if self._skipping:
            self._skipping.end()
        self._skipping = None

    def at_position(self, iterator: Any, position: dict[str, Any], is_new: bool) -> Any:
        """Draws from the iterator, and returns it. One that `is_new` has taken its place since."""
        if position.get("pass") and (is_new or not hasattr(iterator, "__next__")):
            iterator = self.passes.begin_again(*position["pass"])
        if not hasattr(iterator, "__next__"):
            return None
        draws = self._draws_of(iterator) or Draws()
        draws.count = self.count_of(iterator) or 0
        self.forget(iterator)  # or a framework's hook would count these draws too
        self.draw_up_to(iterator, draws, position)
        self._remember(iterator, draws)
        return iterator

    def draw_up_to(self, iterator: Any, draws: Draws, position: dict[str, Any]) -> bool:
        """Returns whether the iterator had that many items. The job too may have drawn past it."""
        has_all = True
        starts = dict(position["starts"])
        skipping = self._skipping and self._skipping.of(position["count"], self._open_passes)
        self.passes.expect(self._open_passes)
        with skipping or nullcontext(id) as drop:
            while draws.count < position["count"]:
                self.passes.wanted_random = wanted = starts.get(draws.count)
                if wanted is not None:
                    set_random(wanted)
                drop(item := next(iterator, self))
                has_all &= item is not self
                del item
                draws.count += 1
                self._skipped += 1
        self.passes.expect([])
        self.passes.wanted_random = None
        draws.starts = starts
        return has_all


def _is_in_use(held: tuple[Any, Draws]) -> bool:
    return sys.getrefcount(held[0]) > 2  # the tuple's reference, and the argument's


def encoded_passes(open_passes: list[Any]) -> dict[str, Any]:
    return {"passes": encode(open_passes, inline)}
