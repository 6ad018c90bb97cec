"""Splits a step's time into loading, forward and backward passes, and waiting for other ranks.

Short steps are only sampled. On a GPU the moments are CUDA events, which are read later.
"""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from .. import capabilities as can
from .. import device, protocol
from .. import patch_table as table
from ..context import Probe
from ..hooks import Call, Hook
from ..patch_table import Patch
from .cores import CoreTime
from .peers import PeerFinder

# Where one phase runs inside another, the time counts for the later one in this list.
LEADING, SCRIPT, PASSES, WAITING, LOADING = range(5)
_MOST_MARKS = 4096
_MOST_UNREAD = 16
_MOST_OBJECTS = 64


class Phases:
    """Hooks data loaders, data-parallel wrappers, backward passes and collectives."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._peers = PeerFinder(probe)
        self._torch: Any = None
        self._clock: device.HostClock | None = None
        self._device: Any = None
        self._cores = CoreTime()
        self._next_at = 0.0
        self._unread: deque[tuple[list[int], list[Any], Any, int]] = deque()
        self._hooks = probe.hooks
        self._phases: list[int] = []  # each began at the mark with the same index
        self._marks: list[Any] = []
        self._outer: list[int] = []  # the phases to go back to
        self._size = 0
        self._has_wrapper = False
        self._root_hook: Any = None
        self._backward_began = probe.hooks.guard(self._queue_callback)
        self._gradients_ready = probe.hooks.guard(self._begin_waiting)
        self._hook_phases()
        probe.events.backward.listen(self._choose_clock)
        probe.events.stepped.listen(self._stepped)
        os.register_at_fork(after_in_child=self._stop)

    # Hooks.

    def _hook_phases(self) -> None:
        self._hooks.on_import("torch", lambda torch: setattr(self, "_torch", torch))
        self._time(table.TIMED_BATCH, self._loading, self._loaded)
        self._time(table.TIMED_BACKWARD, self._backward, self._backward_ended)
        for row in table.TIMED_FORWARDS:
            self._time(row, self._forward, self._leave)
        for row in table.TIMED_WAITS:
            self._time(row, self._waiting, self._leave)
        self._probe.patcher.wrap(table.FSDP2_FORWARD, before=self._fsdp2_forward, sampled=True)

    def _time(self, row: Patch, enter: Hook, leave: Hook) -> None:
        self._probe.patcher.wrap(row, enter, leave, failed=leave, sampled=True)

    # Phases.

    def _loading(self, call: Call) -> None:
        is_training = self._torch.is_grad_enabled()
        if is_training and getattr(call.args[0], "_num_workers", 0):
            self._peers.see_loader_workers()
        self._enter(LOADING if is_training else LEADING)

    def _loaded(self, _: Call, batch: Any) -> None:
        self._leave()
        self._size += size_of([batch], self._torch.Tensor)

    def _waiting(self, *_: Any) -> None:
        self._enter(WAITING)

    def _forward(self, call: Call) -> None:
        if self._phases[-1] >= PASSES or not self._torch.is_grad_enabled():
            return self._enter(LEADING)  # an inner wrapper, or an evaluation
        if self._phases[-1] == SCRIPT:  # it has fetched the next micro-batch
            self._phases[-1] = LEADING
        self._has_wrapper = True
        self._peers.see_wrapper(call.args[0])
        self._size += size_of([*call.args[1:], *call.kwargs.values()], self._torch.Tensor)
        return self._enter(PASSES, then=SCRIPT)

    def _fsdp2_forward(self, call: Call) -> None:
        """Begins the passes, which last until backward ends: FSDP2 has no wrapper to leave."""
        is_root = call.args[0]._is_root and not self._outer
        if is_root and self._torch.is_grad_enabled():
            self._has_wrapper = True
            self._size += size_of(list(call.args[2:]), self._torch.Tensor)
            self._switch(PASSES)

    def _backward(self, call: Call) -> None:
        is_outermost = not self._outer
        self._enter(PASSES, then=SCRIPT if is_outermost else None)
        root = call.args[0] if call.args else None
        root = root[0] if isinstance(root, (list, tuple)) and root else root
        if is_outermost and isinstance(root, self._torch.Tensor) and not root.is_meta:
            self._follow_device(root)
            if self._has_wrapper and root.grad_fn is not None and not _compiles_autograd():
                self._root_hook = root.grad_fn.register_prehook(self._backward_began)

    def _queue_callback(self, _: Any) -> None:
        """Has autograd tell when the gradients are ready.

        The wrapper waits for the other ranks in a callback too, which it queues after this.
        """
        self._torch.autograd.Variable._execution_engine.queue_callback(self._gradients_ready)

    def _begin_waiting(self) -> None:
        self._switch(WAITING)

    def _backward_ended(self, *_: Any) -> None:
        self._leave()
        if self._root_hook is not None and not self._outer:
            self._root_hook.remove()
            self._root_hook = None

    def _enter(self, phase: int, then: int | None = None) -> None:
        current = self._phases[-1]
        self._outer.append(current if then is None else then)
        if phase > current:
            self._switch(phase)

    def _leave(self, *_: Any) -> None:
        if self._outer:
            self._switch(self._outer.pop())

    def _switch(self, phase: int) -> None:
        if self._hooks.sampled_thread and self._clock and phase != self._phases[-1]:
            try:
                self._marks.append(self._clock.mark())
                self._phases.append(phase)
            except RuntimeError:
                self._stop()
            if len(self._marks) > _MOST_MARKS:
                self._stop()

    # Steps.

    def _stop(self) -> None:
        """Stops timing this step, which is then not reported."""
        self._hooks.sampled_thread = 0

    def _choose_clock(self, root: Any, _: bool) -> None:
        self._probe.events.backward.remove(self._choose_clock)
        self._follow_device(root)

    def _follow_device(self, root: Any) -> None:
        if root.device != self._device:
            self._stop()
            self._unread.clear()
            self._clock = device.clock_for(root)
            self._device = root.device

    def _stepped(self) -> None:
        clock = self._clock
        now = time.monotonic()
        is_due = now >= self._next_at
        if not (self._hooks.sampled_thread or is_due) or clock is None:
            return
        if not self._probe.patcher.is_on(can.STEP_TIMES):
            self._stop()
            return
        try:
            mark = clock.mark()
            on_core = self._cores.since_last()
            if self._hooks.sampled_thread:
                self._unread.append((self._phases, [*self._marks, mark], on_core, self._size))
            self._report(clock)
        except RuntimeError:
            is_due = False
        is_due &= len(self._unread) < _MOST_UNREAD  # the host may be far ahead of its GPU
        self._hooks.sampled_thread = get_ident() if is_due else 0
        if is_due:
            self._next_at = now + clock.gap
            self._phases = [LEADING]
            self._marks = [mark]
            self._outer = []
            self._size = 0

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
    """Counts the elements of the tensors in a batch.

    A long list counts its items, which is enough.
    """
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
    """Tells whether compiled autograd is on, which would trace the hook on the loss."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
