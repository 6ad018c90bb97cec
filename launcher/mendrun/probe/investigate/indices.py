"""Finds the index that was out of range, and the size of the table that it missed."""

from __future__ import annotations

import sys
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..frames import locate, module_name, outwards
from ..hooks import Call
from ..protocol import BadIndex

FUNCTIONS = [row.name for row in table.INDEXING]


def inspect_traceback(probe: Probe, trace: Any) -> None:
    """Reads the failed call's arguments, which on a CPU are still there."""
    frames: list[tuple[Any, int]] = []
    while trace is not None:
        frames.insert(0, (trace.tb_frame, trace.tb_lineno))
        trace = trace.tb_next
    for frame, _ in frames:
        if frame.f_code.co_name in FUNCTIONS and frame.f_globals["__name__"].startswith("torch"):
            report(probe, frame.f_code.co_name, frame.f_locals.get, frames)
            return


def check_indices(probe: Probe) -> None:
    """Looks before each call, since a device assert makes every tensor unreadable."""

    def before(call: Call) -> None:
        frames = [(frame, frame.f_lineno) for frame in outwards(sys._getframe())]
        report(probe, call.function.__name__, call.get, frames)

    def stop_when_past() -> None:
        if probe.step > probe.orders.investigated_steps[1]:
            while undos:
                undos.pop()()

    undos = [probe.patcher.wrap(row, before=before) for row in table.INDEXING]
    probe.events.stepped.listen(stop_when_past)


def report(probe: Probe, function: str, argument: Any, frames: list[tuple[Any, int]]) -> None:
    if function == "embedding":
        indices = argument("input")
        size = len(argument("weight"))
        ignored = None
    else:
        scores = argument("input")
        indices = argument("target")
        size = scores.shape[min(1, scores.dim() - 1)]
        ignored = argument("ignore_index", -100)
    if indices.is_floating_point() or indices.is_meta:
        return
    wrong = indices[(indices < 0) | (indices >= size)]
    wrong = wrong if ignored is None else wrong[wrong != ignored]
    if not wrong.numel():
        return
    module = module_name([frame for frame, _ in frames])
    location = locate([(frame.f_code.co_filename, line) for frame, line in frames], module)
    found = BadIndex(probe.step + 1, int(wrong.max()), size, function == "embedding", location)
    tokens: list[tuple[str, int]] = []
    is_position = any(word in (module or "") for word in ("pos", "wpe"))
    if found.in_table and not is_position:
        probe.events.token_wanted.fire(found.value, tokens)
    for token, tokenizer_size in tokens[-1:]:
        found = found._replace(token=token, tokenizer_size=tokenizer_size)
    probe.link.send(found)
