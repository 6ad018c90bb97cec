"""Rewrites a module's chosen loops so that they report to `__mendrun__`, and do nothing else anew.

    for x in xs:          try:
        ...                   for x in __mendrun__.get(("for", ...), xs):
                                  ...
                          finally:
                              __mendrun__.get(("leave", ...), None)

A `while` gets such a call before it, in its condition and after it. `next(it)` gets one around
`it`, and so does `for x in islice(it, n)`. Each call has the form of `dict.get`. So a function that
is pickled for another process takes an empty dict along in the hooks' place, and works there as it
was written.
"""

from __future__ import annotations

import ast
import os
from collections import Counter
from typing import Any

from .candidates import Candidates

HOOKS = "__mendrun__"


def rewritten(tree: ast.Module, path: str, hooks_module: str) -> ast.Module | None:
    """Changes the tree, or returns None if it has no such loop.

    The hooks are `HOOKS` in the module of that name, which must have been imported.
    """
    chosen = Candidates(tree)
    if not chosen.loops:
        return None
    _Rewriter(chosen.loops, chosen.draws, chosen.iterators, os.path.basename(path)).visit(tree)
    statement = ast.parse(f"{HOOKS} = __import__('sys').modules[{hooks_module!r}].HOOKS").body[0]
    index = _after_preamble(tree)
    tree.body.insert(index, _at(statement, tree.body[index]))
    return tree


def report_loops(tree: ast.AST, loops: dict[ast.AST, str], file: str) -> None:
    """`loops` has the name of each one's function."""
    _Rewriter(loops, set(), {}, file).visit(tree)


class _Rewriter(ast.NodeTransformer):
    """Names a loop by its file, its function and its number there, which most edits leave alone."""

    def __init__(
        self,
        loops: dict[ast.AST, str],
        draws: set[ast.AST],
        iterators: dict[ast.AST, ast.AST],
        file: str,
    ) -> None:
        self._draws = draws
        self._iterators = iterators
        self._names = {}
        counts: Counter[str] = Counter()
        for loop, function in loops.items():
            counts[function] += 1
            self._names[loop] = f"{file}:{function}:{counts[function]}"

    def visit(self, node: ast.AST) -> Any:
        new = super().visit(node)
        loop = self._iterators.get(node)
        return self._hook("iterator", loop, new) if loop else new

    def visit_For(self, loop: ast.For) -> Any:
        self.generic_visit(loop)
        if loop not in self._names:
            return loop
        loop.iter = self._hook("for", loop, loop.iter)
        return self._followed(loop, [loop])

    def visit_While(self, loop: ast.While) -> Any:
        self.generic_visit(loop)
        if loop not in self._names:
            return loop
        head = self._hook("head", loop, _at(ast.Constant(True), loop.test))
        loop.test = ast.copy_location(ast.BoolOp(ast.And(), [head, loop.test]), loop.test)
        return self._followed(loop, [self._statement("while", loop), loop])

    def visit_Call(self, call: ast.Call) -> Any:
        self.generic_visit(call)
        if call in self._draws:
            call.args[0] = self._hook("next", call, call.args[0])
        return call

    def _followed(self, loop: ast.stmt, body: list[ast.stmt]) -> ast.Try:
        return ast.copy_location(ast.Try(body, [], [], [self._statement("leave", loop)]), loop)

    def _statement(self, moment: str, loop: Any) -> ast.stmt:
        head = getattr(loop, "target", None) or loop.test
        call = self._hook(moment, loop, _at(ast.Constant(None), head))
        return ast.copy_location(ast.Expr(call), head)

    def _hook(self, moment: str, node: Any, value: ast.expr) -> ast.Call:
        key: Any = (moment, self._names.get(node, ""), node.lineno)
        function = ast.Attribute(ast.Name(HOOKS, ast.Load()), "get", ast.Load())
        call = _at(ast.Call(function, [ast.Constant(key)], []), value)
        call.args.append(value)
        return call  # type: ignore[no-any-return]


def _at(new: Any, old: Any) -> Any:
    """Puts new nodes on the first line of an old one."""
    for node in ast.walk(new):
        ast.copy_location(node, old)
        if isinstance(node, ast.Attribute):  # a method's call is placed where its name ends
            node.end_lineno = node.lineno
            node.end_col_offset = node.col_offset + len(node.attr)
    return new


def _after_preamble(tree: ast.Module) -> int:
    """Finds the first statement after the docstring and the imports from `__future__`."""
    start = int(ast.get_docstring(tree, clean=False) is not None)
    later = enumerate(tree.body[start:], start)
    return next(index for index, node in later if getattr(node, "module", "") != "__future__")
