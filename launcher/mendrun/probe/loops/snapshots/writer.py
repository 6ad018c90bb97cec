"""Makes the parts of one training's snapshots, of this head or of the last."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import chain
from typing import Any

from ... import device
from ...context import distributed_rank, distributed_world_size
from ...protocol import SNAPSHOT_NAME, random_file
from ...rescue.random_states import RandomState
from ...training.buffers import broadcast_statistics, running_statistics
from ...training.models import BareWeights, parameters_of
from ..training_loop import SaveRequest, WrittenSave
from .files import Place, RankPart, write_parts
from .gradients import LastingGradients
from .heads import Observers
from .job_state import JobState, without_gc
from .last_head.keeper import LastHead, Statistics
from .rnn_dropout import gpu_with_rnn_dropout, rnn_dropout_nodes
from .running import RunningLoops
from .state.capture import StateNode
from .state.members import is_zero_3
from .state.tensors import TensorTable
from .state.values import CannotSnapshot, encode
from .state.walk import Slot, is_trained, shown

_LASTING = "some gradients are not cleared from one step to the next"


class SnapshotWriter:
    """`model` gives all that is trained. Its methods raise CannotSnapshot."""

    def __init__(
        self, observers: Observers, running: RunningLoops, state: JobState, model: Callable[[], Any]
    ) -> None:
        self._probe = observers.probe
        self._models = observers.models
        self._records = observers.models.records
        self._running = running
        self._state = state
        self._model = model
        self._rank = distributed_rank() or 0
        self._world_size = distributed_world_size()
        self.gradients = LastingGradients(
            self._probe, self._weights, self._optimized, state.leftover_gradients
        )
        self.rnn_gpu = gpu_with_rnn_dropout(model())
        self.last_head = LastHead(state, running.positions, self._statistics, self.rnn_gpu)

    def _weights(self) -> list[Any]:
        weights = [*self._model().parameters(), *chain(*map(parameters_of, list(self._records)))]
        return list({id(each): each for each in weights}.values())

    def _optimized(self) -> set[int]:
        real = (each for each in list(self._records) if not isinstance(each, BareWeights))
        return {id(weight) for optimizer in real for weight in parameters_of(optimizer)}

    def _statistics(self) -> Statistics:
        model = self._model()
        found = (running_statistics(model), broadcast_statistics(model))
        return Statistics(*({id(module._buffers[name]) for module, name in each} for each in found))

    @property
    def mid_step_obstacle(self) -> str:
        """Says why no snapshot can be made at a failure, if that is known."""
        return _LASTING if self.gradients.lasting else self.last_head.lasting_problem

    @without_gc()
    def write(self, request: SaveRequest) -> WrittenSave:
        folder = os.path.join(request.folder, SNAPSHOT_NAME)
        table = TensorTable()
        parts = self.parts(request, table)
        os.makedirs(folder, 0o700, exist_ok=True)
        may_be_stuck = request.is_at_once and bool(device.gpus_of(self._weights()))
        write_parts(folder, parts, table, request.copy_later, may_be_stuck)
        return WrittenSave(SNAPSHOT_NAME, repeated_steps=self._state.earlier_updates)

    def parts(self, request: SaveRequest, table: TensorTable) -> dict[int, RankPart]:
        """Gives this rank's, and those of all others if it writes alone."""
        if not request.is_at_once:
            return self.part_of_this_head(request.own_random()[0], table)
        if self.gradients.may_have_changed:
            raise CannotSnapshot(_LASTING)
        step = request.end.step
        own = self.last_head.own_part(step, table, request.has_run_ahead)
        parts = {self._rank: self._part(*own, request.own_random()[0], step)}
        for rank, random in enumerate(request.random_by_rank or ()):
            if rank != self._rank:
                parts[rank] = self._part(*self._of_other_rank(rank, request), random[0], step)
        return parts

    def part_of_this_head(self, random: RandomState, table: TensorTable) -> dict[int, RankPart]:
        levels = self._running.levels
        places = self._state.places(levels, table)
        nodes = self._state.nodes(levels, table, self.gradients.must_be_saved)
        nodes += rnn_dropout_nodes(self.rnn_gpu, table)
        return {self._rank: self._part(places, nodes, random, self._probe.step)}

    def _of_other_rank(
        self, rank: int, request: SaveRequest
    ) -> tuple[list[Place], list[StateNode]]:
        try:
            return self.last_head.other_part(random_file(request.folder, rank), request.end.step)
        except CannotSnapshot as why:
            raise CannotSnapshot(f"the part of rank {rank} cannot be made, since {why}") from None

    def _part(
        self, places: list[Place], nodes: list[StateNode], random: RandomState, step: int
    ) -> RankPart:
        lead = self._models.current and self._models.current.lead()
        return RankPart(
            places=places,
            nodes=nodes,
            has_loaded=self._state.has_loaded,
            random=encode(random.as_text(), TensorTable().put),
            world_size=self._world_size,
            remedies=self._probe.orders.remedies,
            began_at=self._state.began_at,
            updates=self._state.updates - (self._probe.step - step),
            earlier_updates=self._state.earlier_updates,
            lead=lead.number if lead else 0,
        )


def check_supported(slots: list[Slot]) -> None:
    for slot in slots:
        kind = type(slot.value)
        if slot.kind == "object" and kind.__module__.startswith("deepspeed.runtime.pipe"):
            raise CannotSnapshot(f"{shown(slot.path)} is a pipeline")
        if is_zero_3(slot.value) and (slot.value.swap_optimizer or slot.value.partial_offload != 1):
            raise CannotSnapshot(f"{shown(slot.path)} is offloaded to a disk, or only in part")


def estimated_size(slots: list[Slot]) -> int:
    """Counts Adam's two moments, which a resumed job or a loss scaler may not have made yet."""
    weights = (slot.value for slot in slots if slot.kind == "tensor" and is_trained(slot.value))
    parts = (getattr(each, "_local_tensor", each) for each in weights)
    return sum(each.numel() * (each.element_size() + 8) for each in parts)
