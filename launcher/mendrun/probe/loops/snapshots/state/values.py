"""Encodes values as plain data, which JSON and marshal can hold, and decodes them again.

Lists and scalars stand for themselves, and all else is a dict whose one key names its kind.
"""

from __future__ import annotations

import binascii
import collections
import enum
import os
import sys
from array import array
from collections.abc import Callable
from typing import Any

from ...training_loop import CannotRescue
from . import dataframes, library_scalars

SCALARS = frozenset({int, float, bool, str, type(None)})
TEXTS = frozenset({str, bytes})
PACKED = (array, bytearray)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MOST_DEPTH = 32
_MOST_COPIED_TEXT = 2**16
MOST_ENCODED_ITEMS = 5_000_000


class CannotSnapshot(CannotRescue):
    """Something stands in the way of a snapshot, or of its restoring. The message says what."""


def is_plain_iterator(value: Any) -> bool:
    """A class of the job's own may begin anew in its `__iter__`."""
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray and not value.dtype.hasobject)


def is_object_array(value: Any) -> bool:
    """Such as of file names, or a replay buffer's transitions."""
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray and value.dtype.kind == "O")


def is_scalar(value: Any) -> bool:
    """Tells whether it is one value that never changes."""
    kind = type(value)
    if kind in SCALARS or library_scalars.name_of(kind):
        return True
    torch = sys.modules["torch"]
    numpy = sys.modules.get("numpy")
    numbers = (numpy.number, numpy.bool_) if numpy else ()
    is_path = kind.__module__.startswith("pathlib") and issubclass(kind, os.PathLike)
    return is_path or kind in (bytes, range, torch.dtype) or issubclass(kind, (enum.Enum, *numbers))


def is_same_scalar(one: Any, other: Any) -> bool:
    return type(one) is type(other) and is_scalar(one) and (one is other or bool(one == other))


def is_long_text(value: Any) -> bool:
    """Such as a corpus. The job may have neither the memory nor the time for copies of it."""
    return type(value) in TEXTS and len(value) > _MOST_COPIED_TEXT


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def named_tuple(name: str, items: Any) -> Any:
    if not is_named_tuple(kind := find_class(name)):
        raise CannotSnapshot(f"{kind.__name__} is no longer a named tuple")
    return tuple.__new__(kind, items)


