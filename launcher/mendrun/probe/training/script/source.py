"""Reads the user's source, where what a line is for cannot be seen as it runs."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ast


def text_of(path: str) -> str:
    """Returns a file's text, which is empty if it cannot be read."""
    import linecache

    return "".join(linecache.getlines(path))


@functools.lru_cache(maxsize=4)
def parse(path: str) -> ast.Module:
    """Parses a file. One that is not Python, or that the user is editing, counts as empty."""
    import ast
    import warnings

    try:
        with warnings.catch_warnings():  # Python gave them when it compiled the file
            warnings.simplefilter("ignore")
            return ast.parse(text_of(path))
    except (SyntaxError, ValueError):
        return ast.parse("")
