"""Judges whether a step's gradients are finite, once for all the parts of a model."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from .. import device
from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..training.models import Models, parameters_of
from . import shards

Limits = Callable[
    [], "tuple[bool, bool]"
]  # a GradientVerdict's `is_out_of_drops` and `is_too_common`


class GradientVerdict(NamedTuple):
    """Each of the first three holds if it does on any rank that was asked."""

    is_nonfinite: bool = False
    is_out_of_drops: bool = False
    is_too_common: bool = False
    is_local: bool = False  # other ranks hold parts of these weights, and could not be asked


class GradientCheck:
    """Looks at every optimizer that a backward pass feeds, on every rank that shares its weights.

    Replicas need no vote, since their gradients have been averaged.
    """

    def __init__(self, probe: Probe, models: Models, limits: Limits) -> None:
        self._models = models
        self._limits = limits
        self._flat = shards.FlatShards(probe.patcher)
        self._round = 0  # counts the steps' first backward passes
        self._last_rounds: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._is_managed = False  # a loss scaler or DeepSpeed calls the optimizer
        self._has_voted = False
        self._zero_verdict = GradientVerdict()
        probe.events.backward.listen(self._begin_round)
        probe.events.about_to_update.listen(self._note_managed)
        probe.patcher.wrap(table.ZERO_UPDATE, self._before_zero, self._after_zero)

    def _begin_round(self, *_: Any) -> None:
        self._round += 1
        self._is_managed = self._has_voted = False

    def _note_managed(self) -> None:
        self._is_managed = True

    def _before_zero(self, call: Call) -> None:
        """Votes here, since ZeRO updates one group before it shows the next one's gradients."""
        zero = call.args[0].optimizer
        if hasattr(zero, "dp_process_group") and not _has_scaler(zero):
            weights = [SimpleNamespace(grad=each) for each in shards.zero_gradients(zero)]
            self._zero_verdict = self._vote(weights, shards.zero_groups(zero))

    def _after_zero(self, *_: Any) -> None:
        self._zero_verdict = GradientVerdict()

    def judge(self, optimizer: Any) -> GradientVerdict:
        """Judges the gradients.

        It must be called before every update, even a skipped one, since other ranks may be waiting.
        """
        if self._zero_verdict.is_nonfinite:
            return self._zero_verdict
        fed = self._fed_with(optimizer)
        self._last_rounds[optimizer] = self._round
        if groups := self._groups_to_ask(optimizer):
            self._has_voted = True
            return self._vote(_weights_of(fed), groups)
        is_out_of_drops, is_too_common = self._limits()
        if is_out_of_drops or hasattr(optimizer, "found_inf"):  # a fused one is told, and skips
            return GradientVerdict()
        # A shard's NaN is not on every rank, so it must not decide for replicas.
        fed = [each for each in fed if each is optimizer or not self._is_sharded(each)]
        if device.has_finite_gradients(_weights_of(fed)):
            return GradientVerdict()
        return GradientVerdict(True, False, is_too_common, is_local=self._is_sharded(optimizer))

    def _fed_with(self, optimizer: Any) -> list[Any]:
        """Returns it, and those that last stepped after the same backward pass as it did.

        Any other may hold stale gradients, as in a GAN. Under a scaler, theirs are still scaled.
        """
        if self._is_managed or _is_in_backward():
            return [optimizer]
        last = self._last_rounds.get(optimizer)
        return [each for each in list(self._models.records) if self._last_rounds.get(each) == last]

    def _is_sharded(self, optimizer: Any) -> bool:
        return bool(shards.mesh_groups(optimizer) or self._flat.groups(optimizer))

    def _groups_to_ask(self, optimizer: Any) -> list[shards.ShardGroup]:
        """Returns none for an update that some of their ranks may not make.

        A scaler may leave it out on one rank. A checkpoint's code makes one at a rate of 0 on the
        ranks with no state. And FSDP's ranks may have optimizers for only the weights that they
        hold, so they vote once after the backward pass, which they all run.
        """
        if self._is_managed or _is_in_backward():
            return []
        flat = [] if self._has_voted else self._flat.groups(optimizer)
        groups = shards.mesh_groups(optimizer) + flat
        return groups if groups and any(g.get("lr", 1) for g in optimizer.param_groups) else []

    def _vote(self, weights: list[Any], groups: list[shards.ShardGroup]) -> GradientVerdict:
        flags = (not device.has_finite_gradients(weights), *self._limits())
        return GradientVerdict(*shards.on_any_rank(flags, groups))


def _weights_of(optimizers: list[Any]) -> list[Any]:
    return [each for one in optimizers for each in parameters_of(one) if each.grad is not None]


def _is_in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def _has_scaler(zero: Any) -> bool:
    """Tells whether ZeRO has a loss scaler, whose overflows are routine and its own to skip."""
    return getattr(zero, "torch_autocast_gradscaler", None) is not None
