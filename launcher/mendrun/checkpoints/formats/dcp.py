"""torch.distributed.checkpoint: shards of `torch.save` zips end to end, and a pickled index."""

import io
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mendrun.checkpoints.formats import pickles, safetensors, torch_save
from mendrun.checkpoints.formats.contents import MAX_DEPTH, Contents
from mendrun.checkpoints.formats.frameworks.sharded import is_inside
from mendrun.checkpoints.formats.listing import Listing
from mendrun.checkpoints.formats.parts import combine
from mendrun.checkpoints.formats.reading import (
    Broken,
    Meter,
    Region,
    Unverifiable,
    failure,
    is_count,
    missing,
    opened,
)
from mendrun.checkpoints.formats.roles import Location, place_under
from mendrun.checkpoints.formats.scan import scan
from mendrun.checkpoints.verdict import State, Verdict

_METADATA = re.compile(r"(__\d+)?\.metadata")
_SHARD = re.compile(r"(__\d+)_\d+\.distcp")
# The index describes every rank's piece of every tensor.
_MAX_INSTRUCTIONS = 8 * pickles.MAX_INSTRUCTIONS


@dataclass(frozen=True)
class _Item:
    """One value's bytes in a shard."""

    offset: int
    length: int
    path: tuple[object, ...]  # its keys in the state that was saved
    is_tensor: bool  # anything else is serialised by a planner, which users can replace


@dataclass(frozen=True)
class _Index:
    """What `.metadata` says is in each shard."""

    shards: dict[str, list[_Item]]
    saved_as: str


def owns(name: str) -> bool:
    return name.endswith(".distcp")


def recognises(folder: Listing) -> bool:
    if any(map(owns, folder.files)):
        return True
    # Other programs have a `.metadata` too.
    for name in filter(_METADATA.fullmatch, folder.files):
        with opened(folder.path / name) as file:
            if b"torch.distributed.checkpoint" in file.head(100):
                return True
    return False


def verify(folder: Listing, meter: Meter) -> Verdict:
    indexes = list(filter(_METADATA.fullmatch, folder.files))
    if not indexes:
        return replace(missing(".metadata"), format="dcp")
    if ".metadata" in indexes:
        indexes = [".metadata"]
    else:  # saved without collectives: each rank has an index of its own
        for shard in filter(None, map(_SHARD.fullmatch, folder.files)):
            if f"{shard[1]}.metadata" not in indexes:
                return replace(missing(f"{shard[1]}.metadata"), format="dcp")
    return combine([part for name in indexes for part in _parts(folder, name, meter)], "dcp")


def _parts(folder: Listing, name: str, meter: Meter) -> list[Verdict]:
    try:
        index = _read_index(folder.path / name)
    except (Broken, Unverifiable, OSError) as error:
        return [failure(error, name)]
    if absent := [shard for shard in index.shards if not folder.has(shard)]:
        return [missing(absent[0])]
    parts = [
        _verify_shard(folder.path / shard, items, meter) for shard, items in index.shards.items()
    ]
    return [*parts, _check_age(folder, name, index)]


def _check_age(folder: Listing, name: str, index: _Index) -> Verdict:
    """A save over an old one that died early can leave whole shards of both.

    Only their times show it, and a careless copy has such times too, so it proves nothing.
    """
    saved_as = Path(index.saved_as)
    if saved_as.parts and folder.path.absolute().parts[-len(saved_as.parts) :] == saved_as.parts:
        for shard in index.shards.keys() & folder.files.keys():
            if folder.files[shard].st_mtime_ns > folder.files[name].st_mtime_ns:
                return Verdict(State.UNKNOWN, f"{shard} was written after {name}")
    return Verdict(State.SOUND)


def _read_index(path: Path) -> _Index:
    with opened(path) as file:
        data = file.read()
    stream = io.BytesIO(data)
    try:
        return _index(pickles.load(stream, limit=_MAX_INSTRUCTIONS).state)
    except (TypeError, LookupError, AttributeError):
        raise Unverifiable("is malformed") from None
    except Unverifiable:
        if stream.tell() == len(data) and not data.endswith(b"b."):  # BUILD, STOP
            raise Broken("is cut short") from None
        raise


def _index(metadata: Any) -> _Index:
    paths = metadata.get("planner_data") or {}
    shards = defaultdict(list)
    for key, place in metadata["storage_data"].items():
        name, where = key.state["fqn"], place.state
        if where.get("transform_descriptors"):
            raise Unverifiable("describes compressed shards")
        if not is_inside(where["relative_path"]):
            raise Unverifiable("names a file outside its folder")
        if not (isinstance(name, str) and is_count(where["offset"]) and is_count(where["length"])):
            raise Unverifiable("is malformed")
        path = tuple(map(pickles.as_key, (paths.get(name) or (name,))[:MAX_DEPTH]))
        item = _Item(where["offset"], where["length"], path, key.state.get("offset") is not None)
        shards[where["relative_path"]].append(item)
    storage_meta = metadata.get("storage_meta")
    saved_as = _path_text(storage_meta.state["checkpoint_id"]) if storage_meta is not None else ""
    return _Index(shards, saved_as)


def _path_text(path: Any) -> str:
    parts: Any = path.args if isinstance(path, pickles.Instance) else [path or ""]
    return "/".join(part[:4096] for part in parts[:MAX_DEPTH]).replace("//", "/")


def _verify_shard(path: Path, items: list[_Item], meter: Meter) -> Verdict:
    if path not in meter.share.others:
        return meter.share.once(path, lambda: _read_shard(path, items, meter))
    places = {place_under(str(item.path[0]), Location.LOOSE) for item in items if item.is_tensor}
    has_weights, has_optimizer = Location.MODEL in places, Location.OPTIMIZER in places
    return Verdict(State.SOUND, has_weights=has_weights, has_optimizer=has_optimizer)


def _read_shard(path: Path, items: list[_Item], meter: Meter) -> Verdict:
    try:
        with opened(path) as file:
            saved = _load_shard(file, items)
            return scan(Contents(saved.root), saved.storages, meter, "dcp")
    except (Broken, Unverifiable, OSError) as error:
        return failure(error, path.name)


def _load_shard(file: Region, items: list[_Item]) -> torch_save.Saved:
    shard = torch_save.Saved({}, [])
    end = 0
    for item in sorted(items, key=lambda item: item.offset):
        region = file.part(item.offset, item.length)
        head = file.part(item.offset, file.size - item.offset).head(16)
        if safetensors.recognises(head):
            raise Unverifiable("holds safetensors, which are not read inside a shard")
        if item.offset < end:
            raise Unverifiable("has items that overlap")
        if head.startswith(torch_save.MAGIC):
            saved = torch_save.load(region)
            _insert(shard.root, item.path, saved.root)
            shard.storages.extend(saved.storages)
        elif item.is_tensor:
            raise Broken("does not match .metadata")
        end = item.offset + item.length
    if end != file.size:
        raise Unverifiable("is longer than .metadata says")
    return shard


def _insert(tree: dict[object, Any], path: tuple[object, ...], value: object) -> None:
    *parents, last = path
    for key in parents:
        tree = tree.setdefault(key, {})
        if type(tree) is not dict:
            raise Unverifiable("has items whose names clash")
    # A rank can hold several pieces of one tensor. A key that is no name keeps them apart.
    if last in tree:
        tree[object()] = {last: value}
    else:
        tree[last] = value
