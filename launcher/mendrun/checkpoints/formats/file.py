"""One file, in whichever format its first bytes show."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mendrun.checkpoints.formats import plain_pickle, safetensors, torch_legacy, torch_save
from mendrun.checkpoints.formats.contents import Contents
from mendrun.checkpoints.formats.reading import Broken, Meter, Region, Unverifiable, failure, opened
from mendrun.checkpoints.formats.roles import Location
from mendrun.checkpoints.formats.scan import scan
from mendrun.checkpoints.verdict import State, Verdict

_HEAD_BYTES = 320  # a zip member's header with the longest file name
# An empty or garbled file shows no format, so only its name says that it was meant to have one.
_CHECKPOINT_NAME = re.compile(
    r".*\.(pt|pth|ckpt|safetensors)|.*(model|optimizer|scheduler|training_args).*\.bin"
    r"|random_states_\d+\.pkl"
)


@dataclass(frozen=True)
class FileFormat:
    """One way to keep tensors in a file."""

    name: str
    recognises: Callable[[bytes], bool]  # by the file's first bytes
    load: Callable[[Region], torch_save.Saved]
    place: Location = Location.LOOSE  # MODEL if it holds nothing but a model


_TORCH_ZIP = FileFormat("torch", torch_save.recognises, torch_save.load)
FILE_FORMATS = (
    _TORCH_ZIP,
    FileFormat("torch", torch_legacy.recognises, torch_legacy.load),
    FileFormat("safetensors", safetensors.recognises, safetensors.load, Location.MODEL),
)


def belongs(path: Path) -> bool:
    """Whether a file in a folder is part of the checkpoint."""
    if _CHECKPOINT_NAME.fullmatch(path.name):
        return True
    try:
        with opened(path) as file:
            head = file.head(_HEAD_BYTES)
    except (OSError, Unverifiable):  # a log that is being written, or is not ours to read
        return False
    return any(format.recognises(head) for format in FILE_FORMATS)


def verify(path: Path, meter: Meter) -> Verdict:
    if path not in meter.share.others:
        return meter.share.once(path, lambda: _read(path, meter, whole=True))
    if meter.share.is_first_of_its_kind(path):
        return _read(path, meter, whole=False)
    return Verdict(State.SOUND)


def _read(path: Path, meter: Meter, whole: bool) -> Verdict:
    name = ""
    try:
        with opened(path) as file:
            format = _format(file)
            name = format.name
            saved = format.load(file)
            storages = saved.storages if whole else []
            verdict = scan(Contents(saved.root, format.place), storages, meter, name)
    except (Broken, Unverifiable, OSError) as error:
        return failure(error, path.name, name)
    if isinstance(saved.root, dict) and "pytorch-lightning_version" in saved.root:
        return replace(verdict, format="lightning")
    return verdict


def load(file: Region) -> torch_save.Saved:
    return _format(file).load(file)


def _format(file: Region) -> FileFormat:
    head = file.head(_HEAD_BYTES)
    if not head:
        raise Broken("is empty")
    for format in FILE_FORMATS:
        if format.recognises(head):
            return format
    if torch_save.MAGIC.startswith(head[:4]):  # perhaps cut short before its first member's name
        return _TORCH_ZIP
    if plain_pickle.is_cut_short(file):
        raise Broken("is cut short")
    raise Unverifiable("is in no known format")
