"""Records which libraries a worker imports, and in what surroundings, for the standby."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from .context import Probe
from .cuda_start import CudaStart
from .frames import GENERATED, is_library
from .protocol import Imported


class Imports:
    """Notes every import until the second update."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.first_env = dict(os.environ)
        self.streams = (sys.stdout, sys.stderr)
        self.seen: tuple[Any, ...] = ()
        self.surroundings: list[dict[str, Any]] = []
        self.names: dict[str, int] = {}  # in the order of import, each with its surroundings
        self.first_random: object = None  # until something seeds Python's generator or draws
        self.is_random_used = False
        self.cuda = CudaStart(probe.patcher)
        probe.hooks.on_import("random", self.note_random)
        probe.hooks.on_every_import = probe.hooks.guard(self.importing)
        probe.events.stepped.listen(self.report)

    def note_random(self, random: Any) -> None:
        self.first_random = random.getstate()

    def importing(self, name: str) -> None:
        is_open = self.first_random and "." not in name  # too slow for every submodule
        if is_open and sys.modules["random"].getstate() != self.first_random:
            self.first_random = None
            self.is_random_used = True
        # The raw mapping compares in a microsecond, and this runs thousands of times.
        streams = (sys.stdout, sys.stderr)
        now = (vars(os.environ)["_data"], sys.path, os.getcwd(), streams, self.is_random_used)
        if now != self.seen:
            self.seen = (dict(now[0]), list(now[1]), *now[2:])
            env = difference(self.first_env, dict(os.environ))
            entry = {"env": env, "path": list(map(str, sys.path)), "cwd": now[2]}
            facts = {"redirected": streams != self.streams, "random_used": self.is_random_used}
            self.surroundings.append({**entry, **facts})
        self.names.pop(name, None)  # an earlier look-up did not import it
        self.names[name] = len(self.surroundings) - 1

    def report(self) -> None:
        if self.probe.updates != 2:  # not on the first, which everyone is waiting for
            return
        self.probe.hooks.on_every_import = None
        self.probe.events.stepped.remove(self.report)
        files = {name: file_of(name) for name in self.names}
        modules = [
            (name, file, self.names[name])
            for name, file in files.items()
            if file and is_library(file) and not name.startswith(__name__.partition(".")[0])
            if not file.endswith(GENERATED)
        ]
        own = [file for file in (*files.values(), file_of("__main__")) if file]
        recipe = {
            "modules": modules,
            "surroundings": self.surroundings,
            "own_files": [os.path.abspath(file) for file in own if not is_library(file)],
            "stand_ins": stand_ins(),
            "cuda_variables": self.cuda.variables,
        }
        self.probe.link.send(Imported(json.dumps(recipe)))


def file_of(name: str) -> str | None:
    """Returns a module's file, without the getattr that would wake a lazy module."""
    try:
        file = object.__getattribute__(sys.modules.get(name), "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


def stand_ins() -> list[str]:
    """Lists top-level modules that no import made, such as a script's stub for a library."""

    def is_imported(module: Any) -> bool:
        has_dict = isinstance(module, type(sys))
        return has_dict and bool(object.__getattribute__(module, "__dict__").get("__spec__"))

    modules = list(sys.modules.items())
    return [
        n for n, module in modules if "." not in n and n[:2] != "__" and not is_imported(module)
    ]


def difference(old: dict[str, str], new: dict[str, str]) -> dict[str, str | None]:
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def set_variables(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
