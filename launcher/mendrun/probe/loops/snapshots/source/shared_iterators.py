"""Finds where a loop may leave a variable's iterator unfinished, for a later loop to go on with.

    for batch in islice(stream, steps_per_epoch): ...
    for labelled, other in zip(loader, stream): ...
    for batch in stream: ...; break

A resume skips the earlier loops, so their draws have to be counted.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

VARIABLES = (ast.Name, ast.Attribute, ast.Subscript)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


def shared_iterators(node: ast.AST, may_train: bool) -> Iterator[ast.AST]:
    """Takes only what this node draws from at once. A stored `islice` is counted by itself."""
    if isinstance(node, ast.For):
        is_left = any(isinstance(each, (ast.Break, ast.Return)) for each in ast.walk(node))
        yield from _variables(node.iter, is_left, may_train)
    elif isinstance(node, ast.Call) and called_name(node) in ("list", "tuple") and node.args:
        yield from _variables(node.args[0], False, False)
    for comprehension in _run_at_once(node):
        yield from _variables(comprehension.generators[0].iter, False, False)


def _run_at_once(node: ast.AST) -> list[Any]:
    if isinstance(node, ast.Call):
        return [each for each in node.args if isinstance(each, ast.GeneratorExp)]
    return [node] if isinstance(node, _COMPREHENSIONS) else []


def _variables(items: Any, is_cut_short: bool, may_train: bool) -> Iterator[ast.AST]:
    """Most other uses of `zip` pair lists, in code that runs too often for a call of mendrun's."""
    name = called_name(items)
    if isinstance(items, VARIABLES) and is_cut_short:
        yield items
    elif name == "zip":
        is_cut_short |= may_train or "range" in map(called_name, items.args)
        for each in items.args:
            yield from _variables(each, is_cut_short, may_train)
    elif name in ("islice", "enumerate", "tqdm") and items.args:
        yield from _variables(items.args[0], is_cut_short or name == "islice", may_train)


def called_name(call: Any) -> str:
    function = getattr(call, "func", None)
    return getattr(function, "id", "") or getattr(function, "attr", "")
