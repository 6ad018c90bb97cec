"""Records the state of learning rate schedulers, and tells whether a rebuilt one is set alike."""

from __future__ import annotations

import functools
import marshal
import math
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call

State = dict[str, Any]

_NO_EFFECT = ("_step_count", "_get_lr_called_within_step", "_is_initial", "verbose")
_NEXT_STEPS = 200
_STEPS_AT_JUMP = 4
_JUMPS = sorted({int(_NEXT_STEPS * 1.3**power) for power in range(42)})
_MOST_ITEMS = 256
_INNER = "_schedulers"
_INPUTS = "=inputs"


class Schedules:
    """Knows the schedulers of this process, without keeping one alive."""

    def __init__(self, probe: Probe) -> None:
        self._made: list[Any] = []
        for row in table.NEW_SCHEDULERS:
            probe.patcher.wrap(row, after=self._note)

    def _note(self, call: Call, _: None) -> None:
        others = [each for each in self._made if each() is not None and each() is not call.args[0]]
        self._made = [*others, weakref.ref(call.args[0])]

    def _of(self, optimizers: list[Any]) -> list[Any]:
        """Lists these optimizers' schedulers, without those that another one steps."""
        alive = [scheduler for each in self._made if (scheduler := each()) is not None]
        inner = {id(each) for scheduler in alive for each in vars(scheduler).get(_INNER, ())}
        groups = {id(group) for optimizer in optimizers for group in optimizer.param_groups}
        return [
            each
            for each in alive
            if id(each) not in inner
            and any(id(group) in groups for group in getattr(each.optimizer, "param_groups", ()))
        ]

    def _by_count(self, optimizers: list[Any]) -> list[Any]:
        return [each for each in self._of(optimizers) if _is_by_count(each)]

    def by_metric(self, optimizers: list[Any]) -> dict[str, Any]:
        """Names the schedulers that go by a metric.

        Their rates cannot be foreseen, so they are compared as the job's variables are.
        """
        found = [each for each in self._of(optimizers) if not _is_by_count(each)]
        return {f":{type(each).__name__}": each for each in found}

    def classes(self, optimizers: list[Any]) -> tuple[str, ...]:
        return tuple(type(each).__name__ for each in self._of(optimizers))

    def state(self, optimizers: list[Any]) -> str:
        states = [_state_of(each) for each in self._by_count(optimizers)]
        return marshal.dumps(states, 2).hex() if states else ""

    def difference(self, optimizers: list[Any], recorded: str, may_lag: bool) -> str:
        """Says how they differ from the recorded ones. It runs copies, so it is only for a resume.

        With `may_lag`, the recorded ones may have had one more step to make.
        """
        live = self._by_count(optimizers)
        states = marshal.loads(bytes.fromhex(recorded))
        for scheduler, state in zip(live, states if len(states) == len(live) else ()):  # noqa: B905
            own = _state_of(scheduler)
            # Another function cannot be given the recorded position, so only its rates can tell.
            if own == state or _inputs(own) != _inputs(state):
                continue
            if all(_differs(scheduler, state, lag) for lag in range(1 + may_lag)):
                return (
                    f"its {type(scheduler).__name__} is set to give other rates from here on (it is"
                    f" at step {own.get('last_epoch')}, and was at {state.get('last_epoch')})"
                )
        return ""


def _is_by_count(scheduler: Any) -> bool:
    """Tells whether it goes by its steps, and not by a metric."""
    return all(kind.__name__ != "ReduceLROnPlateau" for kind in type(scheduler).__mro__)


