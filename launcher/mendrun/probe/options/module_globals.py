"""Finds the settings of a script whose `--name=value` arguments overwrite its module globals."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..protocol import ParserOption
from ..training.script.source import parse, text_of


def global_options(names: Mapping[str, Any], path: str) -> list[ParserOption]:
    """Lists the globals that are set above the reading of the arguments, and not again below."""
    body = parse(path).body
    is_given = any(f"--{name}={value}" in sys.argv for name, value in _scalars(names).items())
    at = next((i for i, each in enumerate(body) if _overrides(each, is_given)), 0)
    settings = _assigned(body[:at]) - _assigned(body[at:])
    modes = _compared_with_resume(body[at:])
    return [
        ParserOption((f"--{name}",), "joined", value, ("resume",) if name in modes else ())
        for name, value in _scalars(names).items()
        if name in settings
    ]


def _scalars(names: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in names.items()
        if type(value) in (str, int, float, bool, type(None)) and not name.startswith("_")
    }


def _overrides(statement: ast.stmt, is_given: bool) -> bool:
    """Tells whether a statement writes the arguments into the globals.

    nanoGPT has the code for it in another file, which it runs with `exec`.
    """
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return False
    text = ast.unparse(statement)
    words = [str(node.value) for node in ast.walk(statement) if isinstance(node, ast.Constant)]
    files = [word for word in words if word.endswith(".py") and os.path.isfile(word)]
    text += "".join(map(text_of, files)) if "exec(" in text else ""
    return "globals()" in text and (is_given or "argv" in text)


def _nodes(statements: Iterable[ast.stmt]) -> list[ast.AST]:
    return [node for statement in statements for node in ast.walk(statement)]


def _assigned(statements: list[ast.stmt]) -> set[str]:
    own = (each for each in statements if not isinstance(each, (ast.FunctionDef, ast.ClassDef)))
    names = (node for node in _nodes(own) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _compared_with_resume(statements: list[ast.stmt]) -> set[str]:
    return {
        node.left.id
        for node in _nodes(statements)
        if isinstance(node, ast.Compare) and isinstance(node.left, ast.Name)
        if "'resume'" in ast.unparse(node.comparators[0])
    }
