"""Finds the setting that the script's training loop starts at, and its value for a resume.

Many scripts load a checkpoint, but take their first epoch from an option of its own:
`for epoch in range(args.start_epoch, args.epochs)`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ...frames import Line, user_frames, variables_of
from ...protocol import LoopStart
from .source_loops import loops_in

_START = re.compile(r"(?:[\w.]+\.)?(\w+)( \+ 1)?")


class _LoopAtDepth(NamedTuple):
    """A loop that is running, in the frame at this depth."""

    depth: int
    node: ast.For | ast.While


def loop_start(at_update: list[Line], options: Collection[str]) -> LoopStart | None:
    """Finds where the running loop is.

    `at_update` is the user's stack at the first update, outermost first.
    """
    frames = user_frames()
    here = [(frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames]
    training = _loops(at_update)
    shared = [loop for loop in _loops(here) if loop in training]
    for loop in shared:
        node = loop.node
        if not (isinstance(node, ast.For) and isinstance(node.target, ast.Name)):
            continue
        header = _start_of(node)
        if header and header[1].lower() in options:
            value = _variable(frames[loop.depth], node.target.id)
            is_midway = loop is not shared[-1]
            is_over = not is_midway and _is_below(here, at_update)
            if type(value) is int:
                return LoopStart(header[1], value + is_over - bool(header[2]), is_midway)
    return None


def _start_of(loop: ast.For) -> re.Match[str] | None:
    """Matches the start of a range that counts in ones, perhaps inside a progress bar."""
    for call in ast.walk(loop.iter):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("range"):
            return _START.fullmatch(ast.unparse(call.args[0])) if len(call.args) == 2 else None
    return None


def _loops(stack: list[Line]) -> list[_LoopAtDepth]:
    """Lists the loops around a stack's lines, outermost first."""
    return [
        _LoopAtDepth(depth, node)
        for depth, (path, line) in enumerate(stack)
        for node in loops_in(path)
        if node.lineno < line <= (node.end_lineno or 0)
    ]


def _is_below(here: list[Line], at_update: list[Line]) -> bool:
    return [line for _, line in here] > [line for _, line in at_update]


def _variable(frame: Any, name: str) -> Any:
    is_local = name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars)
    return (variables_of(frame) if is_local else frame.f_globals).get(name)
