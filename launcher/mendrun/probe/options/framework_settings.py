"""Settings that reach a framework from code: reports them, and applies the ordered edits."""

from __future__ import annotations

from typing import Any

from ..context import Probe
from ..hooks import Call
from ..patch_table import Patch
from ..protocol import FrameworkSettings
from .parsers import plain


def report_settings(probe: Probe, source: str, values: dict[str, Any]) -> dict[str, Any]:
    """Reports a framework's settings by dotted key, and returns those that must change."""
    edits = probe.orders.settings.get(source, {})
    needed = {key: new for key, new in edits.items() if values.get(key) != new}
    for key, new in needed.items():
        announce(probe, f"{source} {key}", plain(values.get(key)), new)
    shown = {key: plain(value) for key, value in {**values, **needed}.items()}
    probe.link.send(FrameworkSettings(source, shown))
    return needed


def expose(probe: Probe, constructor: Patch, source: str, parameter: str) -> None:
    """Treats one argument of a class's constructor as a setting."""

    def constructing(call: Call) -> None:
        given = call.get(parameter)
        if given is not None:
            for name, value in report_settings(probe, source, {parameter: given}).items():
                call.set(name, value)

    probe.patcher.wrap(constructor, before=constructing)


def announce(probe: Probe, what: str, old: Any, new: Any) -> None:
    """Reports a change, but in another program only once it trains.

    A front end, such as TRL's, may parse the unedited arguments only to pass them on.
    """
    if probe.orders.args is not None:
        probe.changed(what, old, new)
    else:
        probe.events.first_update.listen(lambda: probe.changed(what, old, new))


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def edited(tree: dict[str, Any], edits: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with dotted keys set. The script's own dict stays as it was."""
    tree = dict(tree)
    for dotted, value in edits.items():
        key, _, rest = dotted.partition(".")
        tree[key] = edited(tree.get(key) or {}, {rest: value}) if rest else value
    return tree
