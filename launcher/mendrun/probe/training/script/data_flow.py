"""Follows values through a job's source, to tell which names decide what it trains or keeps.

It goes by names, and ignores the order of statements. A name is one of:

| Form | Stands for |
| --- | --- |
| `main:best` | a variable, with the function that binds it |
| `.best` | a member that a method reaches through `self` |
| `?best` | a member, method or key of any other object |
| `best()` | what a function of that name returns |
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .source_loops import last_name, leaves, walk

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# What these return goes to the training by way of a library.
_RETURNS_TO_TRAINING = ("forward", "training_step", "compute_loss", "loss", "__getitem__")
_TRAINING_CALLS = ("backward", "step", "set_epoch", "load_state_dict")
_TRAINING_FIELDS = ("lr", "data", "grad", "requires_grad", "weight_decay", "momentum")
_FILLING_CALLS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put")


class Scope(NamedTuple):
    """Where a statement stands."""

    variables: Mapping[str, str]  # the full names of those that functions bind
    function: str = ""
    own: str = ""  # a method's first parameter
    tests: frozenset[str] = frozenset()  # the names in the conditions around it
    can_be_left: bool = False  # a `return` here cuts a loop or a change of weights short


class DataFlow:
    """The names of some files that lead to the loss, the weights, the rate, a stop or a save."""

    def __init__(self, trees: Iterable[ast.Module]) -> None:
        self._sources: dict[str, set[str]] = defaultdict(set)
        self._sinks = {f"{name}()" for name in _RETURNS_TO_TRAINING}
        self._caches: set[str] = set()
        for tree in trees:
            self._read_body(tree.body, Scope({}))
        self._direct = self._closure(across_objects=False)
        self._all = self._closure(across_objects=True)
        self._words = {name.rpartition(":")[2].lstrip(".?") for name in self._all}

    def steers(self, name: str) -> bool:
        """Tells whether a variable (`main:best`) or a member (`main:stopper.best`) steers."""
        owner, _, member = name.rpartition(".")
        if not owner:
            return name in self._all and name not in self._caches
        if not self._caches.isdisjoint((f".{member}", f"?{member}")):
            return False
        # Meters of one class may serve both a log and a decision, so the owner must count too.
        is_read = not self._all.isdisjoint((f".{member}", f"?{member}"))
        is_owner_read = owner.rpartition(":")[2].rpartition(".")[2] in self._words
        return f".{member}" in self._direct or (is_read and is_owner_read)

    def _closure(self, across_objects: bool) -> set[str]:
        found = set(self._sinks)
        queue = list(found)
        for name in queue:
            sources = set(self._sources.get(name, ()))
            if across_objects and name.startswith("?"):
                sources |= {f".{name[1:]}", f"{name[1:]}()"}
            queue += sources - found
            found |= sources
        return found

    def _read_body(self, body: Iterable[ast.AST], scope: Scope, is_class: bool = False) -> None:
        for node in body:
            if isinstance(node, _FUNCTIONS):
                self._read_function(node, scope, is_class)
            elif isinstance(node, ast.ClassDef):
                self._read_body(node.body, scope, is_class=True)
            elif isinstance(node, (ast.If, ast.While)):
                self._read_branch(node, scope)
            else:
                self._read_statement(node, scope)
                inner = scope._replace(can_be_left=scope.can_be_left or isinstance(node, ast.For))
                self._read_body(_blocks_of(node), inner)

    def _read_function(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef, outer: Scope, is_method: bool
    ) -> None:
        parameters = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        named = [*parameters, *(each.arg for each in node.args.kwonlyargs)]
        own = parameters.pop(0) if is_method and parameters else outer.own
        for index, parameter in enumerate(parameters):
            self._sources[f"{node.name}:{parameter}"].add(f"{node.name}({index})")
        for parameter in named:
            self._sources[f"{node.name}:{parameter}"].add(f"{node.name}({parameter})")
        bound = {name: f"{node.name}:{name}" for name in (*named, *_bound_in(node))}
        changes_weights = any(map(_is_in_place, _changed_or_called(node.body)))
        scope = Scope({**outer.variables, **bound}, node.name, own, can_be_left=changes_weights)
        self._read_body(node.body, scope)

    def _read_branch(self, node: ast.If | ast.While, scope: Scope) -> None:
        body = [*node.body, *node.orelse]
        tested = frozenset(_names(node.test, scope, with_rhythms=False))
        touched = set(_changed_or_called(body))
        is_loop = isinstance(node, ast.While)
        if not is_loop and (_ends_work(body, scope) or any(map(_is_decision, touched))):
            self._sinks |= tested
        if "step" not in touched and any(map(_changes_weights, touched)):
            self._sinks.update(_names(node.test, scope))
        self._caches.update(_caches_in(node, scope))
        self._read_calls(node.test, scope)
        inner = scope._replace(tests=scope.tests | tested, can_be_left=scope.can_be_left or is_loop)
        self._read_body(body, inner)

    def _read_statement(self, node: ast.AST, scope: Scope) -> None:
        value = node.iter if isinstance(node, ast.For) else getattr(node, "value", None)
        if not isinstance(value, ast.expr):
            return
        self._read_calls(value, scope)
        sources = {*_names(value, scope), *scope.tests}
        if isinstance(value, (ast.Compare, ast.BoolOp)):  # as in `is_best = loss < best`
            self._sinks.update(_compared(value, scope))
        if isinstance(node, ast.Return) or isinstance(value, (ast.Yield, ast.YieldFrom)):
            self._sources[f"{scope.function}()"] |= sources
        for target in getattr(node, "targets", None) or [getattr(node, "target", None)]:
            for name in _targets(target, scope):
                self._sources[name] |= sources
                if name.startswith("?") and name[1:] in _TRAINING_FIELDS:
                    self._sinks |= sources

    def _read_calls(self, root: ast.expr, scope: Scope) -> None:
        for call in (node for node in ast.walk(root) if isinstance(node, ast.Call)):
            function = last_name(call.func)
            given = [*enumerate(call.args), *((each.arg, each.value) for each in call.keywords)]
            for place, argument in given:
                self._sources[f"{function}({place})"].update(_names(argument, scope))
            sources = {name for _, argument in given for name in _names(argument, scope)}
            if function == "backward":
                self._sinks.update(_names(call.func, scope))
            if function in _TRAINING_CALLS or _is_in_place(function):
                self._sinks |= sources
            if isinstance(call.func, ast.Attribute) and function in _FILLING_CALLS:
                for name in _targets(call.func.value, scope):
                    self._sources[name] |= sources | scope.tests


def _names(root: ast.AST, scope: Scope, with_rhythms: bool = True) -> Iterator[str]:
    """Gives the names that an expression reads.

    A test such as `step % 100 == 0` mostly paces a log.
    """
    is_rhythm = isinstance(root, ast.BinOp) and isinstance(root.op, ast.Mod)
    if is_rhythm and not with_rhythms:
        return
    if name := _name_of(root, scope):
        yield name
    if isinstance(root, ast.Call) and not _name_of(root.func, scope).startswith("?"):
        yield f"{last_name(root.func)}()"
    for child in ast.iter_child_nodes(root):
        yield from _names(child, scope, with_rhythms)


def _name_of(node: ast.AST | None, scope: Scope) -> str:
    if isinstance(node, ast.Name):
        return "" if node.id == scope.own else scope.variables.get(node.id, f"<module>:{node.id}")
    if isinstance(node, ast.Attribute):
        is_own = isinstance(node.value, ast.Name) and node.value.id == scope.own
        return f"{'.' if is_own else '?'}{node.attr}"
    key = getattr(node.slice, "value", None) if isinstance(node, ast.Subscript) else None
    return f"?{key}" if isinstance(key, str) else ""


def _targets(node: ast.AST | None, scope: Scope) -> Iterator[str]:
    if name := _name_of(node, scope):
        yield name
    elif isinstance(node, (ast.Subscript, ast.Starred)):
        yield from _targets(node.value, scope)
    for each in getattr(node, "elts", ()):
        yield from _targets(each, scope)


def _compared(root: ast.AST, scope: Scope) -> Iterator[str]:
    for node in ast.walk(root):
        if isinstance(node, ast.Compare):
            yield from _names(node, scope, with_rhythms=False)


def _caches_in(branch: ast.If | ast.While, scope: Scope) -> Iterator[str]:
    """Gives the name of the cache that a branch fills.

    A cache is filled again as it is used: `if key not in cache: cache[key] = ...`.
    """
    test = branch.test
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.In, ast.NotIn)):
        name = _name_of(test.comparators[0], scope)
        is_hit = isinstance(test.ops[0], ast.In)
        misses = walk(branch.orelse if is_hit else branch.body)
        stores = (each for each in misses if isinstance(getattr(each, "ctx", None), ast.Store))
        is_filled = any(name in _targets(each, scope) for each in stores)
        if is_filled or (is_hit and isinstance(branch.body[-1], ast.Return)):
            yield name


def _bound_in(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    shared = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
    bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    inner = function.body  # type: ignore[attr-defined]
    return bound - shared - {name for n in inner if isinstance(n, ast.Nonlocal) for name in n.names}


def _blocks_of(statement: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "handlers", "orelse", "finalbody", "cases"):
        yield from getattr(statement, field, ())


def _ends_work(body: Sequence[ast.AST], scope: Scope) -> bool:
    """Tells whether a branch ends some of the training's work.

    A logger's early `return` does not, while `return True` may tell a loop to stop.
    """
    returns = [node for node in walk(body) if isinstance(node, ast.Return)]
    if scope.can_be_left or not returns:
        return leaves(body)
    return any(isinstance(getattr(each.value, "value", None), bool) for each in returns)


def _is_decision(name: str) -> bool:
    return name == "lr" or "stop" in name or ("save" in name and name != "savefig")


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _changes_weights(name: str) -> bool:
    return name in ("copy_", "mul_", "add_", "lerp_", "requires_grad", "requires_grad_")


def _changed_or_called(body: Iterable[ast.AST]) -> Iterator[str]:
    for node in walk(body):
        if isinstance(node, ast.Call):
            yield last_name(node.func)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield last_name(node)
