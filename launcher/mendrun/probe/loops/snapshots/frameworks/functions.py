"""Rewrites single functions of a framework, since its whole modules would take a second."""

from __future__ import annotations

import ast
import inspect
import os
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ..source.rewrite import HOOKS, report_loops


def is_rewritten(code: CodeType) -> bool:
    return HOOKS in code.co_names


def follow_loops(method: Any, depth: int, hooks: Any) -> bool:
    """Has the method's loops report to `hooks`, down to that depth. Returns whether they do."""
    function = inspect.unwrap(method)
    code = function.__code__
    if function.__globals__.get(HOOKS, hooks) is not hooks:  # its module is the job's own
        return False
    if is_rewritten(code):
        return True
    try:
        lines, first = inspect.getsourcelines(code)
        # In a class, as before, and on the same lines.
        owner = function.__qualname__.split(".")[-2]
        tree = ast.parse(f"class {owner}:" + "\n" * (first - 1) + "".join(lines))
    except (OSError, SyntaxError, IndexError):  # it was made by `exec`, or outside a class
        return False
    if _compiled(tree, code).co_names != code.co_names:  # the file has changed since
        return False
    loops = dict.fromkeys(_loops_down_to(tree, depth), code.co_name)
    report_loops(tree, loops, f"{os.path.basename(code.co_filename)}:{owner}")
    function.__globals__[HOOKS] = hooks
    function.__code__ = _compiled(tree, code)
    return bool(loops)


def _loops_down_to(node: ast.AST, depth: int) -> Iterator[ast.AST]:
    """Takes the longest at each depth. Older releases have short ones beside it."""
    inner = (each for each in ast.walk(node) if isinstance(each, (ast.For, ast.While)))
    loops = [each for each in inner if each is not node]
    if loops and depth:
        yield (longest := max(loops, key=lambda each: (each.end_lineno or 0) - each.lineno))
        yield from _loops_down_to(longest, depth - 1)


def _compiled(tree: ast.Module, like: CodeType) -> CodeType:
    code = compile(tree, like.co_filename, "exec", dont_inherit=True)
    (owner,) = _codes_in(code)
    return next(each for each in _codes_in(owner) if each.co_name == like.co_name)


def _codes_in(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]
