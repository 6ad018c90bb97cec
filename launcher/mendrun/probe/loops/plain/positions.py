"""Counts the draws from the job's iterators, and draws up to such a count in a resumed job."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import Any

from ... import patch_table as table
from ...context import Probe
from ...frames import outwards
from ...hooks import Call
from ...rescue.random_states import RandomState
from ...training.data.position import DataPosition
from .state.tensors import TensorTable, inline
from .state.values import CannotSnapshot, decode, encode

_MOST_STARTS = 4


def random_now(probe: Probe) -> Any:
    return encode(RandomState.now(probe.gpu).as_text(), inline)


def set_random(state: Any) -> None:
    RandomState.from_text(decode(state, TensorTable().get)).restore()


class Draws:
    """How far one iterator has come.

    A DataLoader's order comes from the random state as its pass begins. So that state is kept for
    the last few draws in which one began, as it does inside `cycle(loader)`.
    """

    __slots__ = ("count", "starts")

    def __init__(self) -> None:
        self.count = 0
        self.starts: dict[int, Any] = {}

    def encoded(self) -> dict[str, Any]:
        return {"count": self.count, "starts": [list(each) for each in self.starts.items()]}


class Positions:
    """Knows the `Draws` of each iterator that a rewritten `next` has seen."""

    def __init__(self, probe: Probe, data: DataPosition) -> None:
        self._probe = probe
        self.data = data
        self._weak: weakref.WeakKeyDictionary[Any, Draws] = weakref.WeakKeyDictionary()
        self._by_call: dict[Any, tuple[Any, Draws]] = {}  # those that allow no weak reference
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._beginning: list[Any] = []
        self._made = 0
        self._wanted: Any = None  # in a resume: the random state for a pass that begins now
        self.by_line: dict[tuple[Any, int], Draws] = {}  # of what each line has drawn from last
        self.passes_in_draws = 0
        self._skipped = 0
        probe.events.activity.listen(lambda facts: facts.update(skipped=self._skipped))
        probe.patcher.wrap(table.NEW_LOADER, after=self._number_loader)
        probe.patcher.wrap(table.START_PASS, self._before_pass, self._after_pass)

    def note_draw(self, key: Any, iterator: Any, code: Any) -> None:
        draws = self._draws_of(iterator)
        if draws is None:
            draws = Draws()
            self._remember(iterator, draws, key)
        if not draws.count:
            draws.starts[0] = random_now(self._probe)
        draws.count += 1
        self.by_line[code, key[2]] = draws

    def _remember(self, iterator: Any, draws: Draws, key: Any) -> None:
        try:
            self._weak[iterator] = draws
        except TypeError:
            self._by_call[key] = (iterator, draws)

    def _draws_of(self, iterator: Any) -> Draws | None:
        with suppress(TypeError):
            if iterator in self._weak:
                return self._weak[iterator]
        return next((draws for each, draws in self._by_call.values() if each is iterator), None)

    def let_go(self) -> None:
        self._by_call = {}
        self.by_line = {}

    def _number_loader(self, call: Call, _: None) -> None:
        self._loaders[self._made] = call.args[0]
        self._made += 1

    def _before_pass(self, call: Call) -> None:
        if "numpy" not in sys.modules:
            return
        if self._wanted is not None:
            set_random(self._wanted)
            self._wanted = None
        loader = call.args[0]
        number = next((n for n, each in self._loaders.items() if each is loader), None)
        generator = getattr(loader, "generator", None)
        own = generator and encode(generator.get_state(), inline)
        self._beginning = [number, random_now(self._probe), own]
        lines = ((frame.f_code, frame.f_lineno) for frame in outwards(sys._getframe()))
        for draws in (each for each in map(self.by_line.get, lines) if each and each.count):
            draws.starts.setdefault(draws.count - 1, self._beginning[1])
            draws.starts = dict(list(draws.starts.items())[-_MOST_STARTS:])
            self.passes_in_draws += 1

    def _after_pass(self, _: Call, iterator: Any) -> None:
        with suppress(TypeError):
            self._passes[iterator] = self._beginning
            self._weak.pop(iterator, None)  # persistent workers keep their iterator

    def count_of(self, iterator: Any) -> int | None:
        """A DataLoader's own count also has the draws of code that is not rewritten."""
        with suppress(TypeError, KeyError):
            if iterator in self._passes:
                return int(vars(iterator)["_num_yielded"])
        draws = self._draws_of(iterator)
        return draws.count if draws else None

    def position_of(self, iterator: Any) -> dict[str, Any] | None:
        count = self.count_of(iterator)
        if count is None:
            return None
        position = {**(self._draws_of(iterator) or Draws()).encoded(), "count": count}
        with suppress(TypeError):
            position["pass"] = self._passes.get(iterator)
        return position

    # In a resumed job.

    def at_position(self, iterator: Any, position: dict[str, Any], is_new: bool) -> Any:
        """Draws from the iterator, and returns it. One that `is_new` has taken its place since."""
        if position.get("pass") and (is_new or not hasattr(iterator, "__next__")):
            iterator = self._begin_again(*position["pass"])
        if not hasattr(iterator, "__next__"):
            return None
        draws = self._draws_of(iterator) or Draws()
        draws.count = self.count_of(iterator) or 0
        self.draw_up_to(iterator, draws, position)
        self._remember(iterator, draws, id(iterator))
        return iterator

    def _begin_again(self, number: int | None, random: Any, own: Any) -> Any:
        loader = self._loaders.get(number) if number is not None else None
        if loader is None:
            raise CannotSnapshot("the job has not made its DataLoader again")
        if own:
            loader.generator.set_state(decode(own, TensorTable().get))
        set_random(random)
        return iter(loader)

    def draw_up_to(self, iterator: Any, draws: Draws, position: dict[str, Any]) -> bool:
        """Returns whether the iterator had that many items. The job too may have drawn past it."""
        has_all = True
        starts = dict(position["starts"])
        while draws.count < position["count"]:
            self._wanted = starts.get(draws.count)
            if self._wanted is not None:
                set_random(self._wanted)
            has_all &= next(iterator, self) is not self
            draws.count += 1
            self._skipped += 1
        self._wanted = None
        draws.starts = starts
        return has_all
