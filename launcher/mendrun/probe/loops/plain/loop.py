"""Is the TrainingLoop of one hand-written training, whose checkpoint is a snapshot."""

from __future__ import annotations

import os
import sys
import weakref
from itertools import chain
from typing import Any

from ...context import Probe
from ...protocol import SNAPSHOT_NAME, random_file
from ...training.buffers import running_statistics
from ...training.models import BareWeights, Models, parameters_of
from ..training_loop import SaveRequest, TrainingLoop, WrittenSave
from .files import Place, RankPart, write_parts
from .gradients import LastingGradients
from .job_state import JobState
from .last_head.keeper import LastHead
from .running import RunningLoops
from .state.capture import StateNode
from .state.tensors import TensorTable
from .state.values import CannotSnapshot, encode
from .state.walk import Slot, is_trained, shown

_LASTING = "some gradients are not cleared from one step to the next"


class PlainLoop(TrainingLoop):
    """Is made at a head of the innermost loop. It raises CannotSnapshot if that cannot be saved."""

    name = "A hand-written loop"
    resume_parameter = ""

    def __init__(
        self, probe: Probe, models: Models, running: RunningLoops, state: JobState
    ) -> None:
        super().__init__(running)
        self._probe = probe
        self._running = running
        self._state = state
        level = running.levels[-1]
        slots = state.slots(level, state.dead_paths(level))
        _check_supported(slots)
        self._models = list(map(weakref.ref, _trained_models(slots)))
        self._weight_bytes = sum(_bytes_to_save(slot) for slot in slots)
        self.snapshots_of = str(level.site)
        self._records = models.records
        self.gradients = LastingGradients(probe, self._weights, self._optimized)
        self.last_head = LastHead(state, running.positions, self._statistics)

    @property
    def model(self) -> Any:
        models = self._living_models()
        return models[0] if len(models) == 1 else sys.modules["torch"].nn.ModuleList(models)

    def _living_models(self) -> list[Any]:
        return [model for each in self._models if (model := each()) is not None]

    def _optimizers(self) -> list[Any]:
        return list(self._records)

    def _weights(self) -> list[Any]:
        weights = [*self.model.parameters(), *chain(*map(parameters_of, self._optimizers()))]
        return list({id(each): each for each in weights}.values())

    def _optimized(self) -> set[int]:
        real = (each for each in self._optimizers() if not isinstance(each, BareWeights))
        return {id(weight) for optimizer in real for weight in parameters_of(optimizer)}

    @property
    def mid_step_obstacle(self) -> str:
        """Says why no snapshot can be made at a failure, if that is known."""
        return _LASTING if self.gradients.do_last else self.last_head.lasting_problem

    def _statistics(self) -> set[int]:
        return {id(module._buffers[name]) for module, name in running_statistics(self.model)}

    @property
    def folder(self) -> str:
        return os.getcwd()

    def size(self) -> int:
        return self._weight_bytes

    def is_replicated(self) -> bool:
        """A survivor finds out for each tensor whether its own will do for another rank."""
        models = self._living_models()
        return self.world_size == 1 or (bool(models) and all(map(self.holds_all_of, models)))

    def position(self) -> None:
        return None

    def has_counted_step(self, since: Any) -> bool:
        return False  # only the next head shows that

    def write(self, request: SaveRequest) -> WrittenSave:
        folder = os.path.join(request.folder, SNAPSHOT_NAME)
        os.makedirs(folder, 0o700, exist_ok=True)
        table = TensorTable()
        if request.is_at_once and self.gradients.may_have_changed:
            raise CannotSnapshot(_LASTING)
        if request.is_at_once:
            places, nodes = self.last_head.own_part(request.end.step, table)
        else:
            levels = self._running.levels
            places = self._state.places(levels, table)
            nodes = self._state.nodes(levels, table, self.gradients.must_be_saved)
        parts = {self.rank: self._part(places, nodes, request.own_random())}
        for rank, random in enumerate(request.random_by_rank or ()):
            if rank != self.rank:
                parts[rank] = self._part(*self._of_other_rank(rank, request), random)
        write_parts(folder, parts, table)
        return WrittenSave(SNAPSHOT_NAME)

    def _of_other_rank(
        self, rank: int, request: SaveRequest
    ) -> tuple[list[Place], list[StateNode]]:
        try:
            return self.last_head.other_part(random_file(request.folder, rank), request.end.step)
        except CannotSnapshot as why:
            raise CannotSnapshot(f"the part of rank {rank} cannot be made, since {why}") from None

    def _part(self, places: list[Place], nodes: list[StateNode], random: Any) -> RankPart:
        return RankPart(
            places=places,
            nodes=nodes,
            has_loaded=self._state.has_loaded,
            random=encode(random[0].as_text(), TensorTable().put),
            world_size=self.world_size,
            remedies=self._probe.orders.remedies,
            began_at=self._state.began_at,
        )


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


def _bytes_to_save(slot: Slot) -> int:
    """Counts Adam's two moments, which a resumed job or a loss scaler may not have made yet."""
    if slot.kind != "tensor" or not is_trained(slot.value):
        return 0
    part = getattr(slot.value, "_local_tensor", slot.value)
    return int(part.numel() * (part.element_size() + 8))


def _check_supported(slots: list[Slot]) -> None:
    for slot in slots:
        kind = type(slot.value)
        if slot.kind == "object" and kind.__module__.startswith("deepspeed.runtime.pipe"):
            raise CannotSnapshot(f"{shown(slot.path)} is a pipeline")
        if kind.__name__ == "DeepSpeedEngine" and slot.value.zero_optimization_stage() > 2:
            raise CannotSnapshot(f"{shown(slot.path)} is under ZeRO-3")
