"""Tells from the job's source which of its variables decide what it trains or keeps.

One that only feeds a log may be forgotten by a resume, and the result is the same.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping

from ..frames import is_library
from ..source import parse
from .loops import last_name, leaves, walk
from .position import Stack
from .variables import Variables


def steering_numbers(
    numbers: Mapping[str, str], stack: Stack, owners: Mapping[str, type]
) -> tuple[str, ...]:
    found = []
    for name, text in numbers.items():
        files = _files_of(name, stack, owners)
        finders = [_deciding_names, _loss_names] if "." in text else [_deciding_names]
        if any(_last_part(name) in find(file) for file in files for find in finders):
            found.append(name)
    return tuple(found)


def copies_for_later(stack: Stack, variables: Variables) -> tuple[str, ...]:
    """Copies of the weights that the job will load or return, as it does its best ones."""
    found = []
    for name in variables.copies:
        is_in_dict = issubclass(variables.owners.get(name, object), dict)
        word = _last_part(name.rpartition(".")[0] if is_in_dict else name)
        files = (file for file in _files_of(name, stack, variables.owners) if not is_library(file))
        found += [name] if any(word in _loaded_names(file) for file in files) else []
    return tuple(found)


def _last_part(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


def _files_of(name: str, stack: Stack, owners: Mapping[str, type]) -> Iterator[str]:
    """That of its function, and those of its owner's classes."""
    kinds = owners[name].__mro__ if name in owners else ()
    modules = [kind.__module__ for kind in kinds]
    if "torch.optim.lr_scheduler" in modules and "ReduceLROnPlateau" not in str(kinds):
        return  # its rates are compared instead
    yield from {c.co_filename for c, _ in stack.places if c.co_name == name.partition(":")[0]}
    for module in modules:
        file = getattr(sys.modules.get(module), "__file__", None)
        is_internal = file and is_library(file) and _last_part(name).startswith("_")
        if file and not (is_internal or module.startswith("torch.nn")):
            yield file


@functools.lru_cache(maxsize=64)
def _deciding_names(path: str) -> frozenset[str]:
    """The names by which a file decides to stop, to keep a best model or to change the rate."""
    nodes = list(ast.walk(parse(path)))
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, (ast.Return, ast.Assign)) and _is_verdict(node):
            found |= _compared(node)
    branches = [node for node in nodes if isinstance(node, ast.If)]
    for _ in range(2):  # a best score steers through the count of epochs since it
        for branch in branches:
            body = [*branch.body, *branch.orelse]
            names = set(_changed_or_called(body))
            if leaves(body) or any(_steers(name, found) for name in names):
                found |= _compared(branch.test)
            if "step" not in names and any(map(_changes_weights, names)):
                found |= _names([branch.test])
    return frozenset(found)


@functools.lru_cache(maxsize=64)
def _loss_names(path: str) -> frozenset[str]:
    """Those in what `backward` is called on, and in the statements that make that."""
    nodes = list(ast.walk(parse(path)))
    losses = _names(call for call in _calls(nodes, "backward"))
    sums = [node for node in nodes if isinstance(node, (ast.Assign, ast.AugAssign))]
    values = [s.value for s in sums if not losses.isdisjoint(_changed_or_called(_targets(s)))]
    return frozenset(losses | _names(values))


@functools.lru_cache(maxsize=64)
def _loaded_names(path: str) -> frozenset[str]:
    """Without those that are saved, which may be no more than a checkpoint's own copy."""
    nodes = list(ast.walk(parse(path)))
    loaded = _names(arg for call in _calls(nodes, "load_state_dict") for arg in call.args)
    returned = _names(node for node in nodes if isinstance(node, ast.Return))
    saved = {last_name(arg) for call in _calls(nodes, "save") for arg in call.args}
    return frozenset((loaded | returned) - saved)


def _calls(nodes: Iterable[ast.AST], function: str) -> list[ast.Call]:
    return [n for n in nodes if isinstance(n, ast.Call) and last_name(n.func) == function]


def _targets(node: ast.Assign | ast.AugAssign) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _names(roots: Iterable[ast.AST]) -> set[str]:
    return {name for node in walk(roots) if (name := last_name(node))}


def _is_verdict(node: ast.Return | ast.Assign) -> bool:
    """As in `return self.waited > 3` or `is_best = loss < best`."""
    return isinstance(node.value, (ast.Compare, ast.BoolOp))


def _steers(name: str, known: set[str]) -> bool:
    return name in known or name == "lr" or "stop" in name or "save" in name


def _changes_weights(name: str) -> bool:
    return name in ("copy_", "mul_", "add_", "lerp_", "requires_grad", "requires_grad_")


def _compared(root: ast.AST) -> set[str]:
    """Apart from tests such as `step % 100 == 0`, which mostly set the rhythm of a log."""
    tests = [node for node in ast.walk(root) if isinstance(node, ast.Compare)]
    return _names(t for t in tests if not any(isinstance(n, ast.Mod) for n in ast.walk(t)))


def _changed_or_called(body: Iterable[ast.AST]) -> Iterator[str]:
    for node in walk(body):
        if isinstance(node, ast.Call):
            yield last_name(node.func)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield last_name(node)
