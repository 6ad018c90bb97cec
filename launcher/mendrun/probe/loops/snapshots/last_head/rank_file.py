"""Keeps a rank's layout and its last few records where they outlive it.

They follow the random states in the rank's file, which the supervisor holds open.
"""

from __future__ import annotations

import io
import json
import marshal
import os
import struct
import sys
import threading
import time
from binascii import crc32
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from .... import device
from ....context import Probe
from ....events import Subscriptions
from ....protocol import MOST_RANK_FILE_BYTES
from ..files import as_nodes, as_place
from ..state import tensors
from ..state.values import CannotSnapshot, as_text, is_array
from .survey import HeadLayout, Watched

_START = 2**17
_RECORDS = 4  # the ranks are never further apart than this
_RECORD_BYTES = 2**18
_LAYOUTS_START = _START + _RECORDS * _RECORD_BYTES
_LAYOUT_BYTES = (MOST_RANK_FILE_BYTES - _LAYOUTS_START) // 2
_HEAD = struct.Struct("<qqII")  # a step, the step of its layout, a size and a checksum
_COPY_SECONDS = 1e-4  # a GPU with nothing else queued takes less for a record's tensors


class LateRecord(NamedTuple):
    """A record whose tensors are on their way from the GPU."""

    step: int
    layout_step: int
    data: bytes
    layouts: dict[str, tuple[str, list[int], int]]  # each tensor's dtype, shape and size
    copy: device.LateCopy


class RankFile:
    """What does not fit, has not come from the GPU or cannot be written, is found missing."""

    def __init__(self, probe: Probe, path: str) -> None:
        with probe.own_writes():
            self._file = os.open(path, os.O_WRONLY)
        self._layouts = 0
        self._layout_step = 0
        self._late: deque[LateRecord] = deque(maxlen=_RECORDS)
        self._lock = threading.Lock()
        events = probe.events
        self._chances = Subscriptions()
        self._chances.add(events.batch_loaded, self._write_arrived)
        self._chances.add(events.micro_batch, self._write_arrived)
        updates = (events.about_to_update, events.changing_weights)
        for event in (*updates, events.waiting_for_gpu, events.offering_rescue):
            self._chances.add(event, self._write_arrived)

    def keep_layout(self, step: int, layout: HeadLayout, digests: dict[str, Any]) -> None:
        self._layouts += 1
        self._layout_step = step
        text = json.dumps([layout, digests]).encode()
        offset = _LAYOUTS_START + self._layouts % 2 * _LAYOUT_BYTES
        self._write(step, step, text, offset, _LAYOUT_BYTES)

    def keep_record(self, step: int, data: bytes, named: dict[str, Any]) -> None:
        """`named` has the tensors that `data` only names."""
        if not named:
            return self._write_record(step, self._layout_step, data)
        is_on_gpu = not any(is_array(each) or each.is_cpu for each in named.values())
        if is_on_gpu and len(data) + sum(each.nbytes for each in named.values()) < _RECORD_BYTES:
            self._copy_late(step, data, named)
        return None

    def _copy_late(self, step: int, data: bytes, named: dict[str, Any]) -> None:
        torch = sys.modules["torch"]
        flat = [tensors.in_one_piece(each).view(-1).view(torch.uint8) for each in named.values()]
        layouts = {n: (str(t.dtype)[6:], list(t.shape), t.nbytes) for n, t in named.items()}
        copy = device.LateCopy(torch.cat(device.on_one_device(flat)))
        self._late.append(LateRecord(step, self._layout_step, data, layouts, copy))
        self._chances.start()
        end = time.perf_counter() + _COPY_SECONDS
        while self._late and time.perf_counter() < end:
            self._write_arrived()

    def _write_arrived(self, *_: Any) -> None:
        with self._lock:
            while self._late and not device.is_capturing() and self._late[0].copy.has_arrived():
                step, layout_step, data, layouts, copy = self._late.popleft()
                named = marshal.dumps((layouts, tensors.as_bytes(copy.host)), 2)
                self._write_record(step, layout_step, data + named)
            if not self._late:
                self._chances.stop()

    def _write_record(self, step: int, layout_step: int, data: bytes) -> None:
        offset = _START + step % _RECORDS * _RECORD_BYTES
        self._write(step, layout_step, data, offset, _RECORD_BYTES)

    def _write(self, step: int, layout_step: int, data: bytes, offset: int, room: int) -> None:
        if _HEAD.size + len(data) <= room:
            head = _HEAD.pack(step, layout_step, len(data), crc32(data))
            try:  # noqa: SIM105
                os.pwritev(self._file, (head, data), offset)
            except OSError:
                pass

    def __del__(self) -> None:
        with suppress(AttributeError, OSError, TypeError):
            os.close(self._file)


def read_rank_file(path: str, step: int) -> tuple[HeadLayout, dict[str, Any], Any]:
    """Returns a rank's layout, its tensors' digests, and its copies at the head after a step."""
    with suppress(OSError, struct.error, ValueError), open(path, "rb") as file:
        data = file.read()
        found, layout_step, record = _read(data, _START + step % _RECORDS * _RECORD_BYTES)
        for offset in (_LAYOUTS_START, _LAYOUTS_START + _LAYOUT_BYTES) if found == step else ():
            if data[offset:] and (layout := _read(data, offset))[0] == layout_step:
                fields, digests = json.loads(layout[2])
                return _as_layout(*fields), digests, _as_copies(record)
    raise CannotSnapshot(f"it had not kept its variables of step {step}")


def _as_copies(record: bytes) -> Any:
    """Puts the values of the tensors, if any follow, in place of their names."""
    stream = io.BytesIO(record)
    head, plain, encoded = marshal.load(stream)
    layouts, data = marshal.load(stream) if stream.tell() < len(record) else ({}, b"")
    values = io.BytesIO(data)
    inline = {
        name: {"layout": [dtype, shape], "bytes": as_text(values.read(size))}
        for name, (dtype, shape, size) in layouts.items()
    }
    return head, plain, _with_values(encoded, inline) if inline else encoded


def _with_values(encoded: Any, inline: dict[str, Any]) -> Any:
    if type(encoded) is list:
        return [_with_values(each, inline) for each in encoded]
    if type(encoded) is not dict:
        return encoded
    if type(name := encoded.get("name")) is str and name in inline:
        return {key: each for key, each in encoded.items() if key != "name"} | inline[name]
    return {key: _with_values(each, inline) for key, each in encoded.items()}


def _read(data: bytes, offset: int) -> tuple[int, int, bytes]:
    step, layout_step, size, checksum = _HEAD.unpack_from(data, offset)
    content = data[offset + _HEAD.size :][:size]
    return (step if size and crc32(content) == checksum else -1), layout_step, content


def _as_layout(places: list[Any], nodes: list[Any], watched: list[Any]) -> HeadLayout:
    return HeadLayout(
        places=list(map(as_place, places)),
        nodes=as_nodes(nodes),
        watched=[Watched(as_nodes([node])[0], *rest) for node, *rest in watched],
    )
