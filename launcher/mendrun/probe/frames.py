"""Says where in the user's code and model something happened."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from .protocol import CodeLocation

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
COMMANDS = os.path.dirname(sys.executable or "")  # the stubs that pip installs
PROBE = os.path.dirname(__file__) + os.sep

_MOST_TEXT = 60_000
_IS_FUNCTION = 1  # CO_OPTIMIZED
_USES_LOCALS = frozenset({"locals", "vars", "exec", "eval"})

Line = tuple[str, int]  # a path, and a line's number
# Older torch writes this module into a new temporary folder in each process.
GENERATED = "/_remote_module_non_scriptable.py"


def is_library(path: str) -> bool:
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return installed or path.startswith((STANDARD_LIBRARY, PROBE, "<")) or path.endswith(GENERATED)


def outwards(frame: Any) -> Iterator[Any]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames() -> list[Any]:
    """Lists the running frames of the user's code, outermost first."""
    frames = outwards(sys._getframe())
    return [frame for frame in frames if not is_library(frame.f_code.co_filename)][::-1]


class FrameVariables:
    """Reads one frame's variables again and again. Each use of `f_code` raises an audit event."""

    def __init__(self, frame: Any) -> None:
        code = frame.f_code
        self._frame = frame
        self._is_cached = sys.version_info < (3, 13) and code.co_flags & _IS_FUNCTION
        self._may_clear = self._is_cached and (
            _USES_LOCALS.isdisjoint(code.co_names) or not _uses_locals(code)
        )

    def read(self) -> dict[str, Any]:
        """Copies them. Before Python 3.13, `f_locals` would keep tensors alive."""
        if self._is_cached and self._frame.f_trace:  # a debugger's changes would be undone
            return {}
        variables = self._frame.f_locals
        found = {**variables}
        if self._may_clear:
            variables.clear()
        return found


def variables_of(frame: Any) -> dict[str, Any]:
    return FrameVariables(frame).read()


@functools.lru_cache(maxsize=256)
def _uses_locals(code: Any) -> bool:
    """Tells whether it may hold that dict itself. `model.eval()` and `vars(args)` do not."""
    import dis

    listed = list(dis.get_instructions(code))
    return any(
        each.opname == "LOAD_GLOBAL"
        and each.argval in _USES_LOCALS
        and not (each.argval == "vars" and following.opname.startswith("LOAD"))
        for each, following in zip(listed, listed[1:])  # noqa: B905, RUF007
    )


def running_modules(error: BaseException | None) -> tuple[str, ...]:
    """Names the classes of the modules in a traceback or on the stack, and of a trainer's loss."""
    frames = []
    trace = error and error.__traceback__
    while trace:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    frames = frames or list(outwards(sys._getframe()))
    methods = [frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",)]
    owners = [variables_of(frame).get("self") for frame in methods]
    losses = [getattr(owner, "__dict__", {}).get("loss") for owner in owners]
    losses += [each for loss in losses if type(loss) is dict for each in loss.values()]
    base = getattr(sys.modules["torch.nn"], "Module", ())
    losses += [each for loss in losses if isinstance(loss, base) for each in loss.children()]
    return tuple(sorted({type(m).__name__ for m in (*owners, *losses) if isinstance(m, base)}))


def locate(frames: list[Line], module: str | None = None) -> CodeLocation:
    """Finds the user's line, and a library's line inside it, in frames listed innermost first."""
    torch = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    library_line = None
    for path, line in frames:
        if os.path.dirname(path) == COMMANDS:
            break
        if not is_library(path):
            return CodeLocation(module, f"{path}:{line}", library_line)
        if not path.startswith((torch, STANDARD_LIBRARY + "contextlib", PROBE, "<")):
            library_line = library_line or f"{path}:{line}"
    return CodeLocation(module, None, library_line)


def module_name(frames: list[Any]) -> str | None:
    """Names the innermost module that is running, by its name in the outermost one that has it."""
    base = sys.modules["torch"].nn.Module
    running = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward"]
    running = [module for module in running if isinstance(module, base)]
    for outer in reversed(running):
        for name, module in outer.named_modules():
            if module is running[0]:
                return f"{name} ({type(module).__name__})" if name else type(module).__name__
    return None


def traceback_text(error: BaseException) -> str:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return _without_probe(text)[-_MOST_TEXT:]


def _without_probe(text: str) -> str:
    """Drops the probe's own frames: each is a `File` line and the indented lines under it."""
    kept = []
    ours = False
    for line in text.splitlines(keepends=True):
        if not line.startswith("    "):
            ours = line.startswith(f'  File "{PROBE}')
        if not ours:
            kept.append(line)
    return "".join(kept)


class ForLoop:
    """A `for` loop of the user's code that is running. It keeps no frame alive."""

    def __init__(self, frame: Any, offsets: range) -> None:
        self._frame_id = id(frame)
        self._code = frame.f_code
        self._offsets = offsets

    def is_running(self) -> bool:
        return any(
            id(frame) == self._frame_id
            and frame.f_code is self._code
            and frame.f_lasti in self._offsets
            for frame in outwards(sys._getframe())
        )


def enclosing_loops() -> list[ForLoop]:
    return [
        ForLoop(frame, offsets)
        for frame in user_frames()
        for offsets in _for_loops(frame.f_code)
        if frame.f_lasti in offsets
    ]


@functools.lru_cache(maxsize=64)
def _for_loops(code: Any) -> list[range]:
    import dis

    instructions = dis.get_instructions(code)
    return [range(each.offset, each.argval) for each in instructions if each.opname == "FOR_ITER"]
