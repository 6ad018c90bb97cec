"""Finds the variables whose value at a loop's head nothing reads, such as the last step's loss."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from ....training.script.source import parse

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@functools.lru_cache(maxsize=16)
def dead_variables(path: str, line: int) -> frozenset[str]:
    """Names those that the loop on that line sets before it reads them, as does what follows it."""
    tree = parse(path)
    loops = (node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While)))
    loop = next((node for node in loops if node.lineno == line), None)
    if loop is None:
        return frozenset()
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    around = [each for each in functions if each.lineno <= line <= (each.end_lineno or 0)]
    scope: Any = max(around, key=lambda node: node.lineno, default=tree)
    one_pass = _Reads()
    one_pass.visit(loop)
    rest = _Reads(without=loop)
    rest.visit_all(scope.body)
    return frozenset(one_pass.ever_set - one_pass.unset - rest.unset)


@functools.lru_cache(maxsize=64)
def carried_variables(path: str, line: int) -> frozenset[str]:
    """Names those that a pass of a loop around that line reads before it sets them."""
    names: set[str] = set()
    for node in ast.walk(parse(path)):
        if isinstance(node, (ast.For, ast.While)) and node.lineno <= line <= (node.end_lineno or 0):
            one_pass = _Reads()
            one_pass.visit(node)
            names |= one_pass.unset
    return frozenset(names)


class _Reads:
    """Collects the names that are read before they are sure to be set. Each loop makes a pass."""

    def __init__(self, without: Any = None) -> None:
        self._without = without  # what this sets is taken to be unset after it
        self._set: set[str] = set()
        self.ever_set: set[str] = set()
        self.unset: set[str] = set()

    def visit_all(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            self.visit(node)

    def visit(self, node: Any) -> None:
        if node is self._without:
            self._set = set()
            self.visit_all(node.orelse)
        elif isinstance(node, ast.Name):
            self._name(node.id, is_read=not isinstance(node.ctx, ast.Store))
        elif isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS)):
            free = _free_names(node)
            self.unset |= free if isinstance(node, _FUNCTIONS) else free - self._set
            if isinstance(node, ast.FunctionDef):
                self._name(node.name, is_read=False)
        elif isinstance(node, ast.If):
            self.visit(node.test)
            self._either([node.body, node.orelse])
        elif isinstance(node, ast.Try):
            self._either([[*node.body, *node.orelse], *([each] for each in node.handlers)])
            self.visit_all(node.finalbody)
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                self._name(node.target.id, is_read=True)
            self.visit_all(_in_order(node))

    def _name(self, name: str, is_read: bool) -> None:
        if not is_read:
            self._set.add(name)
            self.ever_set.add(name)
        elif name not in self._set:
            self.unset.add(name)

    def _either(self, branches: list[list[Any]]) -> None:
        before = self._set
        after = []
        for branch in branches:
            self._set = set(before)
            self.visit_all(branch)
            after.append(self._set)
        self._set = set.intersection(*after)


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a node's children as Python runs them: a value comes before its target."""
    first = getattr(node, "iter", None) or getattr(node, "value", None)
    if isinstance(first, ast.AST):
        yield first
    yield from (child for child in ast.iter_child_nodes(node) if child is not first)


def _free_names(scope: ast.AST) -> set[str]:
    nodes = list(ast.walk(scope))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    shared = (node.names for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)))
    return ({name.id for name in names} - own).union(*shared)
