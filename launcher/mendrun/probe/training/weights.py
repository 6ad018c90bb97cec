"""Checks that the trained weights are finite, at moments when that costs the job nothing."""

from __future__ import annotations

import sys
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .. import device
from .. import patch_table as table
from ..context import Probe
from ..protocol import FinalWeights, NonfiniteWeights
from .model_records import Model, OptimizerRecord
from .models import Models, parameters_of, weak_storages

_SPOT_CHECK = 65536  # elements of each tensor; a NaN spreads, and the verifier reads the rest
_CHECK_AFTER_BAD_STEPS = (3, 6, 12)


class Weights:
    """Reports NaN in a model's weights: after bad steps, at a save, and at its end."""

    def __init__(self, probe: Probe, models: Models) -> None:
        self._probe = probe
        self._models = models
        self._trained: weakref.WeakSet[TrainedWeights] = weakref.WeakSet()
        self._with_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        probe.patcher.use(table.NEW_BUFFERS, lambda add: add(probe.hooks.guard(self._note_buffer)))
        probe.events.optimizer_joined.listen(self._adopt)
        probe.events.bad_steps.listen(self._check_after)
        probe.events.saving.listen(self._check)
        probe.events.rejoined.listen(self._forget)
        probe.events.exit.listen(self._check_at_exit)

    def _note_buffer(self, module: Any, *_: Any) -> None:
        self._with_buffers[id(module)] = module

    def _adopt(self, record: OptimizerRecord) -> None:
        optimizer: Any = record.optimizer()
        assert record.model is not None
        trained = TrainedWeights(self._probe, record.model, optimizer, self._buffers_of(record))
        self._trained.add(trained)
        if not parameters_of(optimizer):
            self._probe.events.stepped.listen(self._find_weights)
        # The optimizer owns it, so the probe never keeps a model's memory alive.
        if hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
            optimizer.register_state_dict_pre_hook(trained)
        else:
            optimizer.mendrun_weights = trained

    def _find_weights(self) -> None:
        """ZeRO-3's optimizer has none between its updates, but its state comes to name them."""
        if all([trained.has_found_weights() for trained in list(self._trained)]):  # noqa: C419
            self._probe.events.stepped.remove(self._find_weights)

    def _buffers_of(self, record: OptimizerRecord) -> list[tuple[Any, str]]:
        """Lists the finite buffers beside a trained parameter, or in a first model's norm."""
        found = []
        for module in list(self._with_buffers.values()):
            own = weak_storages(module.parameters(recurse=False))
            is_norm = not own and not self._probe.updates and "running_mean" in module._buffers
            if is_norm or not own.keys().isdisjoint(record.storages):
                buffers = {k: v for k, v in module._buffers.items() if v is not None}
                found += [(module, name) for name, t in buffers.items() if device.readable([t])]
        tensors = [module._buffers[name] for module, name in found]
        return [pair for pair, ok in zip(found, device.are_finite(tensors)) if ok]  # noqa: B905

    def _check_after(self, bad_steps: int) -> None:
        if bad_steps in _CHECK_AFTER_BAD_STEPS and self._models.current:
            self._check(self._models.current, at_save=False)

    def _check(self, model: Model, at_save: bool = True) -> None:
        own = [trained for trained in list(self._trained) if trained.model is model]
        if not all(trained.is_finite(_SPOT_CHECK) for trained in own):
            self._probe.link.send(NonfiniteWeights(model.number, model.step, at_save))

    def _forget(self) -> None:
        for trained in list(self._trained):
            trained.drop()

    def _check_at_exit(self) -> None:
        for trained in list(self._trained):
            trained.check_in_full()


def _without_fake_tensors() -> AbstractContextManager[Any]:
    """Leaves torch's fake mode for a moment.

    An optimizer may be collected at any moment, also while DTensor works out a shape.
    """
    fake = sys.modules.get("torch._subclasses.fake_tensor")
    return getattr(fake, "unset_fake_temporarily", nullcontext)()


class TrainedWeights:
    """One optimizer's weights, checked in full when it is dropped or the process ends."""

    def __init__(
        self, probe: Probe, model: Model, optimizer: Any, buffers: list[tuple[Any, str]]
    ) -> None:
        self.model = model
        self._probe = probe
        self._buffers = buffers
        self._optimizer = weakref.ref(optimizer)
        parameters = parameters_of(optimizer)
        # Those with no gradient are not updated, and may hold uninitialised memory.
        self._parameters = [p for p in parameters if p.grad is not None] or parameters
        self._report = probe.hooks.guard(TrainedWeights._report_final)

    def has_found_weights(self) -> bool:
        """DeepSpeed shows its optimizer one group at a time, and a script may add groups."""
        state = getattr(self._optimizer(), "state", ())
        stateful = [key for key in state if isinstance(key, sys.modules["torch"].Tensor)]
        self._parameters = stateful or self._parameters
        return bool(self._parameters)

    def __call__(self, optimizer: Any) -> None:
        """Does nothing, as a hook."""

    def is_finite(self, most: int | None) -> bool:
        self.has_found_weights()
        buffers = [module._buffers.get(name) for module, name in self._buffers]
        tensors = [*self._parameters, *(buffer for buffer in buffers if buffer is not None)]
        return all(device.are_finite(tensors, most))

    def drop(self) -> None:
        self._parameters = []
        self._buffers = []
        self._optimizer = weakref.ref(set())

    def check_in_full(self) -> None:
        if self._parameters and self._probe.link.socket is not None:
            with _without_fake_tensors():
                self._report(self)
        self.drop()

    def _report_final(self) -> None:
        tensors = device.readable(self._parameters)
        gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if tensors and not device.is_capturing() and self._probe.can_read(gpu):
            model = self.model
            self._probe.link.send(FinalWeights(model.number, model.step, self.is_finite(None)))

    def __del__(self) -> None:
        self.check_in_full()
