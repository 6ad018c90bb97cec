"""Keeps a rank's layout and its last few records where they outlive it.

They follow the random states in the rank's file, which the supervisor holds open.
"""

from __future__ import annotations

import json
import marshal
import os
import struct
from binascii import crc32
from contextlib import suppress
from typing import Any

from ....protocol import MOST_RANK_FILE_BYTES
from ..files import as_nodes, as_place
from ..state.values import CannotSnapshot
from .survey import HeadLayout, Watched

_START = 2**17
_RECORDS = 4  # the ranks are never further apart than this
_RECORD_BYTES = 2**18
_LAYOUTS_START = _START + _RECORDS * _RECORD_BYTES
_LAYOUT_BYTES = (MOST_RANK_FILE_BYTES - _LAYOUTS_START) // 2
_HEAD = struct.Struct("<qqII")  # a step, the step of its layout, a size and a checksum


class RankFile:
    """What does not fit, or cannot be written, is found missing by the survivor."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_WRONLY)
        self._layouts = 0
        self._layout_step = 0

    def keep_layout(self, step: int, layout: HeadLayout, digests: dict[str, Any]) -> None:
        self._layouts += 1
        self._layout_step = step
        text = json.dumps([layout, digests]).encode()
        self._write(step, text, _LAYOUTS_START + self._layouts % 2 * _LAYOUT_BYTES, _LAYOUT_BYTES)

    def keep_record(self, step: int, data: bytes) -> None:
        self._write(step, data, _START + step % _RECORDS * _RECORD_BYTES, _RECORD_BYTES)

    def _write(self, step: int, data: bytes, offset: int, room: int) -> None:
        if _HEAD.size + len(data) <= room:
            head = _HEAD.pack(step, self._layout_step, len(data), crc32(data))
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
                return _as_layout(*fields), digests, marshal.loads(record)
    raise CannotSnapshot(f"it had not kept its variables of step {step}")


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
