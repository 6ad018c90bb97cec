"""Hooking libraries as the script imports them, without ever harming the script."""

from __future__ import annotations

import _signal
import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .identities import name_by_place, share_entries, stand_in
from .link import Link
from .protocol import HookFailed

Hook = Callable[..., Any]
_SYMBOLIC = frozenset({"Proxy", "FakeTensor", "FunctionalTensor"})


class Call:
    """The arguments of a hooked call, which a `before` hook may change."""

    __slots__ = ("args", "function", "kwargs")

    def __init__(self, function: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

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
    """A handler of the job's can run in the middle of a hook, and what it raises is the job's."""
    handlers = map(_signal.getsignal, _signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code not in codes:
        trace = trace.tb_next
    return trace is not None


def is_symbolic(args: tuple[Any, ...]) -> bool:
    """Whether a tracer is calling with a tensor's stand-in, and would record a hook's work too."""
    return bool(args) and _is_symbolic_class(type(args[0]))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_symbolic_class(kind: type) -> bool:
    is_tensor_like = hasattr(kind, "__torch_function__")
    return is_tensor_like and any(base.__name__ in _SYMBOLIC for base in kind.__mro__)


class Hooks:
    """An import finder that finds nothing, but runs callbacks once a module has loaded."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.waiting: dict[str, list[Hook]] = {}
        self.on_every_import: Hook | None = None
        self.is_compiling: Callable[[], bool] = lambda: False
        self.set_eval_frame: Hook = lambda callback: None
        self.on_import("torch._dynamo", self.hide_from_compiler)

    def on_import(self, name: str, callback: Callable[[Any], object]) -> None:
        if name in sys.modules:
            self.guard(callback)(sys.modules[name])
        else:
            self.waiting.setdefault(name, []).append(self.guard(callback))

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
        if execute is None or not hasattr(loader, "__dict__"):
            return

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            for callback in self.waiting.pop(module.__name__, []):
                callback(module)

        loader.exec_module = exec_module

    def guard(self, hook: Hook) -> Hook:
        """Make a hook that torch.compile does not see, and that retires if it raises."""
        working = [True]

        def guarded(*args: Any) -> None:
            if self.is_compiling() or not working:
                return
            compiler = self.set_eval_frame(None)
            try:
                hook(*args)
            except Exception as error:  # whatever went wrong, it is not the job's problem
                if is_from_signal_handler(error):
                    raise
                working.clear()
                self.report_fault(hook, error)
            finally:
                self.set_eval_frame(compiler)

        return guarded

    def report_fault(self, hook: Hook, error: Exception) -> None:
        self.link.send(HookFailed(getattr(hook, "__qualname__", ""), repr(error)))

    def wrap(
        self, owner: Any, name: str, before: Hook | None = None, after: Hook | None = None
    ) -> Callable[[], None]:
        """Call `before(call)` and `after(call, result)` around a function. Returns an undo."""
        original = getattr(owner, name, None)
        if original is None:
            return lambda: None
        declared = inspect.getattr_static(owner, name)
        if isinstance(declared, classmethod):
            original = declared.__func__
        wrapper: Any = self.wrapper(
            original, before and self.guard(before), after and self.guard(after)
        )
        function = wrapper
        name_by_place(function, original, owner, name)
        if isinstance(declared, (classmethod, staticmethod)):
            wrapper = type(declared)(wrapper)
        setattr(owner, name, wrapper)

        def undo() -> None:
            # Someone else's later patch keeps calling ours, so it must stay in place.
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, declared)
                share_entries(original, function)

        return undo

    def wrap_loop(self, owner: Any, name: str, before: Hook, at_end: Hook) -> None:
        """Call `before(call)`, and `at_end(error)` however the method ends."""
        inner, ended = (
            self.wrapper(getattr(owner, name), self.guard(before), None),
            self.guard(at_end),
        )

        def loop(*args: Any, **kwargs: Any) -> Any:
            try:
                result = inner(*args, **kwargs)
            except BaseException as error:
                ended(error)
                raise
            ended(None)
            return result

        self.replace(owner, name, loop)

    def replace(self, owner: Any, name: str, replacement: Hook) -> None:
        """Put a function in another's place, so that torch and pickle take it for that one."""
        original = getattr(owner, name)
        stand_in(replacement, original)
        name_by_place(replacement, original, owner, name)
        setattr(owner, name, replacement)

    def wrapper(self, original: Hook, before: Hook | None, after: Hook | None) -> Hook:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if self.is_compiling() or is_symbolic(args):
                return original(*args, **kwargs)
            call = Call(original, args, kwargs)
            if before is not None:
                before(call)
            result = original(*call.args, **call.kwargs)
            if after is not None:
                after(call, result)
            return result

        return stand_in(hooked, original)

    def hide_from_compiler(self, dynamo: Any) -> None:
        torch = sys.modules["torch"]
        helpers = (Call.__init__, is_symbolic, _is_symbolic_class.__wrapped__)
        for function in (self.guard(print), self.wrapper(print, None, None), *helpers):
            dynamo.eval_frame.skip_code(function.__code__)
        self.is_compiling = torch.compiler.is_dynamo_compiling
        self.set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
