"""Knows whether the live training state is that of a finished step, and keeps it so for a rescue.

It is whole from the end of one update to the start of the next.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .. import device
from ..buffers import BufferCopies, differ_by_rank, running_statistics
from ..context import Probe
from ..hooks import Call
from .loop import TrainingLoop

_UPDATE_SECONDS = 5.0  # an update that is under way gets this long to end
_SAMPLED = 16


class NotWhole(Exception):
    """The live state cannot be saved. The message says why."""


class StepEnd(NamedTuple):
    """A moment at which the state is whole."""

    step: int  # as the probe counts
    position: Any  # as the framework does
    is_over: bool = True  # or else the step's callbacks, evaluation or save are still to end


class WholeState:
    """Follows the training thread, and can hold it back while another thread saves."""

    def __init__(self, probe: Probe, loop: TrainingLoop) -> None:
        self._probe, self._loop = probe, loop
        self._training_thread = threading.get_ident()
        # The training thread takes it for a moment on each step, and a rescue for all its length.
        self._gate = threading.Lock()
        self._forward_hook: Any = None  # while a rescue has the gate
        self.last = StepEnd(0, loop.position())
        self.has_updated = False  # since `last`
        self.gpus = device.gpus_of(list(loop.model.parameters()))
        self._events: list[Any] = []
        self._sample = WeightSample(loop.model.modules() if loop.is_replicated() else ())
        self._statistics = BufferCopies(running_statistics(loop.model))
        self._has_own_statistics = loop.rank != 0 and differ_by_rank(loop.model)
        self._synced: list[Any] | None = None  # the events after rank 0's came, since `last`
        self._unhook: Callable[[], None] = lambda: None
        if self._has_own_statistics:
            ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
            self._unhook = probe.hooks.wrap(ddp, "_sync_buffers", after=self._after_sync)

    def _after_sync(self, call: Call, _: None) -> None:
        """DDP sends rank 0's statistics as a step begins, and the job goes on with those."""
        if self._synced is None and call.args[0] is self._loop.model and not self.has_updated:
            with self._gate:
                self._statistics.take()
                self._synced = device.record_events(self.gpus) if self.gpus else []

    def has_own_statistics(self, end: StepEnd) -> bool:
        """Whether BatchNorm's statistics at that moment are this rank's, and not rank 0's."""
        is_synced = end.is_over and self._synced is not None and device.have_passed(self._synced, 0)
        return self._has_own_statistics and not is_synced

    def before_update(self) -> None:
        if threading.get_ident() == self._training_thread:
            with self._gate:
                self.has_updated = True

    def after_update(self) -> None:
        self._sample.take()
        if self.gpus:
            self._events = device.record_events(self.gpus)

    def after_step(self) -> None:
        with self._gate:
            self._statistics.take()
            self._synced = None
            self.after_update()
            self.last, self.has_updated = StepEnd(self._probe.step, self._loop.position()), False

    def after_loop(self) -> None:
        self._sample.let_go()
        self._unhook()

    def freeze(self, may_wait: bool) -> StepEnd:
        """Keep the training thread from its next update, until `thaw`. Raises NotWhole."""
        end = time.monotonic() + (_UPDATE_SECONDS if may_wait else 0)
        while True:
            if self._gate.acquire(timeout=_UPDATE_SECONDS):
                if found := self._step_end():
                    break
                self._gate.release()
            if time.monotonic() >= end:
                raise NotWhole("it was in the middle of an update")
            time.sleep(0.002)
        register = sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook
        self._forward_hook = register(self._wait_for_thaw)
        if not found.step:
            raise NotWhole("it has made no step yet")
        if not device.have_passed(self._events, _UPDATE_SECONDS):
            raise NotWhole("its GPU has failed, or has not finished the last update")
        return found

    def _step_end(self) -> StepEnd | None:
        if not self.has_updated:
            return self.last
        if self._loop.has_counted_step(self.last.position):
            return StepEnd(self._probe.step, self._loop.position(), is_over=False)
        return None

    def _wait_for_thaw(self, *_: Any) -> None:
        if threading.get_ident() == self._training_thread:
            with self._gate:
                pass

    def thaw(self) -> None:
        hook, self._forward_hook = self._forward_hook, None
        if hook is not None:
            hook.remove()
            self._gate.release()

    def check_weights(self) -> None:
        """Raises NotWhole."""
        if not self._sample.is_unchanged():
            raise NotWhole("its weights were changed outside an update, as for an EMA")

    @contextmanager
    def as_it_was(self, end: StepEnd) -> Iterator[None]:
        """For another thread. The next forward pass has already moved BatchNorm's statistics."""
        with device.own_streams(self.gpus):
            self.check_weights()
            if end.is_over:
                self._statistics.put_back()
            yield
            self.check_weights()


class WeightSample:
    """A few values of one trained weight, which show a change that no optimizer made."""

    def __init__(self, modules: Iterable[Any]) -> None:
        trained = [
            (weakref.ref(module), name)
            for module in modules
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and _is_plain(parameter)
        ]
        self._place: Any = trained[-1] if trained else None
        self._view: Any = None
        self._copy: Any = None

    def _weight(self) -> Any:
        return self._place and self._place[0]()._parameters.get(self._place[1])

    def take(self) -> None:
        weight = self._weight()
        if self._view is not None and weight is not None and _is_at(weight, self._view):
            self._copy.copy_(self._view)
        elif weight is not None and _is_plain(weight):
            self._view = _head(weight)
            self._copy = self._view.clone()
        else:
            self._view = self._copy = None

    def let_go(self) -> None:
        self._view = None

    def is_unchanged(self) -> bool:
        weight = self._weight()
        if self._copy is None or weight is None or not _is_plain(weight):
            return True
        return device.read([self._copy], "float64") == device.read([_head(weight)], "float64")


def _is_plain(parameter: Any) -> bool:
    return bool(device.readable([parameter]))


def _is_at(weight: Any, view: Any) -> bool:
    return bool(weight.data_ptr() == view.data_ptr())


def _head(weight: Any) -> Any:
    values = sys.modules["torch"].atleast_1d(weight.detach())
    return values[(0,) * (values.dim() - 1)][:_SAMPLED]
