"""Turns on DistributedDataParallel's search for parameters that get no gradient."""

from __future__ import annotations

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call


def find_unused_parameters(probe: Probe) -> None:
    made: list[bool] = []

    def turn_on(call: Call) -> None:
        if not call.get("find_unused_parameters"):
            probe.changed("DistributedDataParallel find_unused_parameters", False, True)
            call.set("find_unused_parameters", True)

    def note(call: Call, _: None) -> None:
        made.append(bool(call.args[0].find_unused_parameters))

    probe.patcher.wrap(table.NEW_DDP, turn_on, note)
    probe.events.describe.listen(
        lambda setup: setup.update(finds_unused=all(made) if made else None)
    )
