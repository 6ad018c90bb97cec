"""Weights split over several files, as `save_pretrained` writes them."""

import re
from pathlib import PurePosixPath

from mendrun.checkpoints.formats.listing import Listing
from mendrun.checkpoints.formats.parts import combine
from mendrun.checkpoints.formats.reading import Broken, Unverifiable, failure, missing, read_json
from mendrun.checkpoints.verdict import State, Verdict

_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.safetensors|\.bin)")


def recognises(folder: Listing) -> bool:
    return any(_INDEX.fullmatch(name) or _SHARD.fullmatch(name) for name in folder.files)


def check(folder: Listing, parts: list[Verdict]) -> Verdict:
    found = [Verdict(State.SOUND)]
    expected = _numbered(folder)
    for index in filter(_INDEX.fullmatch, folder.files):
        try:
            expected |= _indexed(folder, index)
        except (Broken, Unverifiable, OSError) as error:
            found.append(failure(error, index))
    found += [missing(name) for name in sorted(expected) if not folder.has(name)]
    return combine(found, "")


def _numbered(folder: Listing) -> set[str]:
    """The neighbours of each shard: a save that ends early has written no index."""
    names = set()
    for shard in filter(None, map(_SHARD.fullmatch, folder.files)):
        stem, number, total, suffix = shard.groups()
        # Some publishers count from 0, so the last number is not required of them.
        last = int(total) - (f"{stem}-00000-of-{total}{suffix}" in folder.files)
        for neighbour in (int(number) - 1, int(number) + 1):
            if 1 <= neighbour <= last:
                names.add(f"{stem}-{neighbour:05}-of-{total}{suffix}")
    return names


def _indexed(folder: Listing, index: str) -> set[str]:
    shards = read_json(folder.path / index).get("weight_map")
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise Unverifiable("has no map of weights to files")
    names = set(shards.values())
    if not all(map(is_inside, names)):
        raise Unverifiable("names a file outside its folder")
    return names


def is_inside(name: str) -> bool:
    if not (0 < len(name) < 256 and name.isprintable()):
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
