"""Reads users' training configs, and writes edited copies of them."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from mendrun.documents import BOM, Unreadable, check_depth, read_text
from mendrun.errors import CannotApply, UsageError
from mendrun.job.configs import json_files, layout, yaml_files
from mendrun.job.configs.mirror import ConfigMirror, references
from mendrun.job.program import Key, Scalar, is_config_name, is_json_name


def read_config(path: Path) -> dict[Key, Scalar]:
    """Every scalar that is reached through mappings alone, by its keys as they are written."""
    data = _load(path)
    try:
        return dict(_leaves(data, ()))
    except Unreadable as error:
        raise UsageError(f"{path}:{error.line}: {error}") from None


def copy_path(path: Path, folder: Path) -> Path:
    """Where `write_copy` puts its copy."""
    return ConfigMirror(folder).path_of(_located(path))


def write_copy(path: Path, edits: Mapping[Key, Scalar], folder: Path) -> Path:
    """Write a copy that differs from `path` in these values only, and return where it is."""
    mirror = ConfigMirror(folder)
    copy = mirror.write(_located(path), edited_text(path, edits))
    _link_references(mirror, _located(path), _load(copy), seen=set())
    return copy


def edited_text(path: Path, edits: Mapping[Key, Scalar]) -> str:
    """The file's text with these values, and with its byte-order mark and line endings.

    Raises CannotApply if an edit does not fit, as when its key holds a list.
    """
    original = read_text(path)
    endings = set(re.findall(r"\r\n?|\n", original))
    newline = endings.pop() if len(endings) == 1 else "\n"
    text = original.removeprefix(BOM).replace(newline, "\n")
    try:
        text = _edit(text, edits, is_json_name(path.name))
    except Unreadable as error:
        raise CannotApply(f"{path}:{error.line}: {error}") from None
    except CannotApply as error:
        raise CannotApply(f"{path}: {error}") from None
    return BOM * original.startswith(BOM) + text.replace("\n", newline)


def _edit(text: str, edits: Mapping[Key, Scalar], is_json: bool) -> str:
    """Make one edit at a time, and read each result back: only the intended value may differ."""
    load = json_files.loader_for(text) if is_json else partial(yaml_files.load, with_tags=True)
    versions, needed = [load(text)], {}
    for keys, value in edits.items():
        wanted = _with_value(versions[-1], keys, value)
        if _canonical(wanted) != _canonical(versions[-1]):
            versions.append(wanted)
            needed[keys] = value
    dumps = json_files.dumps(text, versions) if is_json else yaml_files.dumps(text, needed)
    for wanted, (before, after) in zip(versions[1:], pairwise(dumps), strict=False):
        candidates = chain(layout.guesses(text, before, after), [after])
        text = next((each for each in candidates if _means(load, each, wanted)), "")
        if not text:
            raise CannotApply("it is laid out in a way that cannot be edited safely")
    return text


def _with_value(data: Any, keys: Key, value: Scalar, depth: int = 0) -> Any:
    name = ".".join(keys[:depth]) or "the file"
    if depth == len(keys):
        if isinstance(data, dict | list):
            raise CannotApply(f"{name} holds a list or a mapping, so it cannot become {value}")
        return value
    if not (data is None or isinstance(data, dict)):
        raise CannotApply(f"{name} is not a mapping, so it cannot hold {keys[depth]}")
    mapping, key = data or {}, keys[depth]
    # A new key goes first, where no comma has to be put before a comment.
    changed = {key: _with_value(mapping.get(key), keys, value, depth + 1)}
    return mapping | changed if key in mapping else changed | mapping


def _means(load: Callable[[str], Any], text: str, wanted: Any) -> bool:
    try:
        return _canonical(load(text)) == _canonical(wanted)
    except Unreadable:
        return False


def _canonical(data: Any) -> str:
    """Equal for equal data. Unlike with `==`, true is not 1, and NaN is NaN."""
    return json.dumps(data, sort_keys=True)


def _load(path: Path) -> Any:
    text = read_text(path).removeprefix(BOM)
    load = json_files.loader_for(text) if is_json_name(path.name) else yaml_files.load
    try:
        return load(text)
    except Unreadable as error:
        raise UsageError(f"{path}:{error.line}: {error}") from None


def _leaves(data: Any, keys: Key) -> Iterator[tuple[Key, Scalar]]:
    check_depth(len(keys), line=1)
    if isinstance(data, dict):
        for key, child in data.items():
            yield from _leaves(child, (*keys, key))
    elif keys and not isinstance(data, list):
        yield keys, data


def _located(path: Path) -> Path:
    """A config that is itself a link keeps its own name and neighbours."""
    return path.parent.resolve() / path.name


def _link_references(mirror: ConfigMirror, config: Path, data: Any, seen: set[Path]) -> None:
    """Link what a config refers to, and what the configs among those refer to in turn."""
    seen.add(config.resolve())
    for target in references(config, data):
        mirror.link(target)
        if is_config_name(target.name) and os.path.isfile(target) and target.resolve() not in seen:
            with suppress(UsageError):  # a file that cannot be read has no references to follow
                _link_references(mirror, target, _load(target), seen)
