"""Lets one thread run a framework's save code when the other ranks will never take part."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_COLLECTIVES = (
    "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all",
    "broadcast", "broadcast_object_list", "gather", "gather_object", "reduce", "scatter",
)  # fmt: skip


@contextmanager
def for_this_thread(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)
    thread = threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, either)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def without_other_ranks(world_size: int) -> Iterator[None]:
    """Passes barriers, and fails any other collective at once, where it would wait for ever."""
    distributed = sys.modules["torch.distributed"]
    with ExitStack() as stack:
        if world_size > 1:
            stack.enter_context(for_this_thread(distributed, "barrier", lambda *_, **__: None))
            for name in _COLLECTIVES:
                stack.enter_context(for_this_thread(distributed, name, _refuse))
        yield


def _refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("the job's save code needs all of its ranks")
