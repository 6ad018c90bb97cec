"""Sees on which side the batches that reach the model are padded, and the data that is loaded.

It waits for the GPU, so it runs only where padding is in question, and not for long.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from .. import device
from .. import patch_table as table
from ..context import Probe
from ..hooks import Call

Edges = set[tuple[str, int]]  # each end of a row at which one id is repeated, with that id

_MOST_FILES = 256
_MOST_OBJECTS = 2000
_MOST_ROWS = 64
_MOST_ITEMS = 32


class BatchPadding:
    """Hooks embedding tables, and the functions that load a cache of tokenized data."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._batches: dict[bool, Edges] = {True: set(), False: set()}  # with gradients or not
        self._files: dict[str, Edges] = {}
        self._undo = [probe.patcher.wrap(table.EMBEDDING, before=self._embedding)]
        for row in table.DATA_LOADS if probe.orders.padding_side else ():
            self._undo.append(probe.patcher.wrap(row, after=self._loaded))
        probe.events.describe.listen(self._describe)
        probe.events.stepped.listen(self._stop_when_past)

    def _stop_when_past(self) -> None:
        if self._probe.step >= self._probe.orders.investigated_steps[1]:
            self._probe.events.stepped.remove(self._stop_when_past)
            while self._undo:
                self._undo.pop()()

    def _tokenizers(self) -> list[Any]:
        found: list[Any] = []
        self._probe.events.tokenizers_wanted.fire(found)
        return found

    def _embedding(self, call: Call) -> None:
        probe = self._probe
        torch = sys.modules["torch"]
        if probe.updates and probe.step + 1 < probe.orders.investigated_steps[0]:
            return
        # Tables of positions and of token types are given runs of zeros too.
        rows = getattr(call.get("weight"), "ds_shape", call.get("weight").shape)[0]
        has_words = any(2 * rows > each.vocab_size for each in self._tokenizers())
        if has_words and not device.is_capturing():
            self._batches[torch.is_grad_enabled()] |= edges_of(call.get("input"))

    def _loaded(self, call: Call, loaded: Any) -> None:
        source = next(iter((*call.args, *call.kwargs.values())))
        source = source if isinstance(source, (str, os.PathLike)) else getattr(source, "name", None)
        is_early = not self._probe.updates and len(self._files) < _MOST_FILES
        if not (is_early and isinstance(source, (str, os.PathLike))):
            return
        if edges := {edge for each in _contents(loaded) for edge in edges_of(each)}:
            self._files[os.path.abspath(source)] = edges

    def _describe(self, setup: dict[str, Any]) -> None:
        pads = {each.pad_token_id for each in self._tokenizers()}
        sides = _sides(self._batches[True], pads) or _sides(self._batches[False], pads)
        setup["batch_sides"] = sides
        setup["padded_files"] = tuple(
            path for path, edges in self._files.items() if sides and _sides(edges, pads) == sides
        )


def _sides(edges: Edges, pads: set[int]) -> tuple[str, ...]:
    return tuple(sorted({side for side, token in edges if token in pads}))


def edges_of(batch: Any) -> Edges:
    """Finds the ends of rows that repeat an id.

    It takes two in a row, since a text may begin or end with the token that also pads.
    """
    found = set()
    for row in _rows(batch):
        if len(row) > 2 and row.count(row[0]) < len(row):
            found |= {("left", row[0])} if row[0] == row[1] else set()
            found |= {("right", row[-1])} if row[-1] == row[-2] else set()
    return found


def _rows(batch: Any) -> list[list[int]]:
    if type(batch) is list:
        return [batch] if batch and type(batch[0]) is int else []
    is_array = type(batch).__name__ in ("Tensor", "ndarray", "memmap")
    if not is_array or "int" not in str(batch.dtype) or getattr(batch, "is_meta", False):
        return []
    if getattr(batch, "is_nested", False) or not batch.ndim or 0 in batch.shape:
        return []
    while batch.ndim > 2:
        batch = batch[0]
    return [batch.tolist()] if batch.ndim == 1 and len(batch) < 2**20 else _head(batch)


def _head(batch: Any) -> list[list[int]]:
    return list(batch[:_MOST_ROWS].tolist()) if batch.ndim == 2 else []


def _contents(loaded: Any) -> Iterator[Any]:
    """Gives some of the objects inside a data set, found without calling any of its code."""
    queue = [loaded]
    for each in queue:
        yield each
        if len(queue) < _MOST_OBJECTS and not isinstance(each, (type, ModuleType, FunctionType)):
            inner = each[:_MOST_ITEMS] if type(each) is list else gc.get_referents(each)
            queue += [item for item in inner if not isinstance(item, (int, str))][:_MOST_ITEMS]
