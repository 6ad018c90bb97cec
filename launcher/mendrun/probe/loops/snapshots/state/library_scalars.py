"""Turns the libraries' values that never change, such as a date, into text and back."""

from __future__ import annotations

import importlib
from typing import Any

_MADE_FROM_TEXT = {
    "builtins.complex", "decimal.Decimal", "fractions.Fraction", "uuid.UUID", "torch.device",
    "numpy.str_", "numpy.datetime64", "pandas.Timestamp", "pandas.Timedelta",
}  # fmt: skip
_IN_ISO_FORMAT = {"datetime.date", "datetime.time", "datetime.datetime"}
_MISSING_VALUES = {"pandas.NAType", "pandas.NaTType"}
_DURATION = "datetime.timedelta"
_ALL = {*_MADE_FROM_TEXT, *_IN_ISO_FORMAT, *_MISSING_VALUES, _DURATION}


def name_of(kind: type) -> str:
    """It is empty for any other class."""
    name = f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}"
    return name if name in _ALL else ""


def to_text(value: Any) -> str:
    if name_of(type(value)) == _DURATION:
        return f"{value.days} {value.seconds} {value.microseconds}"
    return str(value)


def from_text(name: str, text: str) -> Any:
    if name not in _ALL:
        raise ValueError(f"it has a value of the unknown class {name!r}")
    package, _, attribute = name.removesuffix("Type").partition(".")
    found = getattr(importlib.import_module(package), attribute)
    if name in _MISSING_VALUES:
        return found
    if name == _DURATION:
        return found(*map(int, text.split()))
    return found.fromisoformat(text) if name in _IN_ISO_FORMAT else found(text)
