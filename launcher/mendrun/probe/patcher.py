"""Installs the rows of `patch_table.py`, and turns off what needs a name that a library lacks."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from . import patch_table as table
from .capabilities import Capability
from .hooks import Hook, Hooks
from .patch_table import Library, Patch
from .protocol import CapabilityOff
from .wrapper import CallHooks, Undo, add_hooks, code_around_hooks, put_in_place


class Patcher:
    """Checks all of a module's rows as it is imported, before it installs any of them."""

    def __init__(self, hooks: Hooks, rows: Iterable[Patch] = table.PATCHES) -> None:
        self._hooks = hooks
        self._off: set[tuple[Capability, str]] = set()  # each with the package that lacks a name
        self._installed: dict[Undo, tuple[Patch, str]] = {}
        self._unreported: list[CapabilityOff] | None = []  # None once they are sent at once
        by_module: dict[tuple[str, str], list[Patch]] = {}
        by_package: dict[str, list[Patch]] = {}
        for row in rows:
            for package in () if row.optional else row.library.distributions:
                by_module.setdefault((package, row.module_in(package)), []).append(row)
                if package and row.module and not row.is_module_optional:
                    by_package.setdefault(package, []).append(row)
        for (package, module), own in by_module.items():
            hooks.on_import(module, partial(self._check_names, package, own))
        for package, own in by_package.items():
            hooks.on_import(package, partial(self._check_modules, package, own))
        self.use(table.SKIP_CODE, partial(hooks.hide_from_compiler, code_around_hooks()))

    def wrap(
        self,
        row: Patch,
        before: Hook | None = None,
        after: Hook | None = None,
        *,
        failed: Hook | None = None,
        replace: Callable[[Hook], Hook] | None = None,
        sampled: bool = False,
        on: Any = None,
    ) -> Undo:
        """Wraps a row's function once its module is imported, and while its capability is on.

        `before(call)` may change the arguments. Then comes `after(call, result)` or
        `failed(call, error)`. None of them can harm the job, and torch.compile does not see them.
        With `sampled`, they run only in a step that is being timed.

        `replace(original)` instead returns the function to put in its place, with no such guard.

        `on` is a subclass or an object to wrap right now, in place of the row's own class.
        """
        undos: list[Undo] = []
        is_wanted = True

        def put(owner: Any) -> Undo:
            if replace is not None:
                return put_in_place(owner, row.name, replace)
            added = CallHooks(before=before, after=after, failed=failed, is_sampled=sampled)
            return add_hooks(self._hooks, owner, row.name, added)

        def install(package: str, module: ModuleType) -> None:
            if is_wanted and self._is_on(row, package) and not missing_part(module, row):
                undos.append(put(_find(module, row.attribute.split(".")[:-1])))
                self._installed[undos[-1]] = (row, package)

        def undo() -> None:
            nonlocal is_wanted
            is_wanted = False
            while undos:
                self._installed.pop(undos[-1], None)
                undos.pop()()

        if on is None:
            self._on_import(row, install)
        elif self.is_on(row.capability) and hasattr(on, row.name):
            undos.append(put(on))
        return undo

    def use(self, row: Patch, callback: Callable[[Any], object]) -> None:
        """Gives `callback` a row's value once its module is imported, if its capability is on."""

        def give(package: str, module: ModuleType) -> None:
            if self._is_on(row, package) and not missing_part(module, row):
                callback(_find(module, row.attribute.split(".")))

        self._on_import(row, give)

    def is_on(self, capability: Capability) -> bool:
        """Tells whether the modules that are imported so far have all that it needs."""
        return not self._off or all(off not in capability.with_its_needs() for off, _ in self._off)

    def start_reporting(self) -> None:
        """Sends what is off, from now on too. A standby worker keeps quiet until it is released."""
        messages = self._unreported or []
        self._unreported = None
        for message in messages:
            self._hooks.link.send(message)

    def _on_import(self, row: Patch, callback: Callable[[str, ModuleType], None]) -> None:
        for package in row.library.distributions:
            self._hooks.on_import(row.module_in(package), partial(callback, package))

    def _is_on(self, row: Patch, package: str) -> bool:
        """Leaves a row on if only the library's other package, another release, lacks a name."""
        twins = row.library.distributions.keys() - {package}
        needs = row.capability.with_its_needs()
        return not any(off in needs and where not in twins for off, where in self._off)

    def _check_names(self, package: str, rows: list[Patch], module: ModuleType) -> None:
        for row in rows:
            if part := missing_part(module, row):
                self._turn_off(row, package, part)

    def _check_modules(self, package: str, rows: list[Patch], root: ModuleType) -> None:
        """Finds the modules that have been moved, since no import will ever show those."""
        folders = list(getattr(root, "__path__", ()))
        for row in {(row.module, row.capability): row for row in rows}.values():
            name = row.module_in(package)
            files = (table.module_file(folder, row.module) for folder in folders)
            if name not in sys.modules and not any(files):
                self._turn_off(row, package, name)

    def _turn_off(self, row: Patch, package: str, name: str) -> None:
        if (row.capability, package) in self._off:
            return
        self._off.add((row.capability, package))
        for undo, installed in reversed(list(self._installed.items())):
            if not self._is_on(*installed):
                del self._installed[undo]
                undo()
        version = _version_of(row.library, package)
        if version is None:
            return
        message = CapabilityOff(row.capability.name, row.library.name, version, name)
        if self._unreported is None:
            self._hooks.link.send(message)
        else:
            self._unreported.append(message)


def missing_part(module: ModuleType, row: Patch) -> str:
    """Returns the first name on a row's path that is not there, or "" if all are."""
    parts = row.attribute.split(".")
    owner: Any = module
    for index, part in enumerate(parts):
        if row.kind == "field" and index == len(parts) - 1:
            return "" if _has_field(owner, part) else part
        owner = _find(owner, [part])
        if owner is None:
            return part
    return ""


def _find(owner: Any, parts: list[str]) -> Any:
    for part in parts:
        found = getattr(owner, part, None)
        if found is None and isinstance(owner, ModuleType):  # torch.optim deletes its submodules
            found = sys.modules.get(f"{owner.__name__}.{part}")
        owner = found
    return owner


def _has_field(owner: type, name: str) -> bool:
    """Looks for the name in the class's methods, since there is no object to ask yet."""
    members = (member for base in owner.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    codes = (getattr(function, "__code__", None) for function in functions)
    return hasattr(owner, name) or any(code and name in code.co_names for code in codes)


def _version_of(library: Library, package: str) -> str | None:
    """Returns None for a module or a folder of the job's own that has the library's name."""
    names = vars(sys.modules[package]) if package in sys.modules else {}
    if package and not (names.get("__file__") and names.get("__path__")):
        return None
    from importlib import metadata

    version = names.get("__version__") if package else sys.version
    with suppress(metadata.PackageNotFoundError):
        version = version or metadata.version(library.distributions[package])
    return str(version) if version else None
