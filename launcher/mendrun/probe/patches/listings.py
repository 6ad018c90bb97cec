"""Leaves mendrun's copies of checkpoints out of the job's folder listings.

`glob`, `pathlib` and `os.walk` all list through `os.scandir` or `os.listdir`. A path that the job
is given still opens, and so does a folder that it names.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

_OWN_FOLDERS = (".mendrun", ".mendrun-kept")
# In a run folder, which the job may use too. Each holds only folders with random names.
_STORES = ("held", "set-aside", "rescue")
_RECORD = ".mendrun-record"
_RANDOM_NAME_LENGTH = 8
_NAMES = {*_OWN_FOLDERS, *_STORES}
_NAMES_BY_TYPE: dict[type, set[Any]] = {str: _NAMES, bytes: set(map(os.fsencode, _NAMES))}
# Classes that keep the functions from the time of their import, in one Python version or another.
_EARLY_USERS = (("pathlib", "_NormalAccessor"), ("glob", "_Globber"), ("glob", "_StringGlobber"))

_listdir = os.listdir


def hide_kept_checkpoints() -> None:
    for name, without_ours in (("listdir", _visible_names), ("scandir", _VisibleEntries)):
        original = getattr(os, name)
        replacement = _Listing(original, without_ours)
        setattr(os, name, replacement)
        if original in os.supports_fd:  # `shutil.rmtree` asks
            os.supports_fd.add(replacement)
        for module, owner_name in _EARLY_USERS:
            owner = getattr(sys.modules.get(module), owner_name, None)
            if getattr(owner, name, None) is original:
                setattr(owner, name, replacement)


class _Listing:
    """Stands in for a builtin: it pickles by name, and does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], without_ours: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = "os"
        self._original = original
        self._without_ours = without_ours

    def __call__(self, path: Any = None) -> Any:
        found = self._original(path)
        # `shutil.rmtree` lists by descriptor, and must see all that it has to remove.
        if isinstance(path, int):
            return found
        return self._without_ours("." if path is None else os.fspath(path), found)

    def __reduce__(self) -> str:
        return self._original.__name__


class _VisibleEntries:
    """What `os.scandir` returns, without mendrun's folders."""

    def __init__(self, folder: str | bytes, entries: Any) -> None:
        names = _NAMES_BY_TYPE[bytes if isinstance(folder, bytes) else str]
        self.close = entries.close
        self._visible = (
            entry for entry in entries if not (entry.name in names and _is_ours(folder, entry.name))
        )

    def __iter__(self) -> Iterator[Any]:
        return self._visible

    def __next__(self) -> Any:
        return next(self._visible)

    def __enter__(self) -> _VisibleEntries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _visible_names(folder: str | bytes, found: list[Any]) -> list[Any]:
    for name in _NAMES_BY_TYPE[bytes if isinstance(folder, bytes) else str].intersection(found):
        if _is_ours(folder, name):
            found.remove(name)
    return found


def _is_ours(folder: str | bytes, name: str | bytes) -> bool:
    folder = os.fsdecode(folder)
    name = os.fsdecode(name)
    if name in _OWN_FOLDERS:
        return True
    store = os.path.join(folder, name)
    try:
        return os.path.isdir(os.path.join(folder, _RECORD)) and not any(
            len(inner) != _RANDOM_NAME_LENGTH or os.path.isfile(os.path.join(store, inner))
            for inner in _listdir(store)
        )
    except OSError:
        return False
