"""Reports the user's code and input files, by which a rerun knows whether the job has changed."""

from __future__ import annotations

import os
import sys
from typing import Any

from ...context import Probe
from ...frames import is_library
from ...imports import file_of
from ...protocol import Sources

_MOST_FILES = 256
_NO_INPUTS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/")
_libraries: set[str] = set()  # of the thousands of modules, those that need no second look


def own_modules() -> dict[str, str]:
    """Gives the files of the job's own modules by name, in the order of their import."""
    files = {name: file_of(name) for name in list(sys.modules) if name not in _libraries}
    _libraries.update(name for name, file in files.items() if file and is_library(file))
    return {name: file for name, file in files.items() if file and name not in _libraries}


def own_files() -> list[str]:
    return list(own_modules().values())


class SourceFiles:
    """Collects the files that are read before the first update."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._inputs: dict[str, None] = {}
        probe.events.opened.listen(self._note)
        probe.events.read.listen(self._note)
        probe.events.first_update.listen(self._report_soon)

    def _note(self, file: Any) -> None:
        path = os.fsdecode(file)
        is_input = not (is_library(path) or path.endswith(".pyc") or path.startswith(_NO_INPUTS))
        if is_input and len(self._inputs) < _MOST_FILES:
            self._inputs[os.path.abspath(path)] = None

    def _report_soon(self) -> None:
        """Reports the files, but in a relaunch only once its first step is done."""
        self._probe.events.read.remove(self._note)
        self._probe.events.opened.remove(self._note)
        if self._probe.orders.prove:
            self._probe.events.backward.listen(self._report)
            self._probe.events.exit.listen(self._report)
        else:
            self._report()

    def _report(self, *_: Any) -> None:
        self._probe.events.backward.remove(self._report)
        self._probe.events.exit.remove(self._report)
        code = [os.path.abspath(file) for file in own_files()[:_MOST_FILES]]
        inputs = [path for path in self._inputs if path not in code]
        self._probe.link.send(Sources(tuple(code), tuple(inputs)))
