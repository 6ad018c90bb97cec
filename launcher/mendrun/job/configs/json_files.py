"""JSON configs. DeepSpeed reads them as Hjson, so comments and trailing commas are fine too."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mendrun.documents import TOO_DEEP, Unreadable


def loader_for(text: str) -> Callable[[str], Any]:
    """The strictest reader of this text. A copy of plain JSON has to stay plain JSON."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return _load_hjson
    return _load_json


def dumps(text: str, versions: Iterable[Any]) -> Iterator[str]:
    """Each version of the data as JSON, indented as `text` is."""
    indent = re.search(r"""^([ \t]*)["'\w]""", text, re.MULTILINE)
    for data in versions:
        dumped = json.dumps(data, indent=indent[1] if indent else None, ensure_ascii=False)
        yield dumped.encode(errors="backslashreplace").decode() + "\n"


def _load_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: _mapping(pairs, text))
    except json.JSONDecodeError as error:
        raise Unreadable(error.lineno, f"invalid JSON: {error.msg}") from None


def _load_hjson(text: str) -> Any:
    import hjson

    try:
        return hjson.loads(
            text, object_pairs_hook=lambda pairs: _mapping(pairs, text), parse_float=_KeptFloat
        )
    except hjson.HjsonDecodeError as error:
        raise Unreadable(error.lineno, f"invalid JSON: {error.msg}") from None
    except RecursionError:
        raise Unreadable(1, TOO_DEEP) from None
    except (IndexError, OverflowError, ValueError):  # hjson leaves these faults unnamed
        last_line = text.rstrip().count("\n") + 1
        raise Unreadable(last_line, "invalid JSON: it ends early, or has a huge number") from None


class _KeptFloat(float):
    """A float that stays one. hjson turns 1.0 into 1, unless the number seems too large."""

    def __abs__(self) -> float:
        return math.inf


def _mapping(pairs: Iterable[tuple[str, Any]], text: str) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            line = text.count("\n", 0, max(text.rfind(key), 0)) + 1
            raise Unreadable(line, f"duplicate key {key!r}, on or above this line; keep one")
        mapping[key] = float(value) if isinstance(value, _KeptFloat) else value
    return mapping
