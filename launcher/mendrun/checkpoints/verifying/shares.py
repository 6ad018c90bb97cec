"""On a shared disk, each node reads only the files that it wrote. This makes up the whole."""

import hashlib
from collections.abc import Collection, Sequence

from mendrun.checkpoints.save import Part, Save
from mendrun.checkpoints.verdict import State

_MOST_SAVES = 3  # an older one is seldom resumed from, and is then read whole


def files_found_sound(saves: Sequence[Save]) -> tuple[str, ...]:
    """Digests, since the nodes exchange them for thousands of files."""
    return tuple(
        _digest(save, part, name)
        for save in [save for save in saves if save.files and save.parts][-_MOST_SAVES:]
        for part in save.parts
        if part.is_folder and _is_sound(part) and part.is_steady
        for name in part.stamp.keys() - part.unread
    )


def take_on_the_rest(saves: Sequence[Save], found_sound: Collection[str]) -> None:
    """A verdict that rests on a file for which no node answers is void. This node will read it."""
    for save in saves:
        for part in filter(_is_sound, save.parts):
            answered = tuple(n for n in part.unread if _digest(save, part, n) in found_sound)
            if answered != part.unread:
                part.unread = answered
                part.verdict = None


def _is_sound(part: Part) -> bool:
    return part.verdict is not None and part.verdict.state is State.SOUND


def _digest(save: Save, part: Part, name: str) -> str:
    """Nodes may mount the disk at different paths, and see different times on it."""
    key = ascii((save.model, save.step, part.path.name, name, part.stamp[name][0]))
    return hashlib.blake2s(key.encode(), digest_size=6).hexdigest()
