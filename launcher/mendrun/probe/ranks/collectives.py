"""Reads the last collectives of this process from torch's flight recorder, during a pause."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any

from ..frames import locate
from ..protocol import Collective

# NCCL has a recorder of its own. gloo has had one since torch 2.8.
_DUMPS = ("_dump_nccl_trace", "_dump_fr_trace")
_NOT_BY_ALL = ("send", "recv", "coalesced")  # the last stands for a batch of the first two
_MOST_GROUPS = 8
# Of each group's collectives.
_MOST_PENDING = 4
_MOST_FINISHED = 4


class FlightRecorder:
    """A full dump holds the GIL for a tenth of a second, so it is taken once in a standstill."""

    def __init__(self) -> None:
        self._counters: list[Any] = []
        self._collectives: tuple[Collective, ...] | None = None

    def settled(self) -> tuple[Collective, ...]:
        """Returns the last collectives, or none if one has begun or ended since the last call."""
        with suppress(Exception):  # the recorder is private to torch, and stacks do without it
            counters = [dump.get("pg_status") for dump in _dumps(with_entries=False)]
            if counters != self._counters:
                self._counters = counters
                self._collectives = None
            elif self._collectives is None and any(counters):
                self._collectives = ()
                self._collectives = last_collectives(_dumps(with_entries=True))
        return self._collectives or ()


def _dumps(with_entries: bool) -> list[dict[str, Any]]:
    """Dumps each recorder.

    Nothing is imported here: the main thread may be stuck with the import lock.
    """
    compiled = sys.modules.get("torch._C._distributed_c10d")
    pickle = sys.modules.get("pickle")
    distributed: Any = sys.modules.get("torch.distributed")
    if not (compiled and pickle and distributed.is_initialized()):
        return []
    functions = [getattr(compiled, name) for name in _DUMPS if hasattr(compiled, name)]
    return [pickle.loads(dump(with_entries, with_entries, False)) for dump in functions]


def last_collectives(dumps: list[dict[str, Any]]) -> tuple[Collective, ...]:
    """Lists each group's calls around its first unfinished one. Groups that wait come first."""
    groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for dump in dumps:
        for entry in dump.get("entries", ()):
            backend, _, operation = entry["profiling_name"].partition(":")
            if not (entry.get("is_p2p") or operation.startswith(_NOT_BY_ALL)):
                groups[f"{backend} group {entry['process_group'][0]}"].append(entry)
    found = [_around_pending(group, entries) for group, entries in groups.items()]
    found.sort(key=lambda calls: not calls[-1].is_pending)
    return tuple(call for calls in found[:_MOST_GROUPS] for call in calls)


def _around_pending(group: str, entries: list[dict[str, Any]]) -> list[Collective]:
    first = next((n for n, entry in enumerate(entries) if _is_pending(entry)), len(entries))
    usual = {_call_of(entry) for entry in entries[:first]}
    calls = []
    for entry in entries[max(0, first - _MOST_FINISHED) : first + _MOST_PENDING]:
        call = _call_of(entry)
        number = entry["collective_seq_id"]
        calls.append(Collective(group, number, *call, _is_pending(entry), call in usual))
    return calls


def _is_pending(entry: dict[str, Any]) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def _call_of(entry: dict[str, Any]) -> tuple[str, int, str]:
    """Returns its operation, its elements and its line."""
    where = locate([(frame["filename"], frame["line"]) for frame in entry.get("frames", ())])
    operation = entry["profiling_name"].partition(":")[2]
    return (
        operation,
        sum(map(math.prod, entry["input_sizes"])),
        where.line or where.library_line or "",
    )