def encode(value: Any, put: Callable[[Any], Any], depth: int = 0) -> Any:
    """`put` takes each tensor or array, and returns what stands for it. Raises CannotSnapshot."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if is_tensor(value) or is_array(value):
        return {"tensor": put(value)}
    if is_scalar(value):
        return _encode_scalar(value)
    if kind in PACKED:
        return {"packed": [getattr(value, "typecode", None), as_text(value)]}
    if depth > _MOST_DEPTH:
        raise CannotSnapshot("it is nested too deep")

    def each(items: Any) -> list[Any]:
        items = list(items)
        is_flat = SCALARS.issuperset(map(type, items))
        return items if is_flat else [encode(item, put, depth + 1) for item in items]

    if kind is list:
        return each(value)
    if kind is collections.deque:
        return {"deque": [each(value), value.maxlen]}
    if kind in (tuple, set, frozenset, sys.modules["torch"].Size):
        return {"tuple" if isinstance(value, tuple) else kind.__name__: each(value)}
    if is_named_tuple(kind):
        return {"named": [class_name(kind), each(value)]}
    if isinstance(value, dict) and (empty := dict_kind(value)):
        return {"dict": [each(value), each(value.values()), empty]}
    if is_object_array(value):
        return {"objects": [list(value.shape), each(value.flat)]}
    if dataframes.is_dataframe(value):
        return {"dataframe": encode(_plain_dataframe(value), put, depth + 1)}
    raise CannotSnapshot(f"it holds a {kind.__name__}")


def _plain_dataframe(frame: Any) -> Any:
    if frame.size > MOST_ENCODED_ITEMS:
        raise CannotSnapshot(f"has over {MOST_ENCODED_ITEMS:,} items")
    try:
        return dataframes.to_plain(frame)
    except TypeError as why:
        raise CannotSnapshot(f"it has a column whose type cannot be saved: {why}") from None


def _encode_scalar(value: Any) -> Any:
    kind = type(value)
    if name := library_scalars.name_of(kind):
        return {"library": [name, library_scalars.to_text(value)]}
    if kind is bytes:
        return {"bytes": as_text(value)}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, enum.Enum):
        return {"enum": [class_name(kind), value.name]}
    if isinstance(value, os.PathLike):
        return {"path": os.fspath(value)}
    if kind is sys.modules["torch"].dtype:
        return {"dtype": str(value).rpartition(".")[2]}
    return {"number": [value.dtype.str, as_text(value.tobytes())]}


def decode(data: Any, get: Callable[[Any], Any]) -> Any:
    """`get` takes what `put` had returned. No code of the job's runs, and none from the data."""
    if type(data) is list:
        is_flat = SCALARS.issuperset(map(type, data))
        return list(data) if is_flat else [decode(item, get) for item in data]
    if type(data) is not dict:
        return data
    ((kind, inner),) = data.items()
    if kind == "tensor":
        return get(inner)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(inner, get))
    if kind == "deque":
        return collections.deque(decode(inner[0], get), inner[1])
    if kind == "named":
        return named_tuple(inner[0], decode(inner[1], get))
    if kind == "packed":
        return array(inner[0], from_text(inner[1])) if inner[0] else bytearray(from_text(inner[1]))
    if kind == "objects":
        return sys.modules["numpy"].fromiter(decode(inner[1], get), object).reshape(inner[0])
    if kind == "dataframe":
        return dataframes.from_plain(decode(inner, get))
    if kind == "dict":
        made = empty_dict(inner[2])
        for key, item in zip(decode(inner[0], get), decode(inner[1], get)):  # noqa: B905
            made[key] = item
        return made
    return _decode_scalar(kind, inner)


def _decode_scalar(kind: str, inner: Any) -> Any:
    if kind == "library":
        return library_scalars.from_text(*inner)
    if kind == "bytes":
        return from_text(inner)
    if kind == "range":
        return range(*inner)
    if kind == "enum" and issubclass(found := find_class(inner[0]), enum.Enum):
        return found.__members__[inner[1]]
    if kind == "path":
        import pathlib

        return pathlib.Path(inner)
    if kind == "dtype":
        return dtype_named(inner)
    if kind == "number":
        return sys.modules["numpy"].frombuffer(from_text(inner[1]), inner[0])[0]
    raise CannotSnapshot(f"it has a value of the unknown kind {kind!r}")


def dtype_named(name: str) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CannotSnapshot(f"this torch has no {name}")
    return dtype


_FACTORIES = {"list": list, "int": int, "float": float, "dict": dict, "set": set}


def dict_kind(value: dict[Any, Any]) -> str:
    """Names a dict's kind for `empty_dict`. It is empty for one that cannot be made anew."""
    kind = type(value)
    if kind is collections.defaultdict:
        factory = value.default_factory  # type: ignore[attr-defined]
        return next((f"of {name}" for name, each in _FACTORIES.items() if each is factory), "")
    return kind.__name__ if kind in (dict, collections.OrderedDict, collections.Counter) else ""


def empty_dict(kind: str) -> dict[Any, Any]:
    if kind.startswith("of "):
        return collections.defaultdict(_FACTORIES[kind[3:]])
    makers = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
    return makers[kind]()  # type: ignore[no-any-return]


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str) -> type:
    """Finds a class among the modules that the job has imported."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        raise CannotSnapshot(f"the job has no class {path}")
    return found


def as_text(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def from_text(text: str) -> bytes:
    return binascii.a2b_base64(text)
