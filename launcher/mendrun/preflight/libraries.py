"""Finds the rows of the probe's table that the installed libraries lack, from their source.

Importing them would take many seconds. Text cannot show everything, so a name counts as missing
only where that is certain, and the running job has the last word.
"""

import functools
import re
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from mendrun.job.job import Job
from mendrun.preflight.files import head_of
from mendrun.probe import capabilities
from mendrun.probe.patch_table import PATCHES, Patch, module_file
from mendrun.probe.protocol import CapabilityOff

RESCUE_NEEDS = {each.name for each in capabilities.RESCUE.with_its_needs()}
_SCRIPT_BYTES = 2**18
_IMPORTED = re.compile(r"(?m)^\s*(?:from|import)\s+(\w+)")
_BROUGHT_IN = {"trl": "transformers", "peft": "transformers"}
_FROM_IMPORT = re.compile(r"(?m)^ *from (\.*)([\w.]*) import (\([^)]*\)|.*)")
_EMPTY_BASES = ("", "object", "ABC", "Generic", "Protocol")
_MOST_HOPS = 16


def capabilities_off(job: Job) -> list[CapabilityOff]:
    """Looks at torch, and at the libraries that the script itself imports."""
    script = head_of(Path(job.program.cwd, job.program.name), _SCRIPT_BYTES)
    imported = {"torch", *_IMPORTED.findall(script.decode(errors="replace"))}
    return list(find_missing({_BROUGHT_IN.get(name, name) for name in imported}))


def find_missing(libraries: set[str]) -> Iterator[CapabilityOff]:
    """Gives the first missing name of each capability, in these top-level packages."""
    sources = LibrarySources()
    off = set()
    for row in PATCHES:
        for package, distribution in row.library.distributions.items():
            is_wanted = package.partition(".")[0] in libraries and not row.optional
            if not is_wanted or (row.capability, package) in off:
                continue
            name = sources.missing_part(package, row)
            if name and (version := _version_of(distribution)):
                off.add((row.capability, package))
                yield CapabilityOff(row.capability.name, row.library.name, version, name)


def _version_of(distribution: str) -> str:
    return next((each.version for each in metadata.distributions(name=distribution)), "")


class LibrarySources:
    """Follows a dotted name through imports, submodules, classes and their bases."""

    def __init__(self) -> None:
        self._text_of = functools.cache(_read_module)

    def missing_part(self, package: str, row: Patch) -> str:
        module = row.module_in(package)
        if self._text_of(package) is None:
            return ""
        if self._text_of(module) is None:
            return "" if row.is_module_optional else module
        return self._in_module(module, row.attribute.split("."), row.kind == "field", _MOST_HOPS)

    def _in_module(self, module: str, parts: list[str], is_field: bool, hops: int) -> str:
        text = self._text_of(module)
        name, *rest = parts
        if text is None or not hops:
            return ""
        if found := re.search(rf"\nclass {name}\b(?:\(([^)]*)\))?", text):
            return self._in_class(module, found, rest, is_field, hops) if rest else ""
        if rest and self._text_of(f"{module}.{name}") is not None:
            return self._in_module(f"{module}.{name}", rest, is_field, hops - 1)
        if f"def {name}(" in text:
            return ""
        if origin := _origin_of(name, module, text):
            return self._in_module(origin, parts, is_field, hops - 1)
        is_open = any(sign in text for sign in ("import *", "\ndef __getattr__", "globals()"))
        return "" if is_open or re.search(rf"\b{name}\b", text) else name

    def _in_class(
        self, module: str, header: re.Match[str], parts: list[str], is_field: bool, hops: int
    ) -> str:
        name = parts[0]
        body = re.split(r"\n(?:class|def) ", header.string[header.end() :], maxsplit=1)[0]
        definition = rf"{name}\b" if is_field else rf"def {name}\(| {name} *[:=]"
        if hasattr(object, name) or "def __getattr__" in body or re.search(definition, body):
            return ""
        bases = (each.partition("[")[0].strip() for each in (header[1] or "").split(","))
        inherited = [each for each in bases if each not in _EMPTY_BASES and "=" not in each]
        paths = ([*base.split("."), name] for base in inherited)
        is_nowhere = all(self._in_module(module, p, is_field, hops - 1) == name for p in paths)
        return name if is_nowhere else ""


def _origin_of(name: str, module: str, text: str) -> str | None:
    """Returns the module from which this one imports that name, under the same name."""
    for dots, origin, names in _FROM_IMPORT.findall(text):
        if name in names and re.search(rf"(?:^|[(,])\s*{name}\b(?! as (?!{name}\b))", names):
            is_package = (_file_of(module) or "").endswith("__init__.py")
            parents = module.split(".")[: module.count(".") + 1 + is_package - len(dots)]
            return ".".join(filter(None, [*(parents if dots else ()), origin]))
    return None


def _file_of(module: str) -> str | None:
    top, _, inner = module.partition(".")
    spec = PathFinder.find_spec(top)
    folders = (spec and spec.submodule_search_locations) or ()
    return next(filter(None, (module_file(folder, inner) for folder in folders)), None)


def _read_module(module: str) -> str | None:
    file = _file_of(module)
    try:
        return "\n" + Path(file).read_text("utf-8", "replace") if file else None
    except OSError:
        return None
