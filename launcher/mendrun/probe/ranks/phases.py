"""Splits a step's time into loading, forward and backward passes, and waiting for other ranks.

Short steps are only sampled. On a GPU the moments are CUDA events, which are read later.
"""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from .. import device, protocol
from ..context import Probe
from ..hooks import Call
from .cores import CoreTime
from .peers import PeerFinder

# Where one phase runs inside another, the time counts for the later one in this list.
LEADING, SCRIPT, PASSES, WAITING, LOADING = range(5)
_MOST_MARKS = 4096
_MOST_UNREAD = 16
_MOST_OBJECTS = 64
_COLLECTIVES = (
    "all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single",
    "barrier", "broadcast", "gather", "reduce", "reduce_scatter", "reduce_scatter_tensor",
    "scatter",
)  # fmt: skip

_Enter = Callable[["tuple[Any, ...]", "dict[str, Any]"], None]


class Phases:
    """Hooks data loaders, data-parallel wrappers, backward passes and collectives."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._peers = probe, PeerFinder(probe)
        self._torch: Any = None
        self._clock: device.HostClock | None = None
        self._device: Any = None
        self._cores = CoreTime()
        self._next_at = 0.0
        self._unread: deque[tuple[list[int], list[Any], Any, int]] = deque()
        self._thread = 0  # the one that trains while a step is timed, and else none
        self._phases: list[int] = []  # each began at the mark with the same index
        self._marks: list[Any] = []
        self._outer: list[int] = []  # the phases to go back to
        self._size = 0
        self._has_wrapper = False
        self._root_hook: Any = None
        self._backward_began = probe.hooks.guard(self._queue_callback)
        self._gradients_ready = probe.hooks.guard(self._begin_waiting)
        for module, hook in {
            "torch": self._hook_torch,
            "torch.distributed.distributed_c10d": self._hook_c10d,
            "torch.distributed.fsdp.fully_sharded_data_parallel": self._hook_fsdp,
            "torch.distributed.fsdp._fully_shard._fsdp_state": self._hook_fsdp2,
            "deepspeed.runtime.engine": self._hook_deepspeed,
        }.items():
            probe.hooks.on_import(module, hook)
        probe.events.backward.listen(self._choose_clock)
        probe.events.stepped.listen(self._stepped)
        os.register_at_fork(after_in_child=self._stop)

    # Hooks.

    def _hook_torch(self, torch: Any) -> None:
        self._torch, ddp = torch, torch.nn.parallel.DistributedDataParallel
        loader = torch.utils.data.dataloader._BaseDataLoaderIter
        self._time(loader, "__next__", self._loading, self._loaded)
        self._time(torch.autograd, "backward", self._backward, self._backward_ended)
        self._time(ddp, "forward", self._forward)
        self._time(ddp, "_distributed_broadcast_coalesced", self._waiting)

    def _hook_c10d(self, c10d: Any) -> None:
        self._time(c10d.Work, "wait", self._waiting)
        for name in _COLLECTIVES:  # NCCL runs them on the current stream, with no Work to wait for
            self._time(c10d, name, self._waiting)

    def _hook_fsdp(self, module: Any) -> None:
        self._time(module.FullyShardedDataParallel, "forward", self._forward)

    def _hook_fsdp2(self, module: Any) -> None:
        self._probe.hooks.wrap(module.FSDPState, "_root_pre_forward", before=self._fsdp2_forward)

    def _hook_deepspeed(self, module: Any) -> None:
        self._time(module.DeepSpeedEngine, "forward", self._forward)

    def _time(
        self, owner: Any, name: str, enter: _Enter, leave: Callable[[Any], None] | None = None
    ) -> None:
        """Unlike `Hooks.wrap`, it sees a call end in an exception, and is cheap when idle."""
        original, hooks = getattr(owner, name, None), self._probe.hooks
        if original is None:
            return
        before, after = hooks.guard(enter), hooks.guard(leave or self._leave)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if hooks.is_compiling() or self._thread != get_ident():
                return original(*args, **kwargs)
            result = None
            before(args, kwargs)
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                after(result)

        hooks.replace(owner, name, timed)
        hooks.on_import("torch._dynamo", lambda d: d.eval_frame.skip_code(timed.__code__))

    # Phases.

    def _loading(self, args: tuple[Any, ...], _: Any) -> None:
        is_training = self._torch.is_grad_enabled()
        if is_training and getattr(args[0], "_num_workers", 0):
            self._peers.see_loader_workers()
        self._enter(LOADING if is_training else LEADING)

    def _loaded(self, batch: Any) -> None:
        self._leave(None)
        self._size += size_of([batch], self._torch.Tensor)

    def _waiting(self, *_: Any) -> None:
        self._enter(WAITING)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._phases[-1] >= PASSES or not self._torch.is_grad_enabled():
            return self._enter(LEADING)  # an inner wrapper, or an evaluation
        if self._phases[-1] == SCRIPT:  # it has fetched the next micro-batch
            self._phases[-1] = LEADING
        self._has_wrapper = True
        self._peers.see_wrapper(args[0])
        self._size += size_of([*args[1:], *kwargs.values()], self._torch.Tensor)
        return self._enter(PASSES, then=SCRIPT)

    def _fsdp2_forward(self, call: Call) -> None:
        """It has no wrapper to return from, so this phase lasts until the backward pass ends."""
        is_root = call.args[0]._is_root and not self._outer
        if self._thread == get_ident() and is_root and self._torch.is_grad_enabled():
            self._has_wrapper = True
            self._size += size_of(list(call.args[2:]), self._torch.Tensor)
            self._switch(PASSES)

    def _backward(self, args: tuple[Any, ...], _: Any) -> None:
        is_outermost = not self._outer
        self._enter(PASSES, then=SCRIPT if is_outermost else None)
        root = args[0] if args else None
        root = root[0] if isinstance(root, (list, tuple)) and root else root
        if is_outermost and isinstance(root, self._torch.Tensor) and not root.is_meta:
            self._follow_device(root)
            if self._has_wrapper and root.grad_fn is not None and not _compiles_autograd():
                self._root_hook = root.grad_fn.register_prehook(self._backward_began)

    def _queue_callback(self, _: Any) -> None:
        """The wrapper waits for the other ranks in a callback too, which it queues after this."""
        self._torch.autograd.Variable._execution_engine.queue_callback(self._gradients_ready)

    def _begin_waiting(self) -> None:
        self._switch(WAITING)

    def _backward_ended(self, _: Any) -> None:
        self._leave(None)
        if self._root_hook is not None and not self._outer:
            self._root_hook.remove()
            self._root_hook = None

    def _enter(self, phase: int, then: int | None = None) -> None:
        current = self._phases[-1]
        self._outer.append(current if then is None else then)
        if phase > current:
            self._switch(phase)

    def _leave(self, _: Any) -> None:
        if self._outer:
            self._switch(self._outer.pop())

    def _switch(self, phase: int) -> None:
        if self._thread and self._clock and phase != self._phases[-1]:
            try:
                self._marks.append(self._clock.mark())
                self._phases.append(phase)
            except RuntimeError:
                self._stop()
            if len(self._marks) > _MOST_MARKS:
                self._stop()

    # Steps.

    def _stop(self) -> None:
        """This step is not reported."""
        self._thread = 0

    def _choose_clock(self, root: Any, _: bool) -> None:
        self._probe.events.backward.remove(self._choose_clock)
        self._follow_device(root)

    def _follow_device(self, root: Any) -> None:
        if root.device != self._device:
            self._stop()
            self._unread.clear()
            self._device, self._clock = root.device, device.clock_for(root)

    def _stepped(self) -> None:
        clock, now = self._clock, time.monotonic()
        is_due = now >= self._next_at
        if not (self._thread or is_due) or clock is None:
            return
        try:
            mark, on_core = clock.mark(), self._cores.since_last()
            if self._thread:
                self._unread.append((self._phases, [*self._marks, mark], on_core, self._size))
            self._report(clock)
        except RuntimeError:
            is_due = False
        is_due &= len(self._unread) < _MOST_UNREAD  # the host may be far ahead of its GPU
        self._thread = get_ident() if is_due else 0
        if is_due:
            self._next_at = now + clock.gap
            self._phases, self._marks, self._outer, self._size = [LEADING], [mark], [], 0

    def _report(self, clock: device.HostClock) -> None:
        while self._unread and (moments := clock.since_first(self._unread[0][1])):
            phases, _, on_core, size = self._unread.popleft()
            spent = [0.0] * 5
            for index, phase in enumerate(phases):
                spent[phase] += moments[index + 1] - moments[index]
            leading = spent[LEADING] if self._has_wrapper else 0.0  # or the forward pass is in it
            times = (sum(spent), spent[LOADING], leading, spent[PASSES], spent[WAITING], *on_core)
            self._peers.report()
            self._probe.link.send_step(
                protocol.pack_step_time(self._probe.pid, time.time(), *times, size, protocol.TIMED)
            )


def size_of(objects: list[Any], tensor: type) -> int:
    """The elements of the tensors in a batch. A long list counts its items, which is enough."""
    size = 0
    for each in islice(objects, _MOST_OBJECTS):
        if isinstance(each, tensor):
            size += each.numel()  # type: ignore[attr-defined]
        elif isinstance(each, (list, tuple)):
            size += len(each)
            objects += each[:_MOST_OBJECTS]
        elif isinstance(each, dict):
            objects += islice(dict.values(each), _MOST_OBJECTS)
        elif isinstance(each, Mapping) or hasattr(type(each), "__dataclass_fields__"):
            with suppress(TypeError):  # its own methods could load or compute something
                objects += islice(vars(each).values(), _MOST_OBJECTS)
    return size


def _compiles_autograd() -> bool:
    """Compiled autograd would trace the hook on the loss."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
