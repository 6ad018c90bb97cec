"""Counts training steps, and reports each one's loss and whether its update was skipped.

A step is the backward passes up to an update of a model's lead optimizer.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import Any

from .. import device, protocol
from .. import patch_table as table
from ..context import Probe
from ..frames import outwards
from ..hooks import Call
from .digests import Queued
from .dtypes import graph_nodes
from .engine import EngineCalls
from .first_update import FirstUpdates
from .model_records import OptimizerRecord
from .models import BareWeights, Models, innermost, parameters_of

_MOST_PENDING = 256  # this many backward passes with no update are reported on their own
_MOST_NODES = 100_000
_GRADIENT_CHECK_STEPS = 16  # between two looks at the gradients, in a long run of bad losses


class Steps:
    """Hooks backward passes, optimizers and loss scalers."""

    def __init__(self, probe: Probe, models: Models) -> None:
        self._probe = probe
        self.models = models
        self._events = probe.events
        self._first_updates = FirstUpdates(probe, models)
        self._torch: Any = None
        self._readback = device.Readback(self._report)
        self._losses: list[Any] = []
        self._loss_events: dict[int, list[Any]] = {}  # by the place of a loss that is on a GPU
        self.pending = 0  # backward passes that no update has used yet
        self._usual_batches = 0  # the most that a step has had
        self._on_gpu = False
        self._unscaled: Any = None
        self._saw_backward = False
        self._bare_weights: BareWeights | None = None
        # A loss scaler or DeepSpeed is around the optimizer's step, and will close the step.
        self.managed = False
        self._managed_by: Any = None
        self._applied = False
        self._overflow: Any = 0.0
        self._bad_steps = 0
        self._learns = self._is_dropped = False
        self._unseen_update: Any = None
        # A weak reference to the optimizer that made the last step. Its next needs no looking up.
        self._lead: Any = _no_optimizer
        self._graph_task: Callable[[], int] = _graph_task_by_stack
        # A resume may repeat a training on the way to its snapshot. That is set-up, and no step.
        self.is_repeating = False
        self.repeated = 0  # updates
        self._hook_torch()
        EngineCalls(probe, self._engine_backward)
        probe.events.writing.listen(self._catch_up)
        probe.events.saving.listen(lambda _: self._flush())
        probe.events.crash.listen(self._readback.salvage)
        probe.events.loss_is_void.listen(lambda: self._losses.clear())
        probe.events.update_dropped.listen(self._note_dropped)
        probe.events.exit.listen(self._finish)

    def _hook_torch(self) -> None:
        hooks = self._probe.hooks
        patcher = self._probe.patcher
        after_update = hooks.guard(self._after_update)

        def post_hook(updated: Any, *_: Any) -> None:
            if hooks.is_compiling():
                self._unseen_update = updated  # the compiled code repeats this store on every call
            else:
                after_update(updated)

        hooks.on_import("torch", lambda torch: setattr(self, "_torch", torch))
        patcher.use(table.GRAPH_TASK, lambda function: setattr(self, "_graph_task", function))
        patcher.wrap(table.BACKWARD, before=self._backward)
        patcher.wrap(table.SCALE_LOSS, before=self._scaling)
        patcher.wrap(table.SCALE_SHARDED_LOSS, before=self._scaling)
        patcher.wrap(table.SCALER_STEP, self._before_scaler_step, self._after_scaler_step)
        patcher.use(table.BEFORE_UPDATES, lambda add: add(hooks.guard(self._before_update)))
        patcher.use(table.AFTER_UPDATES, lambda add: add(post_hook))
        patcher.use(table.SKIP_CODE, lambda skip_code: skip_code(post_hook.__code__))

    def _catch_up(self) -> None:
        """Counts an update that was compiled, and so ran no hook."""
        optimizer = self._unseen_update
        self._unseen_update = None
        if optimizer is not None:
            self._after_update(optimizer)

    # Training that is repeated.

    @property
    def updates_made(self) -> int:
        return self._probe.updates + self.repeated

    def end_repeat(self, lead: int) -> None:
        if self.is_repeating:
            self.is_repeating = False
            self.pending = 0
            self._bare_weights = None
            self.models.forget_steps(lead)
            if not self.repeated:
                self.models.note_skipped_training()
            self._events.training_may_begin.fire()

    # Backward passes.

    def losses_under_way(self) -> list[Queued]:
        events = self._loss_events if self._on_gpu else {}
        return [Queued(loss, events.get(n, [])) for n, loss in enumerate(self._losses)]

    def _scaling(self, call: Call) -> None:
        if call.args[0].is_enabled() and len(call.args) > 1:
            self.note_unscaled(call.args[1])

    def note_unscaled(self, loss: Any) -> None:
        is_scalar = isinstance(loss, self._torch.Tensor) and loss.numel() == 1
        if self._unscaled is None and is_scalar:
            self._unscaled = loss.detach()

    def _backward(self, call: Call) -> None:
        self._count_backward(call.args[0] if call.args else call.kwargs["tensors"])

    def _engine_backward(self, roots: Any) -> None:
        """Counts a backward pass that called the engine directly.

        A pipeline replaces each output, the loss too, by one element of uninitialised memory.
        """
        self._count_backward(roots, self._unscaled is not None or roots[0].shape == ())

    def _count_backward(self, root: Any, may_be_loss: bool = True) -> None:
        if self._graph_task() != -1:
            return  # reentrant activation checkpointing
        root = root[0] if isinstance(root, (list, tuple)) and root else root
        unscaled = self._unscaled
        self._unscaled = None
        if not isinstance(root, self._torch.Tensor) or root.is_meta or device.is_capturing():
            return
        if self._unseen_update is not None:
            self._catch_up()
        # A script may leave its optimizer out after an overflow, on every step from then on.
        if self.pending >= (2 * self._usual_batches or _MOST_PENDING) and not self.is_repeating:
            self._send_pending()
        self._saw_backward = True
        self.managed = False
        self.pending += 1
        if not self.is_repeating:
            self._note_backward(root, unscaled, may_be_loss)
        if not self._probe.updates and self._bare_weights is None:
            self._bare_weights = _trained_by(root)
        if not self.models.has_optimizer:
            self._count_bare_step(root)

    def _note_backward(self, root: Any, unscaled: Any, may_be_loss: bool) -> None:
        loss = root if unscaled is None else unscaled
        events = self._events  # on most steps these have no listener, and a call costs time
        if events.backward.listeners and self.pending == 1:
            events.backward.fire(root, unscaled is not None)
        if events.micro_batch.listeners:
            events.micro_batch.fire(root)
        if events.loss.listeners:
            events.loss.fire(loss, may_be_loss)
        if may_be_loss and root.numel() == 1:
            self._note_loss(root, loss)

    def _count_bare_step(self, root: Any) -> None:
        """Counts each backward pass as a step, in a job without an optimizer."""
        updates = self.updates_made
        if self._bare_weights is None or (updates and updates & (updates - 1) == 0):
            self._bare_weights = _trained_by(root)  # the script may have moved on to other weights
        self._close_step(self._prepare(self._bare_weights), 0.0, 0.0)

    def _note_loss(self, root: Any, loss: Any) -> None:
        # After two bad steps in a row it is worth a sync to see the next ones in time.
        value = device.scalar(loss, wait=self._bad_steps >= 2 and not self._learns)
        if isinstance(value, float):
            if not math.isfinite(value):
                self._probe.events.nonfinite_loss.fire(root)
        elif value is None:
            return
        else:
            # The next replay of a CUDA graph writes its own loss to the same place.
            value = value.clone()
            self._on_gpu = True
            self._probe.gpu = value.device
            self._loss_events[len(self._losses)] = device.record_events([value.device])
        self._losses.append(value)

    # Updates.

    def _prepare(self, optimizer: Any) -> OptimizerRecord:
        self._lead = _no_optimizer
        if self._probe.link.is_forked:
            self._probe.rejoin()
        record = self.models.assign(optimizer)
        if record.model is not None and not (record.model.is_reported or self.is_repeating):
            self._first_updates.look(record)
        return record

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.is_repeating or (not self._saw_backward and _is_dummy(optimizer)):
            return
        events = self._events
        has_closure = (kwargs or len(args) > 1) and _has_closure(args, kwargs)
        if events.changing_weights.listeners and not has_closure:
            events.changing_weights.fire()
        if not self.managed and (self._lead() is not optimizer or self._probe.link.is_forked):
            self._prepare(optimizer)
        if self._bad_steps % _GRADIENT_CHECK_STEPS == 1 and not self._learns:
            self._learns = device.has_useful_gradients(parameters_of(optimizer))
        if events.updating.listeners:
            events.updating.fire(optimizer)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if not self._saw_backward and _is_dummy(optimizer):
            return
        if self._events.updated.listeners and not self.is_repeating:
            self._events.updated.fire(optimizer)
        if self.managed:
            self._applied = True
            # A fused optimizer is always called, and skips the update on the device.
            self._overflow = getattr(optimizer, "found_inf", 0.0)
        elif self._lead() is not optimizer or not self._close_plain_step(optimizer):
            self._close_step(self.models.assign(optimizer), 0.0, 0.0)

    def _note_dropped(self) -> None:
        """Has the step count as one that a loss scaler has skipped."""
        self._is_dropped = True
        self._lead = _no_optimizer

    def _before_scaler_step(self, call: Call) -> None:
        if call.args[0].is_enabled() and not self.managed:
            self.begin_managed(call.args[1] if call.args[1:] else call.kwargs["optimizer"])
            self._managed_by = call.args[0]

    def _after_scaler_step(self, call: Call, _: Any) -> None:
        scaler = call.args[0]
        if self.managed and self._managed_by is scaler:
            optimizer = call.args[1] if call.args[1:] else call.kwargs["optimizer"]
            self.end_managed(optimizer, self._overflow if self._applied else 1.0, scaler._scale)

    def begin_managed(self, optimizer: Any) -> None:
        self.managed = True
        self._applied = False
        self._overflow = 0.0
        self._managed_by = None
        self._prepare(innermost(optimizer))
        if not self.is_repeating:
            self._probe.events.about_to_update.fire()

    def end_managed(self, optimizer: Any, skipped: Any, scale: Any) -> None:
        self.managed = False
        self._managed_by = None
        self._close_step(self.models.assign(innermost(optimizer)), skipped, scale)

    def _close_plain_step(self, optimizer: Any) -> bool:
        """Closes the commonest step quickly: it has one finite loss, which is known already."""
        probe = self._probe
        model = self.models.current
        losses = self._losses
        is_waiting = self._on_gpu or self._readback.queued or self._readback.copying
        if is_waiting or self._bad_steps or self.pending != 1 or len(losses) != 1:
            return False
        if model is None or not math.isfinite(loss := losses[0]):
            return False
        self._losses = []
        self.pending = 0
        probe.updates += 1
        probe.step = model.step = step = model.step + 1
        rate = _rate_of(optimizer)
        flags = protocol.HAS_LOSS
        probe.link.send_step(
            protocol.pack_step(probe.pid, model.number, step, time.time(), loss, 0, rate, 1, flags)
        )
        probe.events.stepped.fire()
        return True

    def _close_step(self, record: OptimizerRecord, skipped: Any, scale: Any) -> None:
        model = record.model
        probe = self._probe
        assert model is not None
        self._lead = _no_optimizer
        skipped = 1.0 if self._is_dropped else skipped
        self._is_dropped = False
        if (self._saw_backward and not self.pending) or device.is_capturing():
            return
        if not self.models.leads(record):
            # Its losses are not on the scale of the lead's.
            self._losses = []
            self.pending = 0
            return
        if self.is_repeating:
            self.repeated += 1
            self.pending = 0
            model.step += 1
            probe.events.step_repeated.fire()
            return
        if not model.is_reported:
            model.is_reported = True
            self._first_updates.report(record, self.pending)
            if self.models.has_optimizer:
                self._bare_weights = None
        probe.updates += 1
        probe.step = model.step = model.step + 1
        self._lead = record.optimizer
        self._usual_batches = max(self._usual_batches, self.pending)
        self._send(model.number, _rate_of(record.optimizer()), 0, skipped, scale)
        probe.events.stepped.fire()

    # Reports.

    def _send_pending(self) -> None:
        current = self.models.current
        self._probe.updates += bool(self._probe.updates)  # what it writes next is another save
        self.pending = math.ceil(self.pending / (self._usual_batches or 1))  # now in steps
        self._send(current.number if current else 0, math.nan, protocol.NO_UPDATE)

    def _send(
        self, model: int, rate: float, flags: int, skipped: Any = 0.0, scale: Any = 0.0
    ) -> None:
        values = [self._number(skipped), self._number(scale), *self._losses]
        step = self._probe.step
        now = time.time()
        label = (model, step, now, rate, self.pending, flags)
        on_gpu = self._on_gpu
        self._on_gpu = False
        self._losses = []
        self.pending = 0
        if not self._readback.put(label, values, on_gpu):
            # Which step failed must not depend on how far the GPU had got.
            unread = (model, step, now, 0.0, 0.0, rate, 0, protocol.UNREAD)
            self._probe.link.send_step(protocol.pack_step(self._probe.pid, *unread))

    def _number(self, value: Any) -> Any:
        """Reads a flag or a loss scale, which is 0 where it cannot be read."""
        if type(value) is float:
            return value
        number = device.scalar(value)
        self._on_gpu |= number is not None and not isinstance(number, float)
        return 0.0 if number is None else number

    def _report(self, label: tuple[int, int, float, float, int, int], numbers: list[float]) -> None:
        model, step, when, rate, batches, flags = label
        skipped, scale, *losses = numbers
        # One NaN among a step's micro-batches, such as one with no labels, does no harm.
        finite = [*filter(math.isfinite, losses)]
        loss = sum(finite) / len(finite) if finite else math.nan
        flags |= (protocol.HAS_LOSS if losses else 0) | (protocol.SKIPPED if skipped else 0)
        self._bad_steps = self._bad_steps + 1 if losses and not finite else 0
        if self._bad_steps and self._learns and not skipped:
            flags |= protocol.LEARNS
        if not self._bad_steps or self._bad_steps % _GRADIENT_CHECK_STEPS == 1:
            self._learns = False  # until the next update shows it again
        record = (self._probe.pid, model, step, when, loss, scale, rate, batches, flags)
        self._probe.link.send_step(protocol.pack_step(*record))
        if self._bad_steps:
            self._probe.events.bad_steps.fire(self._bad_steps)

    def _flush(self) -> None:
        if self._torch is not None and not device.is_capturing():
            self._readback.flush()

    def _finish(self) -> None:
        if self._probe.link.socket is None or not self._probe.can_read(self._probe.gpu):
            return
        self._catch_up()
        if self.pending:
            self._send_pending()
        self._flush()
        if self._bare_weights is not None and not self._probe.updates:
            self.models.assign(self._bare_weights)  # an optimizer was made, but never used


def _graph_task_by_stack() -> int:
    """Returns -1 unless an autograd function's backward runs, as `_current_graph_task_id` does."""
    frames = outwards(sys._getframe())
    modules = (frame.f_globals.get("__name__") for frame in frames)
    return 0 if "torch.autograd.function" in modules else -1


def _no_optimizer() -> None:
    """Stands in for a weak reference to nothing."""


def _has_closure(args: Any, kwargs: Any) -> bool:
    return bool(kwargs.get("closure") or any(map(callable, args[1:])))


def _is_dummy(optimizer: Any) -> bool:
    """Tells whether every rate is zero.

    Checkpoint loaders create an optimizer's state with an update that changes nothing.
    """
    return not any(group.get("lr", 1) for group in optimizer.param_groups)


def _trained_by(loss: Any) -> BareWeights:
    nodes = graph_nodes(loss, _MOST_NODES)
    return BareWeights([node.variable for node in nodes if hasattr(node, "variable")])


def _rate_of(optimizer: Any) -> float:
    """Returns the first group's rate, or NaN where reading it would take a sync."""
    groups = getattr(optimizer, "param_groups", None)
    rate = groups[0].get("lr") if groups else None
    return rate if isinstance(rate, float) else math.nan
