"""Keeps the snapshots that go with a framework's own checkpoints, without what those hold."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

from ....context import Probe
from ....protocol import snapshot_files
from ..files import RankPart, write_parts
from ..state import tensors
from ..state.capture import StateNode
from ..state.members import ZERO_3_SHARDS, is_optimizer_state
from ..state.tensors import TensorTable

_MOST_BYTES = 2**29  # of one rank's tensors
_MOST_KEPT = 16
_MOST_KEPT_BYTES = 2**30  # but the last two are always kept
_NEEDED = "needed"  # a file, which says that the checkpoint forgets some rank's state


class ExtraStateFiles:
    """Those of one training. A failure only makes a resume inexact, which its replay then shows."""

    def __init__(self, probe: Probe, training: int) -> None:
        self._probe = probe
        self._folder = os.path.join(probe.orders.random_states, f"extra-{training}")

    def _folder_of(self, step: int) -> str:
        return os.path.join(self._folder, str(step))

    def needed_at(self, step: int, world_size: int) -> str | None:
        """Gives the folder for that step, if it is of use and every rank has its part."""
        folder = self._folder_of(step)
        names = [_NEEDED, *(snapshot_files(rank)[0] for rank in range(world_size))]
        return folder if all(os.path.exists(os.path.join(folder, n)) for n in names) else None

    def discard(self, step: int, ranks: Iterable[int]) -> None:
        """Removes what an earlier attempt has left for that step."""
        for name in (name for rank in ranks for name in snapshot_files(rank)):
            with suppress(OSError), self._probe.own_writes():
                os.unlink(os.path.join(self._folder_of(step), name))

    def write(
        self, step: int, parts: dict[int, RankPart], table: TensorTable, is_needed: bool, room: int
    ) -> bool:
        """Leaves `room` bytes free on the disk. Returns whether it has written."""
        parts = {rank: _without_checkpoint(part, table) for rank, part in parts.items()}
        size = sum(map(tensors.size_of, table.tensors.values()))
        folder = self._folder_of(step)
        with suppress(OSError), self._probe.own_writes():
            os.makedirs(folder, 0o700, exist_ok=True)
            self._remove_old(size)
            if size <= _MOST_BYTES and shutil.disk_usage(folder).free > room + 4 * size:
                if is_needed:
                    open(os.path.join(folder, _NEEDED), "w").close()
                write_parts(folder, parts, table)
                return True
        return False

    def _remove_old(self, size: int) -> None:
        most = max(2, min(_MOST_KEPT, _MOST_KEPT_BYTES // (size + 1)))
        with suppress(OSError):  # another rank does the same
            folders = sorted(os.scandir(self._folder), key=lambda each: each.stat().st_mtime_ns)
            for old in folders[:-most]:
                shutil.rmtree(old, ignore_errors=True)


def _without_checkpoint(part: RankPart, table: TensorTable) -> RankPart:
    places = [each._replace(head_nodes=_others(each.head_nodes, table)) for each in part.places]
    return part._replace(places=places, nodes=_others(part.nodes, table))


def _others(all_nodes: list[StateNode], table: TensorTable) -> list[StateNode]:
    """Leaves out the weights and the optimizer's state, and takes their tensors off the table."""
    nodes = []
    for node in all_nodes:
        described = node.data.get("tensor", {}) if type(node.data) is dict else {}
        is_weight = bool(described) and node.kind == "value" and _is_weights_path(node)
        if is_weight or any(map(is_optimizer_state, node.path)):
            table.tensors.pop(described.get("name", ""), None)
        else:
            nodes.append(node)
        if is_weight and "parameter" in described:
            nodes.append(StateNode(node.path, "requires_grad", node.origin, "trained" in described))
    return nodes


def _is_weights_path(node: StateNode) -> bool:
    is_models = node.path[0] == "model" and node.path[-2] == "_parameters"
    is_optimizers = node.path[-4:-3] + node.path[-2:-1] == ("param_groups", "params")
    return is_models or is_optimizers or node.path[-2] in ZERO_3_SHARDS
