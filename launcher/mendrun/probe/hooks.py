"""Calls the probe back as the script imports its libraries, and keeps its errors from the job."""

from __future__ import annotations

import _signal
import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import device
from .link import Link
from .protocol import HookFailed

Hook = Callable[..., Any]


class Call:
    """The arguments of a hooked call, which a `before` hook may change."""

    __slots__ = ("args", "function", "kwargs")

    def __init__(self, function: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs

    def position(self, name: str) -> int | None:
        names = parameter_names(self.function)[: len(self.args)]
        return names.index(name) if name in names else None

    def get(self, name: str, default: Any = None) -> Any:
        index = self.position(name)
        return self.kwargs.get(name, default) if index is None else self.args[index]

    def set(self, name: str, value: Any) -> None:
        index = self.position(name)
        if index is None:
            self.kwargs[name] = value
        else:
            self.args = (*self.args[:index], value, *self.args[index + 1 :])


@functools.cache
def parameter_names(function: Hook) -> list[str]:
    return list(inspect.signature(function).parameters)


def is_from_signal_handler(error: BaseException) -> bool:
    """Tells whether one of the job's signal handlers raised this.

    A handler of the job's can run in the middle of a hook, and what it raises is the job's.
    """
    handlers = map(_signal.getsignal, _signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code not in codes:
        trace = trace.tb_next
    return trace is not None


class Hooks:
    """An import finder that finds nothing, but runs callbacks once a module has loaded."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.waiting: dict[str, list[Hook]] = {}
        self.on_every_import: Hook | None = None
        self.sampled_thread = 0  # the one that trains, while a step is being timed
        self.is_compiling: Callable[[], bool] = bool  # which returns False without a frame
        self.set_eval_frame: Hook | None = None
        self.on_import("torch._dynamo", self._follow_compiler)

    def on_import(self, name: str, callback: Callable[[Any], object]) -> None:
        if self.has_imported(name):
            self.guard(callback)(sys.modules[name])
        else:
            self.waiting.setdefault(name, []).append(self.guard(callback))

    def has_imported(self, name: str) -> bool:
        """Tells whether a module that the probe waits for has run to its end."""
        return name in sys.modules and name not in self.waiting

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self.on_every_import is not None:
            self.on_every_import(name)
        if name not in self.waiting:
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None)
            spec = find(name, path, target) if find and finder is not self else None
            if spec is not None:
                self.follow(spec.loader)
                return spec  # type: ignore[no-any-return]
        return None

    def follow(self, loader: Any) -> None:
        execute = getattr(loader, "exec_module", None)
        if execute is None or not isinstance(getattr(loader, "__dict__", None), dict):
            return  # such as a class, which loads all frozen modules

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            for callback in self.waiting.pop(module.__name__, []):
                callback(module)

        loader.exec_module = exec_module

    def guard(self, hook: Hook) -> Hook:
        """Makes a hook that torch.compile does not see, and that retires if it raises."""
        working = [True]

        def guarded(*args: Any) -> None:
            if self.is_compiling() or not working:
                return
            set_eval_frame = self.set_eval_frame
            compiler = set_eval_frame and set_eval_frame(None)
            try:
                hook(*args)
            except Exception as error:  # whatever went wrong, it is not the job's problem
                if is_from_signal_handler(error):
                    raise
                working.clear()
                self.report_fault(hook, error)
            finally:
                if compiler is not None and set_eval_frame:
                    set_eval_frame(compiler)

        return guarded

    def report_fault(self, hook: Hook, error: Exception) -> None:
        if device.is_fatal(error) and device.has_failed():
            return  # CUDA raises the job's own error in whatever calls it next
        self.link.send(
            HookFailed(getattr(getattr(hook, "func", hook), "__qualname__", ""), repr(error))
        )

    def _follow_compiler(self, _: ModuleType) -> None:
        self.is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def hide_from_compiler(self, codes: list[Any], skip_code: Hook) -> None:
        """Has torch.compile run this code and that of `guard` as it is, and no hook at all."""
        for code in (*codes, self.guard(print).__code__):
            skip_code(code)
        self.set_eval_frame = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
