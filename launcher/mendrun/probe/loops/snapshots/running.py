"""Follows the rewritten loops as they run: which are open, and which pass each is in."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections import Counter
from itertools import chain, islice, repeat
from typing import Any, Protocol

from ...context import Probe
from ...hooks import is_from_signal_handler
from ...training.steps import Steps
from .calls import CallFacts
from .data.positions import Draws, Positions
from .state.capture import StateMark, StateNode
from .state.tensors import TensorTable
from .state.values import is_plain_iterator

_MOST_IDLE_VISITS = 20  # after so many in a row without an update, a loop does not train
_MOST_IDLE_TOP_VISITS = 4  # each costs a look at all of the job's objects
_MOST_TRAININGS = 6  # outermost loops that train, one after the other; each costs such a look too
_FEWEST_PASSES = 4  # a loop that twice ends after fewer is a part of its parent's step

HOOKS: Any = {}  # what rewritten modules report to


class Site:
    """One loop in the source."""

    def __init__(self, name: str, file: str, line: int) -> None:
        self.name = name
        self.file = file
        self.line = line
        self.has_trained = False
        self.idle_visits = 0
        self.short_visits = 0
        self.calls: list[CallFacts] = []  # of its followed visits as an outermost loop

    def __str__(self) -> str:
        return f"the loop on line {self.line} of {self.name.partition(':')[0]}"


class Level:
    """One visit of a loop. A snapshot can be taken at any of its heads."""

    def __init__(self, site: Site, visit: int, frame: Any, updates: int) -> None:
        self.site = site
        self.visit = visit  # counted in its parent's pass
        self.call: CallFacts = {}  # what sets it apart from the earlier visits of an outermost loop
        self.frame = frame
        self.draws = Draws()  # one for each pass that has begun
        self.numbers: range | None = None  # what it goes over, if that is a range
        self.iterators: list[Any] = []  # as it begins: those that it shares with other loops
        self.is_bare = False  # nothing wraps that range, so a resume can put another in its place
        self.updates_at_entry = updates
        self.updates_at_head = updates
        self.handled_error = sys.exc_info()[1]
        self.has_inner = False  # a loop inside it has trained
        self.visits: Counter[str] = Counter()  # of the loops inside this pass
        self.optimizers_before = 0
        # For a resume, which runs again the code between a head and the loop inside.
        self.entry_random: Any = None
        self.entry: StateMark | None = None
        self.head_random: Any = None
        self.head_state: tuple[list[StateNode], TensorTable] | None = None
        self.made_earlier: set[int] = set()  # the ids of objects that it will not have whole


class LoopListener(Protocol):
    def is_awaited(self, site: Site, visit: int) -> bool: ...
    def entered(self, level: Level) -> None: ...
    def at_head(self, level: Level, iterator: Any) -> None: ...
    def left(self, level: Level, error: BaseException | None) -> None: ...
    def failed(self, error: Exception) -> None: ...


class RunningLoops:
    """Has the levels of the main thread. After an error of its own, it does nothing more."""

    def __init__(
        self, probe: Probe, steps: Steps, positions: Positions, listener: LoopListener
    ) -> None:
        self._probe = probe
        self._hooks = probe.hooks
        self._steps = steps
        self._listener = listener
        self._thread = get_ident()  # 0 once it is off
        self._sites: dict[str, Site] = {}
        self._top_visits: Counter[str] = Counter()
        self._trainings = 0
        self._iterators: dict[str, list[Any]] = {}  # of the loop that is about to begin
        self.positions = positions
        self.levels: list[Level] = []
        self.follows_all = False  # only loops that are known to train report to it
        probe.events.forked.listen(self.turn_off)

    def __reduce__(self) -> Any:
        return dict, ()

    def turn_on(self) -> None:
        """Begins anew, as for a framework's next training."""
        self._thread = get_ident()
        self._sites = {}
        self._top_visits.clear()

    def turn_off(self) -> None:
        self._thread = 0
        self.levels = []
        self._iterators = {}
        self.positions.let_go()

    def get(self, key: tuple[str, str, int], value: Any) -> Any:
        """Is what rewritten code calls. It returns `value`, or an iterator that stands for it."""
        hooks = self._hooks
        if hooks.is_compiling() or self._thread != get_ident():
            return value
        set_eval_frame = hooks.set_eval_frame
        compiler = set_eval_frame and set_eval_frame(None)
        try:
            return self._take(key, value, sys._getframe(1))
        except Exception as error:  # whatever went wrong, it is not the job's problem
            self._fail(error)
            return value
        finally:
            if compiler is not None and set_eval_frame:
                set_eval_frame(compiler)

    def at_head(self, level: Level, iterator: Any) -> Any:
        """Runs before each draw of a `for` loop, and before each test of a `while` loop."""
        if self._thread:
            set_eval_frame = self._hooks.set_eval_frame
            compiler = set_eval_frame and set_eval_frame(None)
            try:
                level.updates_at_head = self._probe.updates + self._steps.repeated
                if level.visits:
                    level.visits.clear()
                self._listener.at_head(level, iterator)
                level.draws.count += 1
            except Exception as error:
                self._fail(error)
            finally:
                if compiler is not None and set_eval_frame:
                    set_eval_frame(compiler)
        return iterator

    def _fail(self, error: Exception) -> None:
        if is_from_signal_handler(error):
            raise error
        self.turn_off()
        self._hooks.guard(self._listener.failed)(error)

    def _take(self, key: tuple[str, str, int], value: Any, frame: Any) -> Any:
        moment, name, line = key
        level = self.levels[-1] if self.levels else None
        if moment == "next":
            self.positions.note_draw(value, frame.f_code, line or frame.f_lineno)
        elif moment == "iterator":
            return self._counted(name, value) if is_plain_iterator(value) else value
        elif moment in ("for", "while"):
            return self._enter(name, line, value, frame, moment == "for")
        elif level and level.frame is frame and level.site.name == name:
            self.at_head(level, None) if moment == "head" else self._leave(level)
        return value

    def _counted(self, loop: str, iterator: Any) -> Any:
        """Only a loop that may train pays for a call at each draw: others may draw tokens."""
        noted = map(next, map(self.get, repeat(("next", "", 0)), repeat(iterator)))
        if loop:
            self._iterators.setdefault(loop, []).append(iterator)
            return noted
        return chain(islice(noted, 1), self.positions.counted(iterator))

    def _enter(self, name: str, line: int, items: Any, frame: Any, is_for: bool) -> Any:
        site = self._sites.get(name) or Site(name, frame.f_code.co_filename, line)
        self._sites[name] = site
        visits = self.levels[-1].visits if self.levels else self._top_visits
        visits[name] += 1
        iterators = self._iterators.pop(name, [])
        if not (self._listener.is_awaited(site, visits[name]) or self._may_follow(site)):
            return items
        level = Level(site, visits[name], frame, self._steps.updates_made)
        bare = getattr(items, "__dict__", {}).get("iterable", items)  # as inside tqdm
        level.numbers = bare if type(bare) is range else None
        level.is_bare = type(items) is range
        level.iterators = iterators
        self.levels.append(level)
        self._listener.entered(level)
        level.draws.iterators = list(map(self.positions.position_of, iterators))
        level.iterators = []
        if not is_for:
            return items
        items = level.numbers if level.is_bare else items
        self.positions.loops_by_line[frame.f_code, line] = level.draws
        # All of this is compiled code, so that no frame of mendrun's lies under the job's iterator.
        same_iterator = chain.from_iterable(map(repeat, map(iter, [items])))
        return map(next, map(self.at_head, repeat(level), same_iterator))

    def _may_follow(self, site: Site) -> bool:
        """A resume runs again the code that leads to a loop. Within a pass, that must not train."""
        if self.follows_all:
            return True
        if not {"torch.nn", "numpy"} <= sys.modules.keys() or site.short_visits >= 2:
            return False
        if not self.levels:
            return self._trainings < _MOST_TRAININGS and site.idle_visits < _MOST_IDLE_TOP_VISITS
        has_trained = self._steps.updates_made != self.levels[-1].updates_at_head
        return not (has_trained or self._steps.pending or site.idle_visits >= _MOST_IDLE_VISITS)

    def _leave(self, level: Level) -> None:
        site = level.site
        updates = self._steps.updates_made - level.updates_at_entry
        site.has_trained |= updates > 0
        site.idle_visits = 0 if updates else site.idle_visits + 1
        if self._steps.pending and not site.has_trained:  # it goes over micro-batches
            site.idle_visits = _MOST_IDLE_VISITS
        if updates and len(self.levels) > 1 and not self.follows_all:
            # One update is that of a step's micro-batches. Several may each have a few of them.
            is_short = updates == 1 or max(updates, level.draws.count - 1) < _FEWEST_PASSES
            site.short_visits = site.short_visits + 1 if is_short else 0
            self.levels[-2].has_inner = site.short_visits < 2
        error = sys.exc_info()[1]
        self._listener.left(level, None if error is level.handled_error else error)
        level.frame = level.handled_error = None
        if self.levels:
            self.levels.pop()
        if not self.levels and self._steps.updates_made:
            self._trainings += updates > 0
            self.positions.let_go()
