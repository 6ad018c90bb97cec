"""Has Python run the rewritten code of the script and of the modules that it imports.

`__pycache__` gets the code as it was written. Whatever fails here, that code runs instead.
"""

from __future__ import annotations

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any

from .... import patch_table as table
from ....context import Probe
from ....frames import COMMANDS, STANDARD_LIBRARY, is_library
from ....hooks import Hook
from ..libraries import is_known_library

_RUN_MAIN = "_run_module_as_main"


class RewritingLoader:
    """`hooks_module` has the object that rewritten loops report to."""

    def __init__(self, probe: Probe, hooks_module: str) -> None:
        self._probe = probe
        self._hooks_module = hooks_module
        probe.patcher.wrap(
            table.MODULE_CODE, replace=functools.partial(_changing, self._module_code)
        )
        import_module("runpy")  # it is frozen, so no hook would see its import
        probe.patcher.wrap(table.RUN_PATH, replace=functools.partial(_changing, self._path_code))

    def _module_code(self, code: Any, loader: Any, name: str) -> Any:
        # A subclass, such as a type checker's, may have changed the code itself.
        is_wanted = type(loader) is SourceFileLoader and code and not is_known_library(name)
        return (is_wanted and not self._probe.updates and self._rewrite(code)) or code

    def _path_code(self, found: Any, *args: Any) -> Any:
        code, *path = found if type(found) is tuple else [found]  # a pair until Python 3.12
        is_source = code.co_filename == args[-1]
        code = (is_source and not self._probe.updates and self._rewrite(code)) or code
        return (code, *path) if path else code

    def _rewrite(self, code: Any) -> Any:
        path = code.co_filename
        is_standard = path.startswith(STANDARD_LIBRARY) and "-packages/" not in path
        if is_standard or _is_traced():
            return None
        try:
            from .candidates import may_train

            if not may_train(code, is_library(path)):
                return None
            from .rewrite import rewritten

            with _quietly():
                tree = rewritten(_compile(path, only_ast=True), path, self._hooks_module)
                return tree and compile(tree, path, "exec", dont_inherit=True)
        except Exception:  # such as blocks that are now nested too deep
            return None

    def script_code(self, path: str) -> Any:
        """Returns a script's rewritten code, or None for one that is to run as it is."""
        import warnings

        try:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                code = _compile(path)
        except Exception:  # Python will say what is wrong
            return None
        code = self._rewrite(code)
        if code and warned:
            _compile(path)  # to give them again, as the user's filters say
        return code

    def take_over_script(self) -> None:
        """Has `python SCRIPT` run the rewritten code, with no frame of another file below it.

        Python treats a script as a folder or a zip file if an importer claims its path. It then
        calls `runpy._run_module_as_main`, for which a compiled function stands in.
        """
        name = sys.argv[0]
        path = os.path.join(os.getcwd(), name)  # as Python makes it
        is_script = name not in ("", "-", "-c", "-m") and os.path.isfile(path)
        if is_script and os.path.dirname(path) != COMMANDS and (code := self.script_code(path)):
            self._probe.patcher.use(table.RUN_MAIN, lambda _: _run_as_main(path, code))


def _changing(change: Hook, original: Hook) -> Hook:
    """Wraps a function that gets code. `change` is given its result, and then its arguments."""

    def get_code(*args: Any, **named: Any) -> Any:
        try:
            found = original(*args, **named)
        except BaseException as error:  # a SyntaxError is shown as it always is
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        return change(found, *args, *named.values())

    return get_code


def _run_as_main(path: str, code: Any) -> None:
    runpy = vars(sys.modules["runpy"])
    main = vars(sys.modules["__main__"])

    def prepare(name: str) -> Any:
        """Leaves everything as it is for a script. Python has put its path in `sys.path`."""
        if name != _RUN_MAIN:
            raise AttributeError(name)
        claim: Any = sys.path_importer_cache.pop(path)
        claim.withdraw()
        if "__file__" in main:  # Python has run the script by itself, and the job wants the name
            return runpy[name]
        is_safe = getattr(sys.flags, "safe_path", False)
        sys.path[:1] = [] if is_safe else [os.path.dirname(os.path.realpath(path))]
        main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        return _without_frame(functools.partial(exec, claim.code, main))

    sys.path_importer_cache[path] = _Claim(code, runpy.pop(_RUN_MAIN))
    runpy["__getattr__"] = prepare


class _Claim:
    """Is the importer for the script's path, and finds no module."""

    def __init__(self, code: Any, original: Hook) -> None:
        self.code = code
        self._original = original

    def find_spec(self, *_: Any) -> None:
        return None

    def withdraw(self) -> None:
        runpy = vars(sys.modules["runpy"])
        runpy[_RUN_MAIN] = self._original
        del runpy["__getattr__"]


def _without_frame(work: Callable[[], Any]) -> Callable[..., Any]:
    """Makes a function that ignores its arguments and calls `work`, all in compiled code."""
    return functools.partial("{0[result]}".format, defaultdict(work))


def _compile(path: str, only_ast: bool = False) -> Any:
    import ast

    with open(path, "rb") as file:
        flags = ast.PyCF_ONLY_AST if only_ast else 0
        return compile(file.read(), path, "exec", flags, dont_inherit=True)


def _quietly() -> Any:
    """Python has given the file's warnings already."""
    import warnings
    from contextlib import ExitStack

    stack = ExitStack()
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    return stack


def _is_traced() -> bool:
    """A debugger or coverage would see the added calls."""
    monitoring = getattr(sys, "monitoring", None)
    return bool(sys.gettrace() or (monitoring and any(map(monitoring.get_tool, (0, 1)))))
