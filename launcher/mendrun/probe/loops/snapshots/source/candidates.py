"""Picks the loops that may train, and the iterators that may feed them.

It goes by names, and leaves all other code exactly as it is: some libraries compile or hash a
function's bytecode. A training loop that is missed gets no snapshot, and its user is told.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from .shared_iterators import VARIABLES, called_name, shared_iterators

_CALLS = "backward|step|train|training|fit|optimize|optimise|learn|epoch|finetune|pretrain"
_NAMES = "optimi[sz]ers?|optim|epochs?|folds?"
_IS_CALL = re.compile(rf"(?i)(?:^|_)(?:{_CALLS})(?:$|_|\d)").search
_IS_NAME = re.compile(rf"(?i)(?:^|_)(?:{_NAMES})(?:$|_|\d)").search
_IS_COMPILER = re.compile(r"jit|vectorize|compile|script|kernel").search
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef)
_PAUSES = (ast.Yield, ast.YieldFrom, ast.Await)


def may_train(code: Any, is_library: bool) -> bool:
    """Tells from a module's bytecode, which is quick, whether its source is worth parsing."""
    names = set(_names_in(code))
    if "numba" in names:  # it compiles bytecode, and needs no decorator for that
        return False
    if is_library:
        return "backward" in names or {"optimizer", "epoch"} <= names
    return any(_IS_CALL(name) or _IS_NAME(name) for name in names)


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    yield from code.co_varnames
    for constant in code.co_consts:
        if type(constant) is type(code):
            yield from _names_in(constant)


class SourceScope:
    """The module's own statements, or one function's."""

    def __init__(self, name: str, node: Any) -> None:
        self.name = name
        self.node = node
        self.nodes = list(own_nodes(node.body))
        self.calls = _called(self.nodes)

    @property
    def can_be_rewritten(self) -> bool:
        """A generator's loop belongs to whoever draws from it."""
        decorators = map(ast.unparse, getattr(self.node, "decorator_list", ()))
        is_paused = any(isinstance(node, _PAUSES) for node in self.nodes)
        is_async = isinstance(self.node, ast.AsyncFunctionDef)
        return not (is_paused or is_async or any(map(_IS_COMPILER, decorators)))


class Candidates:
    """Has the chosen nodes of one module, each with the name of its function."""

    def __init__(self, tree: ast.Module) -> None:
        self._scopes = [SourceScope("<module>", tree)]
        functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS[:2]))
        self._scopes += [SourceScope(node.name, node) for node in functions]
        self._training: set[str] = set()
        self._training = self._functions_that_train()
        self.loops: dict[ast.AST, str] = {}
        self.draws: set[ast.AST] = set()
        for scope in self._scopes:
            found = [each for each in scope.nodes if self._is_candidate(each)]
            if found and scope.can_be_rewritten:
                self.loops.update(dict.fromkeys(found, scope.name))
        self.iterators: dict[ast.AST, ast.AST] = {}  # each with the loop that draws from it
        self._find_draws()

    def _is_candidate(self, node: ast.AST) -> bool:
        return isinstance(node, (ast.For, ast.While)) and self._trains(list(own_nodes([node])))

    def _trains(self, nodes: list[ast.AST]) -> bool:
        names = (getattr(node, "id", "") or getattr(node, "attr", "") for node in nodes)
        calls = _called(nodes)
        is_named = any(map(_IS_CALL, calls)) or any(map(_IS_NAME, filter(None, names)))
        return is_named or not calls.isdisjoint(self._training)

    def _functions_that_train(self) -> set[str]:
        found = {scope.name for scope in self._scopes if self._trains(scope.nodes)}
        while more := {s.name for s in self._scopes if not s.calls.isdisjoint(found)} - found:
            found |= more
        return found

    def _find_draws(self) -> None:
        """Takes those in a function with such a loop, and in the functions that these call."""
        names = set(self.loops.values())
        called = _called([node for loop in self.loops for node in own_nodes([loop])])
        while more := called - names:
            names |= more
            called = {call for s in self._scopes if s.name in more for call in s.calls}
        for scope in self._scopes:
            if scope.name in names and scope.can_be_rewritten:
                self.draws.update(filter(_is_draw, scope.nodes))
                for node in scope.nodes:
                    found = shared_iterators(node, may_train=node in self.loops)
                    self.iterators.update(dict.fromkeys(found, node))


def own_nodes(body: list[Any]) -> Iterator[ast.AST]:
    """Walks statements in the order of their source, without the functions that they define."""
    waiting = body[::-1]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, _SCOPES):
            yield node
            waiting += list(ast.iter_child_nodes(node))[::-1]


def _called(nodes: list[ast.AST]) -> set[str]:
    return {called_name(node) for node in nodes if isinstance(node, ast.Call)}


def _is_draw(node: ast.AST) -> bool:
    """A call whose argument is made on the spot, as in `next(iter(x))`, keeps no position."""
    if not (isinstance(node, ast.Call) and getattr(node.func, "id", "") == "next" and node.args):
        return False
    return isinstance(node.args[0], VARIABLES)
