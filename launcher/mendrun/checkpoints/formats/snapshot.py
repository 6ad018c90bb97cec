"""A snapshot: a JSON file and a file of tensors for each rank."""

import re

from mendrun.checkpoints.formats.listing import Listing
from mendrun.checkpoints.formats.reading import (
    Broken,
    Unverifiable,
    failure,
    is_count,
    missing,
    read_json,
)
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.probe.protocol import SNAPSHOT_NAME, SNAPSHOT_SHARE, SNAPSHOT_VERSION, snapshot_files

_VARIABLES = re.compile(r"rank-\d+\.json")


def recognises(folder: Listing) -> bool:
    return folder.path.name == SNAPSHOT_NAME and any(map(_VARIABLES.fullmatch, folder.files))


def check(folder: Listing, parts: list[Verdict]) -> Verdict:
    world_size = 0
    places = set()
    for name in filter(_VARIABLES.fullmatch, folder.files):
        try:
            part = read_json(folder.path / name)
        except (Broken, Unverifiable, OSError) as error:
            return failure(error, name)
        if part.get("version") != SNAPSHOT_VERSION or not is_count(part.get("world_size")):
            return Verdict(State.UNKNOWN, f"{name} is not of this release's format")
        world_size = part["world_size"]
        places.add(str(part.get("head")))
    if len(places) > 1:
        return Verdict(State.BROKEN, "its ranks were in different passes of their loops")
    try:
        share = read_json(folder.path / SNAPSHOT_SHARE) if SNAPSHOT_SHARE in folder.files else {}
    except (Broken, Unverifiable, OSError) as error:
        return failure(error, SNAPSHOT_SHARE)
    ranks = share.get("ranks", range(world_size))
    needed = (name for rank in ranks for name in snapshot_files(rank))
    absent = next((name for name in needed if name not in folder.files), None)
    return missing(absent) if absent else Verdict(State.SOUND, world_size=world_size)
