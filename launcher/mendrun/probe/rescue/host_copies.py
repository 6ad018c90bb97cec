"""Lets a thread save from a GPU whose stream is stuck in a collective.

A kernel's first launch waits for running kernels, and so does `cudaFree` after an allocation that
fails. So this thread only makes plain copies, on a stream of its own, and computes on the host.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

STUCK_SECONDS = 10.0
_SLOWEST_RATE = 1e8  # bytes a second


class HostCopies:
    """Made as the training begins, since even a stream may be impossible to get later."""

    def __init__(self, gpus: list[Any]) -> None:
        self._torch = torch = sys.modules["torch"]
        # torch hands out each priority's streams in turn, and NCCL has one of the usual priority.
        self._streams = [(gpu, torch.cuda.Stream(gpu, priority=-1)) for gpu in gpus]
        self._due = math.inf  # of the copy that is under way
        self._has_given_up = False

    @contextmanager
    def own_streams(self) -> Iterator[None]:
        with ExitStack() as stack:
            for gpu, stream in self._streams[::-1]:
                stack.enter_context(self._torch.cuda.device(gpu))
                stack.enter_context(self._torch.cuda.stream(stream))
            yield

    @contextmanager
    def only_copies(self, when_stuck: Callable[[], None]) -> Iterator[None]:
        """Has this thread compute on the host.

        `when_stuck` is called from another thread if a copy does not end.
        """
        from torch.utils._python_dispatch import TorchDispatchMode

        class OnHost(TorchDispatchMode):  # type: ignore[misc]
            def __torch_dispatch__(
                _, op: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                has_subclass = any(kind is not self._torch.Tensor for kind in types)
                return NotImplemented if has_subclass else self._run(op, args, kwargs or {})

        ended = threading.Event()
        threading.Thread(target=self._watch, args=(ended, when_stuck), daemon=True).start()
        try:
            with self.own_streams(), OnHost():
                yield
        finally:
            ended.set()

    def _watch(self, ended: threading.Event, when_stuck: Callable[[], None]) -> None:
        while not ended.wait(0.1):
            if time.monotonic() > self._due:
                self._has_given_up = True
                return when_stuck()
        return None

    @contextmanager
    def _moving(self, tensor: Any) -> Iterator[None]:
        size = tensor.numel() * tensor.element_size()
        self._due = time.monotonic() + STUCK_SECONDS + size / _SLOWEST_RATE
        try:
            yield
        finally:
            self._due = math.inf
        if self._has_given_up:
            raise RuntimeError("a copy from its GPU took too long")

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        torch = self._torch
        if op.is_view or torch.Tag.inplace_view in op.tags or _is_empty_shell(op, args):
            return op(*args, **kwargs)
        if op is torch.ops.aten.copy_.default and _is_plain_copy(*args[:2]):
            with self._moving(args[0]):
                return op(*args[:2])
        return self._run_on_host(op, args, kwargs)

    def _run_on_host(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation on copies.

        Its new tensors stay on the host. Those that it changes are copied back.
        """
        torch = self._torch
        copies = dict[int, tuple[Any, Any]]()
        tree_map = sys.modules["torch.utils._pytree"].tree_map

        def on_host(value: Any) -> Any:
            if isinstance(value, torch.device) and value.type == "cuda":
                return torch.device("cpu")
            if not (isinstance(value, torch.Tensor) and value.is_cuda):
                return value
            with self._moving(span := _span(value)):
                copy = span.to("cpu").as_strided(value.shape, value.stride())
            copies[id(copy)] = (copy, value)
            return copy

        args, kwargs = tree_map(on_host, (args, kwargs))
        result = op(*args, **kwargs)
        for copy, original in (
            copies[id(t)] for t in _written(op, args, kwargs) if id(t) in copies
        ):
            with self._moving(original):
                _span(original).copy_(_span(copy))
        return tree_map(lambda each: copies.get(id(each), (each, each))[1], result)


def _is_empty_shell(op: Any, args: Any) -> bool:
    """Tells whether an operation makes a tensor of no size.

    torch copies a storage through a tensor of no size, which it then points at that storage.
    """
    return op.overloadpacket is sys.modules["torch"].ops.aten.empty and not math.prod(args[0])


def _is_plain_copy(target: Any, source: Any) -> bool:
    is_alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    return bool(is_alike and target.is_contiguous() and source.is_contiguous())


def _span(tensor: Any) -> Any:
    """Views all the memory from its first element to its last, which one plain copy can move."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))  # noqa: B905
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    arguments = op._schema.arguments
    given = {**dict(zip((each.name for each in arguments), args)), **kwargs}  # noqa: B905
    written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    return [each for value in written for each in (value if type(value) is list else [value])]
