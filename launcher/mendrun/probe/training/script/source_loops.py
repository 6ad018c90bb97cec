"""Finds the loops that a stack is inside, and what their source says of their variables."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .source import parse

_NAN_TEST = re.compile(r"isnan|isinf|isfinite")
_EXIT_CALLS = ("exit", "_exit", "quit")


class SourceLoop(NamedTuple):
    """A `for` or `while` statement that is running."""

    function: str
    node: ast.For | ast.While

    @property
    def counters(self) -> list[str]:
        """Lists the names that it binds, or that its condition tests."""
        node = self.node
        head = node.target if isinstance(node, ast.For) else node.test
        return [f"{self.function}:{name}" for name in _dotted_names(head)]

    def bounds(self, variables: Mapping[str, Any]) -> str:
        """Gives the bounds of a `range(...)` of names and constants, also inside `tqdm`."""
        head = getattr(self.node, "iter", None)
        while isinstance(head, ast.Call) and last_name(head.func) == "tqdm" and head.args:
            head = head.args[0]
        if not (isinstance(head, ast.Call) and last_name(head.func) in ("range", "trange")):
            return ""
        if any(isinstance(node, ast.Call) for node in walk(head.args)):
            return ""
        values = [self._value(name, variables) for arg in head.args for name in _dotted_names(arg)]
        return repr(values) if all(type(value) is int for value in values) else ""

    def _value(self, name: str, variables: Mapping[str, Any]) -> Any:
        owner, _, member = name.partition(".")
        value = variables.get(f"{self.function}:{owner}", variables.get(f"<module>:{owner}"))
        if member:  # without running any of the job's code
            return (value if type(value) is dict else getattr(value, "__dict__", {})).get(member)
        return value

    @property
    def can_leave_early(self) -> bool:
        return leaves(self.node.body)

    @property
    def quits_at_nan(self) -> bool:
        return bool(self.lines_to_nan_test)

    @property
    def lines_to_nan_test(self) -> range:
        """Gives the lines from its head to its last test that leaves it at a NaN, if it has one."""
        branches = (node for node in ast.walk(self.node) if isinstance(node, ast.If))
        tests = (b.test for b in branches if leaves(b.body))
        ends = [test.end_lineno or 0 for test in tests if _NAN_TEST.search(ast.unparse(test))]
        return range(self.node.lineno, max(ends, default=0) + 1)


def loops_at(code: Any, line: int) -> list[SourceLoop]:
    """Lists the loops around a line, outermost first. It parses only if the bytecode shows one."""
    if not any(line in lines for lines in _repeated_lines(code)):
        return []
    is_module = code.co_name == "<module>"
    return [
        SourceLoop(code.co_name, node)
        for node in loops_in(code.co_filename)
        if node.lineno < line <= (node.end_lineno or 0)
        and (is_module or node.lineno > code.co_firstlineno)
    ]


def loop_variables(code: Any, line: int) -> list[str]:
    """Lists the variables of the `for` loops and comprehensions around that line."""
    if not any(line in lines for lines in _repeated_lines(code)):
        return []
    targets = [loop.node.target for loop in loops_at(code, line) if isinstance(loop.node, ast.For)]
    for node in _comprehensions_in(code.co_filename):
        is_around = node.lineno <= line <= (node.end_lineno or 0)
        targets += [each.target for each in node.generators] if is_around else []
    return [name for target in targets for name in _dotted_names(target)]


@functools.lru_cache(maxsize=64)
def _comprehensions_in(path: str) -> list[Any]:
    return [node for node in ast.walk(parse(path)) if hasattr(node, "generators")]


@functools.lru_cache(maxsize=256)
def _repeated_lines(code: Any) -> list[range]:
    """Lists the lines between each backward jump and its target."""
    import dis

    starts = [(offset, line) for offset, line in dis.findlinestarts(code) if line]
    found = []
    for each in dis.get_instructions(code):
        if "JUMP" in each.opname and each.argval < each.offset:
            lines = [line for offset, line in starts if each.argval <= offset <= each.offset]
            lines += [line for offset, line in starts if offset < each.argval][-1:]
            found += [range(min(lines), max(lines) + 1)] if lines else []
    return found


@functools.lru_cache(maxsize=64)
def loops_in(path: str) -> list[ast.For | ast.While]:
    return [node for node in ast.walk(parse(path)) if isinstance(node, (ast.For, ast.While))]


def leaves(body: Iterable[ast.AST]) -> bool:
    return any(
        isinstance(node, (ast.Break, ast.Return))
        or (isinstance(node, ast.Name) and node.id == "SystemExit")
        or (isinstance(node, ast.Call) and last_name(node.func) in _EXIT_CALLS)
        for node in walk(body)
    )


def walk(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for statement in body for node in ast.walk(statement))


def last_name(node: ast.AST) -> str:
    """Gives `best` for `best`, `self.best` and `state["best"]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _dotted_names(root: ast.AST) -> Iterator[str]:
    if isinstance(root, ast.Name):
        yield root.id
    elif isinstance(owner := getattr(root, "value", None), ast.Name) and last_name(root):
        yield f"{owner.id}.{last_name(root)}"
    else:
        for child in ast.iter_child_nodes(root):
            yield from _dotted_names(child)
