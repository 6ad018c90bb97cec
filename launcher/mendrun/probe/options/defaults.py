"""Reports the settings of a script that has no parser with a list of options."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..protocol import ParserOption, ParserOptions
from ..training.script.source import text_of
from .parsers import plain

_MOST_OPTIONS = 1000


class Defaults:
    """Hooks Hydra, OmegaConf, tyro and fire, and looks at the script's module globals."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._overrides: Any = None  # the config that OmegaConf made of the arguments
        wrap = probe.patcher.wrap
        wrap(table.HYDRA_RUN, before=self._running_job)
        wrap(table.OMEGACONF_CLI, after=self._read_arguments)
        wrap(table.OMEGACONF_LIST, after=self._read_list)
        wrap(table.OMEGACONF_MERGE, after=self._merged)
        wrap(table.TYRO_CLI, self._calling_tyro, self._tyro_made)
        wrap(table.FIRE, before=self._calling_fire)
        probe.events.describe.listen(self._look_at_globals)

    def _report(self, options: Any) -> None:
        if found := tuple(islice(options, _MOST_OPTIONS)):
            self._probe.report_options(ParserOptions(found))

    def _running_job(self, call: Call) -> None:
        config = _container(call.get("config"))
        # An override would reach every job of a sweep.
        if "MULTIRUN" not in str(config.pop("hydra", {}).get("mode")):
            self._report(_overrides(config))

    def _read_arguments(self, _: Call, config: Any) -> None:
        self._overrides = config

    def _read_list(self, call: Call, config: Any) -> None:
        words = list(call.get("dotlist"))
        if words and words == sys.argv[-len(words) :]:
            self._overrides = config

    def _merged(self, call: Call, config: Any) -> None:
        if self._overrides is not None and any(each is self._overrides for each in call.args):
            self._overrides = None
            self._report(_overrides(_container(config)))

    def _calling_tyro(self, call: Call) -> None:
        if call.kwargs.get("args") is None:
            self._report(_tyro_flags(_parameters(call.get("f"))))

    def _tyro_made(self, call: Call, made: Any) -> None:
        if call.kwargs.get("args") is None:
            self._report(_tyro_flags(_fields(made)))

    def _calling_fire(self, call: Call) -> None:
        # With a value by position, a flag would shift it to another parameter.
        has_flags_only = len(sys.argv) < 2 or sys.argv[1].startswith("--")
        if call.get("command") is None and has_flags_only:
            defaults = _parameters(call.get("component")).items()
            self._report(ParserOption((f"--{k}",), "joined", plain(v), ()) for k, v in defaults)

    def _look_at_globals(self, _: dict[str, Any]) -> None:
        self._probe.events.describe.remove(self._look_at_globals)
        names = vars(sys.modules["__main__"])
        path = names.get("__file__") or ""
        text = "" if self._probe.option_names else text_of(path)
        if "globals()" in text or "exec(" in text:
            from .module_globals import global_options

            self._report(global_options(names, path))


def _container(config: Any) -> Any:
    """Returns a config as plain data, unresolved, since a resolver may do anything."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def _overrides(config: Any, prefix: str = "") -> Iterator[ParserOption]:
    for key, value in config.items() if isinstance(config, dict) else ():
        is_own_value = not isinstance(value, list) and "${" not in str(value) and value != "???"
        if isinstance(value, dict):
            yield from _overrides(value, f"{prefix}{key}.")
        elif is_own_value and str(key).isidentifier():
            yield ParserOption((f"{prefix}{key}",), "override", plain(value), ())


def _parameters(function: Any) -> dict[str, Any]:
    found = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return {name: each.default for name, each in found.items() if each.default is not each.empty}


def _fields(value: Any) -> dict[str, Any]:
    names = getattr(type(value), "__dataclass_fields__", ())
    return {name: getattr(value, name, None) for name in names}


def _tyro_flags(values: Mapping[str, Any], prefix: str = "") -> Iterator[ParserOption]:
    for key, value in values.items():
        name = key.replace("_", "-")
        if inner := _fields(value):
            yield from _tyro_flags(inner, f"{prefix}{name}.")
        elif isinstance(value, bool):
            yield ParserOption((f"--{prefix}{name}", f"--{prefix}no-{name}"), "switch", value, ())
        elif value is None or plain(value) is not None:
            yield ParserOption((f"--{prefix}{name}",), "value", plain(value), ())
