"""A signature as the scanner uses it, without the cost of importing pydantic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mendrun.causes import DEFAULT_WEIGHT, Cause, Role
from mendrun.diagnosis.lines import Line
from mendrun.diagnosis.patterns import Match, search
from mendrun.diagnosis.tracebacks import Traceback

_UNITS = {b"K": 2**10, b"M": 2**20, b"G": 2**30, b"T": 2**40}


@dataclass(frozen=True)
class Matcher:
    """One signature, ready to be tried on a line.

    docs/reference/policy-language.md explains its fields.
    """

    name: str
    pattern: Sequence[str]
    cause: Cause
    explanation: str = ""
    cure: str = ""
    details: Sequence[str] = ()
    role: Role = "origin"
    weight: int = DEFAULT_WEIGHT
    fatal: bool = True
    unless: str | None = None
    source: str | None = None
    under: str | None = None
    given: str | None = None
    exceeds: Mapping[str, Sequence[str]] = field(default_factory=dict)
    repeats: int = 1
    until: str | None = None
    lasts: int | None = None
    built_in: bool = True

    @classmethod
    def of(cls, name: str, fields: Mapping[str, Any], *, built_in: bool) -> "Matcher":
        lists = {key: as_list(fields.get(key, [])) for key in ("pattern", "details")}
        return cls(name=name, built_in=built_in, **{**fields, **lists})

    @property
    def heeds_caution(self) -> bool:
        """Whether a warning that matches is only a hint. Launchers report real ends as warnings."""
        return self.built_in and self.role in ("origin", "echo") and self.repeats == 1

    def match(self, line: Line, traceback: Traceback | None) -> Match | None:
        """Match one line, which may belong to the exception that ends `traceback`."""
        if self.source and not (traceback and search(self.source, traceback.source)):
            return None
        if self.under and not (traceback and search(self.under, b"\n".join(traceback.frames))):
            return None
        for pattern in self.pattern:
            if (found := line.find(pattern)) and self._sizes_hold(found):
                return None if self.unless and line.find(self.unless) else found
        return None

    def _sizes_hold(self, found: Match) -> bool:
        def size(term: str) -> float:
            return _size(captures(found).get(term, term.encode()))

        return all(size(name) > sum(map(size, terms)) for name, terms in self.exceeds.items())


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def captures(found: Match) -> dict[str, bytes]:
    return {name.decode(): text for name, text in found.groupdict().items() if text is not None}


def _size(text: bytes) -> float:
    found = search(r"(\d+(?:\.\d+)?) ?([KMGT]?)", text)
    return float(found[1]) * _UNITS.get(found[2], 1) if found else 0.0
