"""Writes and reads one rank's part of a snapshot: a JSON file, and a file of tensors.

Neither holds code. The tensors load with `weights_only`, and come with the JSON file's checksum.
"""

from __future__ import annotations

import json
import os
import sys
from binascii import crc32
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...protocol import SNAPSHOT_VERSION, snapshot_files
from . import quick_save
from .output_folders import MadeFolder
from .running import Level
from .state.capture import StateNode
from .state.members import is_optimizer_state
from .state.tensors import TensorTable, for_file
from .state.values import CannotSnapshot


class Place(NamedTuple):
    """Says where one loop stands, and holds what a resume needs to get into that pass."""

    loop: str
    visit: int
    draws: dict[str, Any]  # those before the head that it has come to last
    first_number: int | None  # if it goes over a range
    first_batch: str  # a digest, if the training draws from a DataLoader's pass
    entry_random: Any
    head_random: Any
    head_nodes: list[StateNode]
    set_up: list[StateNode]  # as the outermost loop began: integers and frozen weights
    folders: Sequence[MadeFolder] = ()  # that had been made by then
    call: Mapping[str, str] = {}  # if it has any, they stand for `visit`


class RankPart(NamedTuple):
    """One rank's part."""

    places: list[Place]  # from the outermost loop inwards
    nodes: list[StateNode]
    has_loaded: bool  # the set-up had loaded a checkpoint
    random: Any
    world_size: int
    remedies: tuple[str, ...]
    began_at: float  # when the training did, in the run's first attempt
    updates: int = 0  # of all the job's models, as an undisturbed run counts them
    earlier_updates: int = 0  # those before its outermost loop, which a resume repeats
    lead: int = 0  # the number of the optimizer whose updates are the steps


def places_of(levels: list[Level], table: TensorTable, first_batch: str) -> list[Place]:
    """Describes the levels at a head of the last one. Their tensors are added to the table."""
    places = []
    for level in levels:
        is_outer = level is not levels[-1]
        count = level.draws.count - is_outer
        nodes, own = level.head_state if is_outer and level.head_state else ([], TensorTable())
        table.tensors.update(own.tensors)
        place = Place(
            loop=level.site.name,
            visit=level.visit,
            draws={**level.draws.encoded(), "count": count},
            first_number=None if level.numbers is None else level.numbers.start,
            first_batch="" if is_outer or level.has_inner else first_batch,
            entry_random=level.entry_random,
            head_random=level.head_random if is_outer else None,
            head_nodes=nodes,
            set_up=[],
            call=level.call,
        )
        places.append(place)
    return places


def write_parts(
    folder: str,
    parts: dict[int, RankPart],
    table: TensorTable,
    copy_later: Callable[[quick_save.PendingCopy], None] | None = None,
    may_be_stuck: bool = False,
) -> None:
    """Writes these ranks' parts, which share one file of tensors.

    `copy_later` may be left with those that only an update should change. A GPU that
    `may_be_stuck` in a collective might not give pinned memory.
    """
    texts = {
        rank: json.dumps(
            {"version": SNAPSHOT_VERSION, "head": _head(part), **part._asdict()}
        ).encode()
        for rank, part in parts.items()
    }
    own, *others = parts
    saved = {"checksums": list(map(crc32, texts.values())), **_by_role(parts[own].nodes, table)}
    tensors_path = os.path.join(folder, snapshot_files(own)[1])
    is_in_memory = os.path.islink(tensors_path)
    if is_in_memory and quick_save.is_possible() and not may_be_stuck:
        pending = quick_save.save(saved, tensors_path, _updated(saved) if copy_later else ())
        if pending and copy_later:
            copy_later(pending)
    else:
        with _private(tensors_path) as file:
            sys.modules["torch"].save(saved, file)
    for rank in others:
        path = os.path.join(folder, snapshot_files(rank)[1])
        os.symlink(snapshot_files(own)[1], path) if is_in_memory else os.link(tensors_path, path)
    for rank, text in texts.items():
        with _private(os.path.join(folder, snapshot_files(rank)[0])) as file:
            file.write(text)


def _head(part: RankPart) -> list[Any]:
    """Says which head it is of, for the verifier to compare the ranks."""
    return [(place.loop, place.draws["count"]) for place in part.places]


def _by_role(nodes: list[StateNode], table: TensorTable) -> dict[str, Any]:
    """Sorts the tensors so that the verifier checks the weights and the optimizers' state."""
    rest = {name: for_file(tensor) for name, tensor in table.tensors.items()}
    model = {}
    state = {}
    for node in nodes:
        described = node.data.get("tensor", {}) if type(node.data) is dict else {}
        name = described.get("name")
        if name in rest and ("trained" in described or "parameter" in described):
            model[f"{name}.weight"] = rest.pop(name)
        elif name in rest and node.path[-2] == "_buffers":
            model[f"{name}.buffer"] = rest.pop(name)
        elif name in rest and any(map(is_optimizer_state, node.path)):
            state[name] = rest.pop(name)
    return {"model": model, "optimizer": {"param_groups": [], "state": state}, "cache": rest}


def _updated(saved: dict[str, Any]) -> list[Any]:
    weights = [each for name, each in saved["model"].items() if name.endswith(".weight")]
    return [*weights, *saved["optimizer"]["state"].values()]


def _private(path: str) -> Any:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def read_places(folder: str, rank: int) -> tuple[RankPart, int]:
    """Reads the JSON file, which needs no torch. Returns its checksum too."""
    try:
        with open(os.path.join(folder, snapshot_files(rank)[0]), "rb") as file:
            text = file.read()
        fields = json.loads(text)
        if (version := fields.pop("version")) != SNAPSHOT_VERSION:
            raise CannotSnapshot(f"its format, {version}, is of another release of mendrun")
        fields.pop("head")
        return _as_part(fields), crc32(text)
    except FileNotFoundError:
        raise CannotSnapshot(f"it has no part for rank {rank}") from None
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise CannotSnapshot(f"the part of rank {rank} is damaged ({error})") from None


def _as_part(fields: dict[str, Any]) -> RankPart:
    part = RankPart(**fields)
    places = list(map(as_place, part.places))
    return part._replace(places=places, nodes=as_nodes(part.nodes), remedies=tuple(part.remedies))


def as_place(row: Any) -> Place:
    place = Place(*row)
    return place._replace(
        head_nodes=as_nodes(place.head_nodes),
        set_up=as_nodes(place.set_up),
        folders=[MadeFolder(*each) for each in place.folders],
    )


def as_nodes(rows: list[Any]) -> list[StateNode]:
    return [StateNode(tuple(path), *rest) for path, *rest in rows]


def read_tensors(folder: str, rank: int, checksum: int) -> TensorTable:
    path = os.path.join(folder, snapshot_files(rank)[1])
    try:
        saved = sys.modules["torch"].load(path, map_location="cpu", weights_only=True, mmap=True)
        groups = (saved["model"], saved["optimizer"]["state"], saved["cache"])
        is_whole = checksum in saved["checksums"]
    except Exception as error:  # torch raises all kinds
        why = str(error).partition("\n")[0][:200]
        raise CannotSnapshot(f"the part of rank {rank} is damaged ({why})") from None
    if not is_whole:
        raise CannotSnapshot(f"the two files of rank {rank} do not belong together")
    return TensorTable({n.partition(".")[0]: each for group in groups for n, each in group.items()})
