"""DeepSpeed's tag folders: model states, and under ZeRO one optimizer shard for each rank."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mendrun.checkpoints.formats import file
from mendrun.checkpoints.formats.listing import Listing
from mendrun.checkpoints.formats.reading import (
    Broken,
    Unverifiable,
    failure,
    is_count,
    missing,
    opened,
)
from mendrun.checkpoints.verdict import State, Verdict

_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_(\d+)_model_states\.pt")
_SHARD = re.compile(r"(\w+_)?zero_pp_rank_\d+_mp_rank_(\d+)_optim_states\.pt")


def recognises(folder: Listing) -> bool:
    return any(_MODEL.fullmatch(name) or _SHARD.fullmatch(name) for name in folder.files)


def check(folder: Listing, parts: list[Verdict]) -> Verdict:
    models = list(filter(None, map(_MODEL.fullmatch, folder.files)))
    shards = list(filter(None, map(_SHARD.fullmatch, folder.files)))
    if not models:
        return missing("mp_rank_00_model_states.pt")
    name = models[0].string
    try:
        state = _root(folder.path / name)
        # Under ZeRO the shapes are recorded here, and the optimizer is in the shards.
        is_zero = bool(shards) or (bool(state.get("param_shapes")) and not state.get("optimizer"))
        ranks = _size(state.get("dp_world_size"))
        if shards:
            name = shards[0].string
            ranks = _partitions(_root(folder.path / name)) or ranks
    except (Broken, Unverifiable, OSError) as error:
        return failure(error, name)

    last_seen = max(int(match[2]) for match in models + shards)
    slices = max(_size(state.get("mp_world_size")), last_seen + 1)
    prefix = (shards[0][1] or "") if shards else ""
    world_size = ranks * slices if is_zero else None
    for name in _expected(slices, ranks, bool(models[0][1]), prefix if is_zero else None):
        if name not in folder.files:
            return replace(missing(name), world_size=world_size)
    # ZeRO-3 keeps the weights in the optimizer's shards alone.
    return Verdict(State.SOUND, has_weights=True, world_size=world_size)


def _expected(slices: int, ranks: int, split_model: bool, prefix: str | None) -> Iterator[str]:
    for index in range(slices):
        if not split_model:
            yield f"mp_rank_{index:02}_model_states.pt"
        for rank in range(ranks if split_model or prefix is not None else 0):
            stem = f"zero_pp_rank_{rank}_mp_rank_{index:02}"
            if split_model:
                yield f"{stem}_model_states.pt"
            if prefix is not None:
                yield f"{prefix}{stem}_optim_states.pt"


def _root(path: Path) -> dict[object, Any]:
    with opened(path) as region:
        root = file.load(region).root
    if not isinstance(root, dict):
        raise Unverifiable("is not DeepSpeed's")
    return root


def _partitions(shard: dict[object, Any]) -> int:
    """ZeRO-3 records one count, and the other stages one for each parameter group."""
    optimizer = shard.get("optimizer_state_dict")
    counts: Any = optimizer.get("partition_count") if isinstance(optimizer, dict) else None
    return max(filter(is_count, counts if isinstance(counts, list) else [counts]), default=0)


def _size(value: Any) -> int:
    return max(value, 1) if is_count(value) else 1