def _state_of(scheduler: Any) -> State:
    fields = {name: value for name, value in vars(scheduler).items() if name not in _NO_EFFECT}
    state = {
        name: dict(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if _is_plain(value)
    }
    state[_INNER] = [_state_of(each) for each in fields.get(_INNER, ())]
    functions = fields.get("lr_lambdas", ())
    state[_INPUTS] = [type(scheduler).__name__, *(n for f in functions for n in _numbers_of(f))]
    return state


def _inputs(state: State) -> list[Any]:
    return [state[_INPUTS], *map(_inputs, state[_INNER])]


def _is_plain(value: Any) -> bool:
    items = [*value, *value.values()] if isinstance(value, dict) else value
    if type(items) in (list, tuple):
        return len(items) <= _MOST_ITEMS and all(type(each) in (int, float) for each in items)
    return type(value) in (int, float, bool, str)


def _numbers_of(function: Any) -> list[Any]:
    """Lists the numbers that a LambdaLR's function takes from its surroundings."""
    if isinstance(function, functools.partial):
        values = [*function.args, *function.keywords.values()]
    elif isinstance(function, FunctionType):
        names = function.__code__.co_names
        values = [function.__globals__.get(name) for name in names]
        values += [*(function.__defaults__ or ()), *map(_content, function.__closure__ or ())]
        owners = [vars(each) for each in values if type(each).__name__.endswith("Namespace")]
        values += [owner.get(name) for owner in owners for name in names]
    else:
        values = list(getattr(function, "__dict__", {}).values())
    return [value for value in values if type(value) in (int, float)]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _differs(scheduler: Any, state: State, lag: int) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for jump in (0, *_JUMPS, *_turning_points(state)):
            steps = _STEPS_AT_JUMP if jump else _NEXT_STEPS
            now = _rates(_copy_of(scheduler, None), jump, steps)
            earlier = _copy_of(scheduler, state)
            _rates(earlier, 0, lag)  # before the jump, since a rate may follow from the last one
            before = _rates(earlier, jump, steps)
            pairs = zip(now, before)  # noqa: B905
            if not all(all(map(_is_close, one, other)) for one, other in pairs):
                return True
    return False


def _is_close(one: float, other: float) -> bool:
    """Compares two rates.

    A rate that was worked out anew differs in its last digits from one that was stepped to.
    """
    return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-15)


def _turning_points(state: State) -> Iterator[int]:
    """Jumps to just before each milestone or period that it has."""
    position = state.get("last_epoch", 0)
    for value in state.values():
        for number in value if isinstance(value, (list, tuple, dict)) else [value]:
            if type(number) is int and number > _NEXT_STEPS and type(position) is int:
                yield max(0, number - position % number - 2)


def _copy_of(scheduler: Any, state: State | None, optimizer: Any = None) -> Any:
    """Copies a scheduler, as it was then if `state` is given, onto an optimizer of its own."""
    if optimizer is None:
        groups = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
        rates = (state or {}).get("_last_lr", ())
        for index, group in enumerate(groups):
            group["lr"] = float(rates[index] if index < len(rates) else group["lr"])
        optimizer = SimpleNamespace(param_groups=groups, defaults={}, step=None)
    twin = object.__new__(type(scheduler))
    for name, value in vars(scheduler).items():
        then = (state or {}).get(name, value)
        is_counter = isinstance(value, Counter)  # as MultiStepLR's milestones are
        vars(twin)[name] = (
            Counter(then) if is_counter else list(then) if type(then) is list else then
        )
    twin.optimizer = optimizer
    inner = enumerate(vars(scheduler).get(_INNER, ()))
    vars(twin)[_INNER] = [_copy_of(s, state and state[_INNER][i], optimizer) for i, s in inner]
    return twin


def _rates(scheduler: Any, jump: int, steps: int) -> list[list[float]]:
    """Lists the next rates, and fewer where the schedule ends with an error, as OneCycleLR's."""
    found = []
    try:
        for each in (scheduler, *scheduler._schedulers):
            each.last_epoch = getattr(each, "last_epoch", 0) + jump
        for _ in range(steps):
            scheduler.step()
            found.append([float(group["lr"]) for group in scheduler.optimizer.param_groups])
    except Exception:  # a scheduler of the job's own may raise anything
        pass
    return found
