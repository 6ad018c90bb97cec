"""Says where a hand-written loop is: its counters, its variables and its place in the data."""

from __future__ import annotations

import math
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..context import Probe
from ..frames import COMMANDS, PROBE, STANDARD_LIBRARY, is_library, outwards, variables_of
from ..hooks import Call
from .loops import Loop, loops_at
from .variables import bytes_digest

Place = tuple[Any, int]  # a frame's code, and its line


class Stack(NamedTuple):
    """The calls that lead to one moment of a training, outermost first."""

    places: list[Place]
    variables: dict[str, Any]  # by `function:name`

    def loops(self, outside: Iterable[Loop] = ()) -> list[Loop]:
        """`outside` has those over folds or trials, in which the training was made."""
        known = {id(loop.node) for loop in outside}
        found = (loop for code, line in self.places for loop in loops_at(code, line))
        return [loop for loop in found if id(loop.node) not in known]

    def name_of(self, loop: Loop) -> str:
        """The same for one call of that loop in any launch."""
        lines = []
        for code, line in self.places:
            if any(each.node is loop.node for each in loops_at(code, line)):
                break
            lines.append(line)
        return bytes_digest(repr((lines, loop.node.lineno)).encode())


def current_stack(with_variables: bool = True) -> Stack:
    frames = [frame for frame in outwards(sys._getframe()) if _may_train(frame.f_code)][::-1]
    variables = {}
    for frame in frames if with_variables else ():
        code = frame.f_code
        if not is_library(code.co_filename) or loops_at(code, frame.f_lineno):
            named = variables_of(frame).items()
            variables.update({f"{code.co_name}:{name}": value for name, value in named})
    return Stack([(frame.f_code, frame.f_lineno) for frame in frames], variables)


def stack_of(error: BaseException) -> Stack:
    import traceback

    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return Stack([place for place in places if _may_train(place[0])], {})


def _may_train(code: Any) -> bool:
    """A library's loop counts too, as ultralytics' does."""
    path, torch = code.co_filename, os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    is_standard = path.startswith(STANDARD_LIBRARY) and "-packages/" not in path
    is_ours = path.startswith((torch, PROBE, "<frozen")) or os.path.dirname(path) == COMMANDS
    return not (is_standard or is_ours)


class DataPosition:
    """Follows the DataLoader that gave the last batch outside an evaluation."""

    def __init__(self, probe: Probe) -> None:
        self._iterator: Any = lambda: None
        self.has_loader = self.is_shuffled = False
        probe.on("batch_loaded", self._note)

    def _note(self, call: Call) -> None:
        iterator = call.args[0]
        if iterator is not self._iterator() and sys.modules["torch"].is_grad_enabled():
            self._iterator, self.has_loader = weakref.ref(iterator), True

    def note_step(self) -> None:
        if (iterator := self._iterator()) is not None:
            sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
            self.is_shuffled = type(sampler).__name__.endswith("RandomSampler")

    def batches_left(self) -> float:
        """In the pass that is under way; infinite for a stream."""
        iterator = self._iterator()
        if iterator is None:
            return 0
        sampler, data = iterator._index_sampler, sys.modules["torch"].utils.data
        # A sampler of the job's own could take long over its length, or draw random numbers.
        is_counted = type(sampler) is data.BatchSampler and type(sampler.sampler) in (
            data.RandomSampler,
            data.SequentialSampler,
            data.DistributedSampler,
        )
        return max(0, len(sampler) - iterator._num_yielded) if is_counted else math.inf
