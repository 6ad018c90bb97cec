"""Says where a hand-written loop is: the loops around it, and their variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...device import weak_reference
from ...frames import (
    COMMANDS,
    PROBE,
    STANDARD_LIBRARY,
    is_library,
    outwards,
    user_frames,
    variables_of,
)
from .source_loops import SourceLoop, loops_at
from .variables import digest

Place = tuple[Any, int]  # a frame's code, and its line


class CallStack(NamedTuple):
    """The calls that lead to one moment of a training, outermost first."""

    places: list[Place]
    variables: dict[str, Any]  # by `function:name`

    def loops(self, outside: Iterable[SourceLoop] = ()) -> list[SourceLoop]:
        """Lists the running loops.

        `outside` has those over folds or trials, in which the training was made.
        """
        known = {id(loop.node) for loop in outside}
        found = (loop for code, line in self.places for loop in loops_at(code, line))
        return [loop for loop in found if id(loop.node) not in known]

    def name_of(self, loop: SourceLoop) -> str:
        """Names one call of that loop, alike in any launch."""
        lines = []
        for code, line in self.places:
            if any(each.node is loop.node for each in loops_at(code, line)):
                break
            lines.append(line)
        return digest((lines, loop.node.lineno))


def current_stack(with_variables: bool = True) -> CallStack:
    frames = [frame for frame in outwards(sys._getframe()) if _may_train(frame.f_code)][::-1]
    variables = {}
    for frame in frames if with_variables else ():
        code = frame.f_code
        if not is_library(code.co_filename) or loops_at(code, frame.f_lineno):
            named = variables_of(frame).items()
            variables.update({f"{code.co_name}:{name}": value for name, value in named})
    return CallStack([(frame.f_code, frame.f_lineno) for frame in frames], variables)


class OuterObjects:
    """The objects in the user's frames around a framework's loop. It keeps none of them alive."""

    def __init__(self) -> None:
        self._references: dict[str, Any] = {}
        for frame in user_frames():
            for name, value in variables_of(frame).items():
                if reference := weak_reference(value):
                    self._references[f"{frame.f_code.co_name}:{name}"] = reference

    def alive(self) -> dict[str, Any]:
        return {name: reference() for name, reference in self._references.items()}


def stack_of(error: BaseException) -> CallStack:
    import traceback

    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return CallStack([place for place in places if _may_train(place[0])], {})


def _may_train(code: Any) -> bool:
    """Tells whether this code may hold a training loop.

    A library's loop counts too, as ultralytics' does.
    """
    path = code.co_filename
    torch = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    is_standard = path.startswith(STANDARD_LIBRARY) and "-packages/" not in path
    is_ours = path.startswith((torch, PROBE, "<frozen")) or os.path.dirname(path) == COMMANDS
    return not (is_standard or is_ours)
