"""Makes an update a no-op, while the data and the schedule move on.

torch's optimizers pass over a weight that has no gradient. All ranks decide alike: they count the
same steps, and those that share a model have one verdict on its gradients.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from .. import capabilities as can
from .. import device
from .. import patch_table as table
from ..context import Probe
from ..frames import outwards
from ..protocol import NonfiniteWeights, SkippedUpdate
from ..training.buffers import Buffer, BufferCopies
from ..training.fingerprint import fingerprints
from ..training.model_records import OptimizerRecord
from ..training.models import Models, parameters_of
from .gradient_check import GradientCheck, GradientVerdict
from .samples import Samples
from .shards import mesh_groups

# Where NaN is more common than this, it is a mistake in the program, and must come to light.
_MOST_DROPPED = 4
_OF_STEPS = 8
_MOST_BUFFER_ELEMENTS = 2**20  # a larger one is a mask or a table, which no forward pass changes


class SkipSteps:
    """Skips the steps that the orders name, and drops updates whose gradients are not finite."""

    def __init__(self, probe: Probe, models: Models) -> None:
        self._probe = probe
        self._models = models
        self._samples = Samples(probe)
        self._named = set(probe.orders.skipped_steps)
        self._drops_left = probe.orders.nonfinite_skips
        self._dropped: deque[int] = deque(maxlen=_MOST_DROPPED)  # as `probe.updates` counts
        self._poisoned: NonfiniteWeights | None = None  # dated from the first of too many drops
        self._buffers = StepBuffers(probe)
        drops = probe.orders.drops_nonfinite
        self._check = GradientCheck(probe, models, self._limits) if drops else None
        # These are about the step whose backward passes came last.
        self._losses: list[Any] = []
        self._step: tuple[int, int] | None = None  # its model and number
        self._skip: SkippedUpdate | None = None
        self._is_reported = False
        self._done: set[int] = set()  # the optimizers that have been called, by their numbers
        self._hidden: dict[OptimizerRecord, tuple[Any, list[tuple[Any, Any]]]] = {}
        probe.patcher.use(table.DECIDE_UPDATES, self._hook_optimizers)
        probe.events.backward.listen(self._begin_step)
        probe.events.micro_batch.listen(self._note_loss)
        probe.events.updated.listen(self._after_update)
        probe.events.stepped.listen(self._after_step)

    def _hook_optimizers(self, register: Callable[..., Any]) -> None:
        decide = self._probe.hooks.guard(self._decide)

        def after(closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
            def closure_and_decision() -> Any:
                loss = closure()
                decide(optimizer)
                return loss

            return closure_and_decision

        def before_update(optimizer: Any, args: Any, kwargs: Any) -> Any:
            if callable(kwargs.get("closure")):  # the gradients are yet to be computed
                return args, {**kwargs, "closure": after(kwargs["closure"], optimizer)}
            if len(args) > 1 and callable(args[1]):
                return (args[0], after(args[1], optimizer), *args[2:]), kwargs
            return decide(optimizer)

        register(before_update)

    def _begin_step(self, *_: Any) -> None:
        self._losses = []
        self._step = None
        self._skip = None
        self._is_reported = False
        self._done = set()

    def _note_loss(self, root: Any) -> None:
        if root.numel() == 1 and self._drops_left:
            self._losses.append(root.detach())

    def _decide(self, optimizer: Any) -> None:
        if not self._probe.patcher.is_on(can.SKIP_STEPS):  # since a later import, as of FSDP
            return
        record = self._models.records.get(optimizer)
        if record is None or record.model is None or _is_inside_own_step(optimizer):
            return
        if record.number in self._done and mesh_groups(optimizer):
            self._begin_step()  # on a rank that had no backward pass to run
        verdict = self._check.judge(optimizer) if self._check else GradientVerdict()
        self._step = self._step or (record.model.number, record.model.step + 1)
        self._skip = self._skip or self._reason_to_skip(verdict, *self._step)
        if self._skip is not None and record not in self._hidden:
            weights = [weight for weight in parameters_of(optimizer) if weight.grad is not None]
            self._buffers.put_back()
            self._hidden[record] = (_checksums(record), [(each, each.grad) for each in weights])
            for weight in weights:
                weight.grad = None

    def _limits(self) -> tuple[bool, bool]:
        """Returns whether it is out of drops, and whether they have become too common."""
        return not self._drops_left, len(self._dropped) == _MOST_DROPPED and self._age < _OF_STEPS

    @property
    def _age(self) -> int:
        """Counts the updates since the oldest drop that it remembers."""
        return self._probe.updates - self._dropped[0] if self._dropped else 0

    def _reason_to_skip(
        self, verdict: GradientVerdict, model: int, step: int
    ) -> SkippedUpdate | None:
        if model == self._probe.orders.skipped_model and step in self._named:
            self._probe.events.loss_is_void.fire()
            return SkippedUpdate(model, step, False, self._samples.of_step())
        if not verdict.is_nonfinite or verdict.is_out_of_drops:
            return None
        if verdict.is_too_common:
            self._poisoned = NonfiniteWeights(model, max(1, step - min(self._age, _OF_STEPS)))
            return None
        self._probe.events.update_dropped.fire()
        self._drops_left -= 1
        self._dropped.append(self._probe.updates)
        is_source = not all(device.are_finite([loss.abs() for loss in self._losses]))
        is_partial = verdict.is_local or bool(self._done)
        samples = self._samples.of_step()
        return SkippedUpdate(model, step, True, samples, is_source, is_partial=is_partial)

    def _after_update(self, optimizer: Any) -> None:
        """Gives the script its gradients back, since it may go on to read them."""
        record = self._models.records.get(optimizer)
        if record is None or _is_inside_own_step(optimizer):
            return
        self._done.add(record.number)
        if record not in self._hidden or self._skip is None:
            return
        before, gradients = self._hidden.pop(record)
        for weight, gradient in gradients:
            weight.grad = gradient
        took_effect = _checksums(record) == before
        if not (self._is_reported and took_effect):
            self._is_reported = True
            self._probe.link.send(self._skip._replace(took_effect=took_effect))

    def _after_step(self) -> None:
        self._samples.end_step()
        if poisoned := self._poisoned:
            self._poisoned = None
            self._probe.link.send(poisoned)
        if self._drops_left or self._probe.step + 1 in self._named:
            self._buffers.take()


def _is_inside_own_step(optimizer: Any) -> bool:
    """Tells whether this step is called by the same optimizer's.

    A subclass's step may call its parent's, and go on with the weights afterwards.
    """
    steps = (f for f in outwards(sys._getframe()) if f.f_code.co_name == "wrapper")
    own = (f for f in steps if f.f_globals["__name__"] == "torch.optim.optimizer")
    return sum(frame.f_locals.get("self") is optimizer for frame in own) > 1


def _checksums(record: OptimizerRecord) -> list[str]:
    return [fingerprint.checksum for fingerprint in fingerprints([record])]


class StepBuffers:
    """The buffers of the modules that train, as they were before a step's forward passes."""

    def __init__(self, probe: Probe) -> None:
        self._seen: set[int] = set()
        self._copies: list[BufferCopies] = []
        self._hook: Any = None
        self._note = probe.hooks.guard(self._note_module)
        probe.patcher.use(table.STEP_MODULES, self._watch_modules)
        probe.events.read.listen(self._forget)
        probe.events.stepped.listen(self._stop_watching)

    def _watch_modules(self, register: Callable[..., Any]) -> None:
        self._hook = register(self._note)

    def _stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _forget(self, _: str) -> None:
        """Drops the copies, since a checkpoint may replace the buffers after a forward pass."""
        if self._hook is not None:
            self._seen = set()
            self._copies = []

    def _note_module(self, called: Any, _: Any) -> None:
        if id(called) in self._seen or not called.training:
            return
        modules = [module for module in called.modules() if id(module) not in self._seen]
        self._seen.update(map(id, modules))
        self._copies.append(BufferCopies(buffer for m in modules for buffer in _state_of(m)))
        self._copies[-1].take()

    def take(self) -> None:
        for copies in self._copies:
            copies.take()

    def put_back(self) -> None:
        for copies in self._copies:
            copies.put_back()


def _state_of(module: Any) -> list[Buffer]:
    plain = sys.modules["torch"].Tensor
    return [
        (module, name)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
        and type(buffer) is plain
        and buffer.numel() <= _MOST_BUFFER_ELEMENTS
    ]
