"""Tells apart the models that one process trains, by the parameters of its optimizers.

Optimizers belong to one model if they share parameters, or if all were made before its first
update, as a GAN's are. Folds, trials and a throwaway linear probe each make a model of their own.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from .. import patch_table as table
from ..allowance import Allowance
from ..context import Probe
from ..frames import outwards, variables_of
from ..hooks import Call
from ..protocol import Fingerprint, OptimizerCreated, OptimizerReplaced, Reply
from .identity import announce_training, describe_training
from .model_records import Model, OptimizerRecord
from .script.call_stack import current_stack

# After this many updates in a row, an optimizer is no longer taking turns with the lead.
_MOST_TURNS = 100
_MOST_GROUPS = 8


class BareWeights:
    """Stands in for the optimizer of a script that updates its weights by hand."""

    def __init__(self, parameters: list[Any]) -> None:
        self.param_groups = [{"params": parameters}]
        self.state: dict[Any, Any] = {}


class Models:
    """The optimizers of this process, and the model that each belongs to."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.has_optimizer = False
        self.current: Model | None = None  # the one that was updated last
        self.records: weakref.WeakKeyDictionary[Any, OptimizerRecord] = weakref.WeakKeyDictionary()
        self._storages: dict[int, Any] = {}  # of the current model
        self.optimizers_made = 0
        self._next_number = 0
        self._awaited: Model | None = None  # a framework's, until its first update
        self._descriptions = Allowance(most=200, refill_seconds=1)
        probe.patcher.wrap(table.NEW_OPTIMIZER, after=self._made)
        probe.events.rejoined.listen(self._forget_models)

    def _made(self, call: Call, _: None) -> None:
        record = self.record_of(call.args[0])
        if self._awaited is None and self._descriptions.take():
            self._describe(record)
        if not self.has_optimizer:
            self.has_optimizer = True
            self._probe.link.send(OptimizerCreated())

    def _describe(self, record: OptimizerRecord) -> None:
        """Describes the training now, since a resume will overwrite its weights and settings."""
        optimizer: Any = record.optimizer()
        settings = {"the optimizer": type(optimizer), **optimizer.defaults}
        for index, group in enumerate(optimizer.param_groups[:_MOST_GROUPS]):
            own = {key: value for key, value in group.items() if key != "params"}
            settings.update({f"{k} of group {index}" if index else k: v for k, v in own.items()})
        record.identity = describe_training(self._probe, parameters_of(optimizer), settings)
        record.outer_loops = current_stack(with_variables=False).loops()
        self._probe.events.optimizer_described.fire(record.identity)
        self._probe.events.training_may_begin.fire()

    def announce(self, model: Model, fingerprints: tuple[Fingerprint, ...]) -> None:
        """Announces its training, before its first update."""
        if not model.is_announced:
            self._take_number(
                model, announce_training(self._probe, model.number, model.identity, fingerprints)
            )

    def begin_training(self, module: Any, settings: dict[str, Any], folder: str) -> Reply:
        """Begins a new training, since a framework's loop is called, whatever it trains."""
        model = self._new_model()
        parameters = list(module.parameters()) if hasattr(module, "parameters") else []
        storages = weak_storages(parameters).keys() if self.current else {}.keys()
        model.is_next_stage = not storages.isdisjoint(self._storages)
        for record in self.records.values():
            record.model = record.model if storages.isdisjoint(record.storages) else None
        identity = describe_training(self._probe, parameters, settings, folder)
        reply = announce_training(self._probe, model.number, identity, by_framework=True)
        self._take_number(model, reply)
        self._awaited = model
        return reply

    def end_training(self) -> None:
        self._awaited = None

    def _take_number(self, model: Model, reply: Reply) -> None:
        assert reply.training is not None
        model.number = reply.training
        model.is_announced = True
        self._next_number = max(self._next_number, model.number + 1)

    def _forget_models(self) -> None:
        """Starts a forked child afresh, since it does not go on with its parent's models."""
        self.current = None
        self._storages = {}
        self._next_number = 0
        for record in self.records.values():
            record.model = None

    def forget_steps(self, lead: int) -> None:
        """Is for a resume that has repeated a training. Only the optimizer `lead` still leads."""
        models = [self.current, *(record.model for record in list(self.records.values()))]
        for model in filter(None, models):
            model.step = 0
            if model.lead() and model.lead().number != lead:
                model.lead = lambda: None

    def note_skipped_training(self) -> None:
        """The script has loaded what it had trained before, and begins with a later optimizer."""
        for record in list(self.records.values()):
            record.identity = record.identity._replace(is_after_load=True)

    def record_of(self, optimizer: Any) -> OptimizerRecord:
        record = self.records.get(optimizer)
        if record is None:
            record = self.records[optimizer] = OptimizerRecord(self.optimizers_made, optimizer)
            self.optimizers_made += 1
        return record

    def of(self, model: Model) -> list[OptimizerRecord]:
        return [record for record in list(self.records.values()) if record.model is model]

    def assign(self, optimizer: Any) -> OptimizerRecord:
        """Returns the optimizer's record, with a model. It is called before each update."""
        record = self.record_of(optimizer)
        if record.model is None:
            record.storages = weak_storages(parameters_of(optimizer))
            self._join(record, self._model_for(record))
        return record

    def _model_for(self, record: OptimizerRecord) -> Model:
        current = self.current
        awaited = self._awaited
        self._awaited = None
        if awaited:
            awaited.made_before = self.optimizers_made
            self.current = awaited
            self._storages = record.storages
            return awaited
        if current and not self._storages.keys().isdisjoint(record.storages):
            return current
        for other in list(self.records.values()):
            if other.model and not other.storages.keys().isdisjoint(record.storages):
                return other.model
        if current and record.number < current.made_before and current.lead():
            return current
        model = self._new_model()
        model.identity = record.identity
        model.outer_loops = record.outer_loops
        return model

    def _new_model(self) -> Model:
        self._next_number += 1
        return Model(self._next_number - 1, self.optimizers_made)

    def _join(self, record: OptimizerRecord, model: Model) -> None:
        record.model = model
        if model.step and record.number >= model.made_before:
            self._probe.link.send(OptimizerReplaced(model.number))
        lead = model.lead()
        if lead is None or _is_inside_step_of(lead.optimizer()):
            model.lead = weakref.ref(record)
        self._probe.events.optimizer_joined.fire(record)

    def leads(self, record: OptimizerRecord) -> bool:
        """Tells, after each update, whether it counts as a step of the record's model."""
        model = record.model
        assert model is not None
        lead = model.lead()
        if lead is not record:
            record.turns = record.turns + 1 if record.turns_since == model.step else 1
            record.turns_since = model.step
            if lead is None or self._replaces(record, lead):
                model.lead = weakref.ref(record)
            else:
                if record.turns >= _MOST_TURNS:
                    record.model = None  # its next update starts a model of its own
                    model.made_before = 0
                return False
        if self.current is not model or lead is not record or not model.step:
            self.current = model
            self._storages = record.storages
        return True

    def _replaces(self, record: OptimizerRecord, lead: OptimizerRecord) -> bool:
        return record.turns > 1 and not lead.storages.keys().isdisjoint(record.storages)

    def training(self, modules: Iterable[Any]) -> list[OptimizerRecord]:
        """Lists the optimizers that have updated a parameter of these modules."""
        storages = weak_storages(p for module in modules for p in module.parameters()).keys()
        records = list(self.records.values())
        return [r for r in records if r.model and not storages.isdisjoint(r.storages)]


def _is_inside_step_of(optimizer: Any) -> bool:
    """Tells whether it only wraps the one that updates, as ZeroRedundancyOptimizer does."""
    steps = (each for each in outwards(sys._getframe()) if each.f_code.co_name == "step")
    return optimizer is not None and any(variables_of(f).get("self") is optimizer for f in steps)


def innermost(optimizer: Any) -> Any:
    """Finds the optimizer with the state, which DeepSpeed, accelerate and Lightning each wrap."""
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def weak_storages(parameters: Iterable[Any]) -> dict[int, Any]:
    """Returns their storages by address, which a weak reference keeps from being reused.

    A weak reference to the parameter itself would make torch refuse to swap its contents.
    """
    from torch.multiprocessing.reductions import StorageWeakRef

    torch = sys.modules["torch"]
    tensors = (getattr(parameter, "_local_tensor", parameter) for parameter in parameters)
    tensors = (t for t in tensors if not torch.nn.parameter.is_lazy(t))
    has_storage = getattr(torch._C, "_has_storage", torch.is_tensor)
    plain = (t for t in tensors if t.layout is torch.strided and has_storage(t))
    references = [StorageWeakRef(tensor.untyped_storage()) for tensor in plain]
    return {reference.cdata: reference for reference in references}
