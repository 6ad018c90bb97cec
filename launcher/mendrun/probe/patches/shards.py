"""Finds the ranks that hold the other parts of an optimizer's weights, and lets them vote.

A vote is a collective, so it is held only in the groups over which the weights are split, and only
where each of their ranks is sure to come. Whether a rank has gradients must play no part in that.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import patch_table as table
from ..hooks import Call
from ..patcher import Patcher
from ..training.models import innermost, parameters_of


class ShardGroup(NamedTuple):
    """A process group, and the device of the tensors that it exchanges."""

    ranks: Any
    device: Any


def on_any_rank(flags: Sequence[bool], groups: list[ShardGroup]) -> list[bool]:
    """Returns, for each flag, whether it is set on any rank. One axis of a mesh follows another."""
    torch = sys.modules["torch"]
    votes = torch.tensor(flags, dtype=torch.int32, device="cpu")
    for group in groups:
        votes = votes.to(group.device)
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX, group.ranks)
    return list(map(bool, votes.tolist()))


def _shared(groups: list[ShardGroup]) -> list[ShardGroup]:
    return [each for each in dict.fromkeys(groups) if each.ranks and each.ranks.size() > 1]


def mesh_groups(optimizer: Any) -> list[ShardGroup]:
    """Returns those of its DTensors, as under FSDP2 and tensor parallelism."""
    weights = (each for each in parameters_of(optimizer) if hasattr(each, "_local_tensor"))
    meshes = dict.fromkeys(weight.device_mesh for weight in weights)
    own = [mesh for mesh in meshes if mesh.get_coordinate() is not None]
    return _shared([ShardGroup(ranks, m.device_type) for m in own for ranks in m.get_all_groups()])


class FlatShards:
    """Knows the groups of FullyShardedDataParallel, of which its weights show nothing."""

    def __init__(self, patcher: Patcher) -> None:
        self._handles: list[Any] = []  # weak references, in the same order on every rank
        patcher.wrap(table.NEW_FLAT_SHARD, after=self._made)

    def _made(self, call: Call, _: None) -> None:
        if call.args[0].uses_sharded_strategy:
            self._handles.append(weakref.ref(call.args[0]))

    def groups(self, optimizer: Any) -> list[ShardGroup]:
        handles = [handle for reference in self._handles if (handle := reference())]
        weights = set(map(id, parameters_of(optimizer))) if handles else set()
        own = [each for each in handles if not weights.isdisjoint(map(id, _weights_of(each)))]
        return _shared([ShardGroup(handle.process_group, handle.device) for handle in own])


def _weights_of(handle: Any) -> list[Any]:
    """Lists all that an optimizer may have of a handle's weights.

    With `use_orig_params`, the optimizer has the model's own parameters.
    """
    return [handle.flat_param, *(handle.flat_param._params or ())]


def zero_groups(zero: Any) -> list[ShardGroup]:
    """Returns the groups in which ZeRO itself agrees on an overflow."""
    gpu = sys.modules["deepspeed.accelerator"].get_accelerator().current_device_name()
    groups = (zero.dp_process_group, getattr(zero, "model_parallel_group", None))
    return _shared([ShardGroup(ranks, gpu) for ranks in groups])


def zero_gradients(zero: Any) -> list[Any]:
    """Returns those of all its parameter groups. The inner optimizer is shown one at a time."""
    sys.modules["deepspeed.accelerator"].get_accelerator().synchronize()  # offloads are under way
    averaged = getattr(zero, "averaged_gradients", {}).values()
    masters = [*parameters_of(innermost(zero)), *getattr(zero, "fp32_partitioned_groups_flat", ())]
    found = [
        *(gradient for group in averaged for gradient in group or ()),
        *(getattr(master, "grad", None) for master in masters),  # with an offloaded optimizer
        *getattr(zero, "fp32_groups_gradient_flat_partition", ()),  # in BF16_Optimizer
    ]
    return [gradient for gradient in found if gradient is not None]
