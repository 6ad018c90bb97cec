"""Lets Lightning's ModelCheckpoint keep its best score through a resume.

It drops that if its folder has changed, and by default each launch has a new `version_N`.
"""

from __future__ import annotations

from typing import Any

from ... import patch_table as table
from ...context import Probe
from ...hooks import Call


class BestCheckpoints:
    """Acts only in a `fit` that mendrun has handed its resume point."""

    def __init__(self, probe: Probe) -> None:
        self._has_own_folder: dict[int, bool] = {}  # by the callbacks' ids
        probe.patcher.wrap(table.LOAD_BEST_SCORE, before=self._loading)

    def note_fit(self, trainer: Any, resumes: bool) -> None:
        """Notes which callbacks have a folder, before Lightning chooses one for the others."""
        callbacks = trainer.checkpoint_callbacks if resumes else ()
        self._has_own_folder = {id(each): bool(getattr(each, "dirpath", "")) for each in callbacks}

    def _loading(self, call: Call) -> None:
        callback = call.args[0]
        state = call.get("state_dict")
        has_own_folder = self._has_own_folder.pop(id(callback), None)
        if has_own_folder:  # the script may look there
            call.set("state_dict", {**state, "dirpath": callback.dirpath})
        elif has_own_folder is not None:
            callback.dirpath = state.get("dirpath") or callback.dirpath
