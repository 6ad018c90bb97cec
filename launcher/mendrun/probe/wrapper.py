"""Puts one wrapper in a function's place, and runs all of the probe's hooks on it from there."""

from __future__ import annotations

import functools
import inspect
import weakref
from _thread import get_ident
from collections.abc import Callable
from typing import Any, NamedTuple

from .hooks import Call, Hook, Hooks, is_from_signal_handler
from .identities import name_by_place, share_entries, stand_in

Undo = Callable[[], None]
_SYMBOLIC = frozenset({"Proxy", "FakeTensor", "FunctionalTensor"})
# By its function's id. An attribute would be copied, and pickled, with `functools.wraps`.
_wrappers: weakref.WeakValueDictionary[int, Wrapper] = weakref.WeakValueDictionary()


class CallHooks(NamedTuple):
    """What one part of the probe does around a call."""

    before: Hook | None  # gets the Call
    after: Hook | None  # gets the Call and its result
    failed: Hook | None  # gets the Call and what it raised
    is_sampled: bool  # it runs only in `Hooks.sampled_thread`


_Plan = tuple[tuple[Hook, ...], tuple[Hook, ...], tuple[Hook, ...]]  # before, after and failed


def add_hooks(hooks: Hooks, owner: Any, name: str, added: CallHooks) -> Undo:
    """Adds hooks to the wrapper that is in that place, or else to a new one."""
    declared = vars(owner).get(name)
    function = getattr(declared, "__func__", declared)
    wrapper = _wrappers.get(id(function))
    if wrapper is None or wrapper.owner is not owner:  # as where a module exports it again
        wrapper = Wrapper(hooks, owner, name)
    return wrapper.add(added)


def put_in_place(owner: Any, name: str, make: Callable[[Hook], Hook]) -> Undo:
    """Installs `make(original)` so that torch and pickle take it for the original."""
    declared = inspect.getattr_static(owner, name)
    original = declared.__func__ if isinstance(declared, classmethod) else getattr(owner, name)
    function = stand_in(make(original), original)
    name_by_place(function, original, owner, name)
    is_decorated = isinstance(declared, (classmethod, staticmethod))
    installed = type(declared)(function) if is_decorated else function
    setattr(owner, name, installed)

    def undo() -> None:
        # Someone else's later patch keeps calling ours, so it must stay in place.
        if vars(owner).get(name) is installed:
            setattr(owner, name, declared)
            share_entries(original, function)

    return undo


class Wrapper:
    """Runs the hooks on one function. The latest are the outermost, and one that raises retires."""

    def __init__(self, hooks: Hooks, owner: Any, name: str) -> None:
        self.owner = owner
        self._hooks = hooks
        self._added: list[CallHooks] = []
        self._retired: list[Hook] = []
        self._usual: _Plan | None = None
        self._sampled: _Plan | None = None
        self._undo = put_in_place(owner, name, self._make)
        _wrappers[id(self._function)] = self

    def add(self, added: CallHooks) -> Undo:
        def undo() -> None:
            self._added = [each for each in self._added if each is not added]
            self._make_plans()
            if not self._added:
                self._undo()

        self._added = [*self._added, added]
        self._make_plans()
        return undo

    def _make_plans(self) -> None:
        self._usual = self._plan([each for each in self._added if not each.is_sampled])
        self._sampled = self._plan(self._added)

    def _plan(self, added: list[CallHooks]) -> _Plan | None:
        def working(hooks: list[Hook | None]) -> tuple[Hook, ...]:
            return tuple(hook for hook in hooks if hook and hook not in self._retired)

        before = working([each.before for each in reversed(added)])
        after = working([each.after for each in added])
        failed = working([each.failed for each in added])
        return (before, after, failed) if added else None

    def _make(self, original: Hook) -> Hook:
        hooks = self._hooks
        run = self._run

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if hooks.is_compiling():
                return original(*args, **kwargs)
            is_sampled = hooks.sampled_thread and hooks.sampled_thread == get_ident()
            plan = self._sampled if is_sampled else self._usual
            if plan is None or (args and _is_symbolic(type(args[0]))):  # type: ignore[arg-type]
                return original(*args, **kwargs)
            before, after, failed = plan
            call = Call(original, args, kwargs)
            try:
                if before:
                    run(before, call)
                result = original(*call.args, **call.kwargs)
            except BaseException as error:
                if failed:
                    run(failed, call, error)
                raise
            if after:
                run(after, call, result)
            return result

        self._function = hooked
        return hooked

    def _run(self, hooks: tuple[Hook, ...], *args: Any) -> None:
        """Runs hooks where torch.compile does not see them."""
        set_eval_frame = self._hooks.set_eval_frame
        compiler = set_eval_frame and set_eval_frame(None)
        try:
            for hook in hooks:
                try:
                    hook(*args)
                except Exception as error:  # whatever went wrong, it is not the job's problem
                    self._retire(hook, error)
        finally:
            if compiler is not None and set_eval_frame:
                set_eval_frame(compiler)

    def _retire(self, hook: Hook, error: Exception) -> None:
        if is_from_signal_handler(error):
            raise error
        if hook not in self._retired:
            self._retired.append(hook)
            self._make_plans()
            self._hooks.report_fault(hook, error)


@functools.lru_cache(maxsize=256)
def _is_symbolic(kind: type) -> bool:
    """Tells whether this is a tracer's stand-in for a tensor, which would record a hook's work."""
    is_tensor_like = hasattr(kind, "__torch_function__")
    return is_tensor_like and any(base.__name__ in _SYMBOLIC for base in kind.__mro__)


def code_around_hooks() -> list[Any]:
    """Lists the code that runs while torch.compile still watches, and that it must pass over."""
    inner = [each for each in Wrapper._make.__code__.co_consts if inspect.iscode(each)]
    functions = (Wrapper._run, Call.__init__, _is_symbolic.__wrapped__)
    return [*inner, *(function.__code__ for function in functions)]
