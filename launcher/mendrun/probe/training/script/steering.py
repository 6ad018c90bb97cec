"""Tells from the job's source which of its variables decide what it trains or keeps.

One that only feeds a log may be forgotten by a resume, and the result is the same.
"""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping

from ...frames import is_library
from .call_stack import CallStack
from .source import parse, text_of
from .source_loops import last_name, loops_at, walk
from .sources import own_files
from .variables import Variables

_MOST_FILES = 40
_BLOCKS = (ast.For, ast.While, ast.If, ast.With, ast.Try)


def steering_names(
    names: Collection[str], stack: CallStack, owners: Mapping[str, type]
) -> tuple[str, ...]:
    files = {name: list(_files_of(name, stack, owners)) for name in names}
    names = [name for name in names if files[name] and not _is_overwritten(name, stack)]
    if not names:
        return ()
    from .data_flow import DataFlow

    paths = {*(file for name in names for file in files[name]), *own_files()[:_MOST_FILES]}
    return tuple(filter(DataFlow(map(parse, paths)).steers, names))


def _is_overwritten(name: str, stack: CallStack) -> bool:
    """Tells whether the loop sets this variable anew before it reads it, as it does a score."""
    function, _, word = name.partition(":")
    for code, line in stack.places:
        loops = loops_at(code, line) if code.co_name == function else []
        if loops and "." not in word:
            return _is_set_before_use(word, loops[0].node, line, parse(code.co_filename))
    return False


def _is_set_before_use(word: str, loop: ast.For | ast.While, line: int, file: ast.Module) -> bool:
    """Tells whether each round sets the variable before it uses it.

    A block must set it and then hold all of its uses, with the step's `line` not in between.
    """
    for block in _blocks_in(loop):
        is_sure = block is loop.body  # or else the code after the loop may get an older value
        uses = [
            n for n in _uses(loop if is_sure else file).get(word, ()) if n.lineno >= loop.lineno
        ]
        for statement in block:
            own = _uses(statement).get(word) if isinstance(statement, ast.Assign) else None
            if own and uses[0].lineno == own[0].lineno:
                is_set = all(isinstance(each.ctx, ast.Store) for each in own)
                is_inside = uses[-1].lineno <= (block[-1].end_lineno or 0)
                is_across = (statement.end_lineno or 0) < line < uses[-1].lineno
                return is_set and is_inside and not is_across
    return False


# A resumed job waits for these, once for each variable that differs.
@functools.lru_cache(maxsize=4)
def _blocks_in(loop: ast.AST) -> list[list[ast.stmt]]:
    return [each.body for each in ast.walk(loop) if isinstance(each, _BLOCKS)]


@functools.lru_cache(maxsize=256)
def _uses(root: ast.AST) -> dict[str, list[ast.Name]]:
    """Gives each name's uses, in the order of the source."""
    names = (node for node in ast.walk(root) if isinstance(node, ast.Name))
    found: dict[str, list[ast.Name]] = {}
    for node in sorted(names, key=lambda n: (n.lineno, n.col_offset)):
        found.setdefault(node.id, []).append(node)
    return found


def copies_for_later(stack: CallStack, variables: Variables) -> tuple[str, ...]:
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


def _files_of(name: str, stack: CallStack, owners: Mapping[str, type]) -> Iterator[str]:
    """Gives the files that may say what a variable is for.

    A private member counts only where the job itself names it. The rest are a library's business,
    even in an object of the job's own subclass.
    """
    word = _last_part(name)
    files = _files_around(name, stack, owners)
    if name in owners and word.startswith("_"):
        return (file for file in files if not is_library(file) and word in _words_in(file))
    return files


def _files_around(name: str, stack: CallStack, owners: Mapping[str, type]) -> Iterator[str]:
    """Gives the file of a variable's function, and those of its owner's classes."""
    kinds = owners[name].__mro__ if name in owners else ()
    modules = [kind.__module__ for kind in kinds]
    if "torch.optim.lr_scheduler" in modules and "ReduceLROnPlateau" not in str(kinds):
        return  # its rates are compared instead
    yield from {c.co_filename for c, _ in stack.places if c.co_name == name.partition(":")[0]}
    for module in modules:
        file = getattr(sys.modules.get(module), "__file__", None)
        if file and not module.startswith(("torch.nn", "deepspeed.")):
            yield file


@functools.lru_cache(maxsize=64)
def _words_in(path: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text_of(path)))


@functools.lru_cache(maxsize=64)
def _loaded_names(path: str) -> frozenset[str]:
    """Names what a file loads or returns, without what it saves: that may be a mere copy."""
    nodes = list(ast.walk(parse(path)))
    loaded = _names(arg for call in _calls(nodes, "load_state_dict") for arg in call.args)
    returned = _names(node for node in nodes if isinstance(node, ast.Return))
    saved = {last_name(arg) for call in _calls(nodes, "save") for arg in call.args}
    return frozenset((loaded | returned) - saved)


def _calls(nodes: Iterable[ast.AST], function: str) -> list[ast.Call]:
    return [n for n in nodes if isinstance(n, ast.Call) and last_name(n.func) == function]


def _names(roots: Iterable[ast.AST]) -> set[str]:
    return {name for node in walk(roots) if (name := last_name(node))}
