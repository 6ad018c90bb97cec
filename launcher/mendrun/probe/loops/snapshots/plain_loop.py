"""Is the TrainingLoop of one hand-written training, whose checkpoint is a snapshot."""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any

from ..training_loop import SaveRequest, TrainingLoop, WrittenSave
from .heads import Observers
from .job_state import JobState
from .running import RunningLoops
from .state.walk import Slot
from .writer import SnapshotWriter, check_supported, estimated_size


class PlainLoop(TrainingLoop):
    """Is made at a head of the innermost loop. It raises CannotSnapshot if that cannot be saved."""

    name = "A hand-written loop"
    resume_parameter = ""

    def __init__(self, observers: Observers, running: RunningLoops, state: JobState) -> None:
        super().__init__(running)
        level = running.levels[-1]
        slots = state.slots(level, state.dead_paths(level))
        check_supported(slots)
        self._models = list(map(weakref.ref, _trained_models(slots)))
        self._records = observers.models.records
        self._weight_bytes = estimated_size(slots)
        self.snapshots_of = str(level.site)
        self.writer = SnapshotWriter(observers, running, state, lambda: self.model)

    @property
    def model(self) -> Any:
        models = self._living_models()
        return models[0] if len(models) == 1 else sys.modules["torch"].nn.ModuleList(models)

    def _living_models(self) -> list[Any]:
        return [model for each in self._models if (model := each()) is not None]

    @property
    def optimizers(self) -> list[Any]:
        return list(self._records)

    @property
    def folder(self) -> str:
        return os.getcwd()

    def size(self) -> int:
        return self._weight_bytes

    def is_replicated(self) -> bool:
        """A survivor finds out for each tensor whether its own will do for another rank."""
        models = self._living_models()
        is_whole = bool(models) and all(map(self.holds_all_of, models))
        return self.world_size == 1 or (is_whole and not self.has_sharded_optimizer)

    def position(self) -> None:
        return None

    def has_counted_step(self, since: Any) -> bool:
        return False  # only the next head shows that

    def write(self, request: SaveRequest) -> WrittenSave:
        return self.writer.write(request)


def _trained_models(slots: list[Slot]) -> list[Any]:
    """Finds the outermost modules that have a weight with a gradient, or in an optimizer."""
    torch = sys.modules["torch"]
    module = torch.nn.Module
    optimizers = [s.value for s in slots if issubclass(type(s.value), torch.optim.Optimizer)]
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    trained = {id(weight) for group in groups for weight in group["params"]}
    found = [s.value for s in slots if s.kind == "object" and issubclass(type(s.value), module)]
    inner = {id(child) for each in found for child in each._modules.values()}

    def is_trained_model(model: Any) -> bool:
        weights = module.parameters(model)
        return any(id(each) in trained or each.grad is not None for each in weights)

    outermost = [each for each in found if id(each) not in inner]
    return [
        each for each in outermost if is_trained_model(each) or hasattr(each, "save_checkpoint")
    ]
