"""Holds what the probe knows of one model and of one optimizer. `models.py` pairs them."""

from __future__ import annotations

import weakref
from typing import Any

from ..frames import ForLoop, Line, enclosing_loops
from ..protocol import Identity
from .script.source_loops import SourceLoop


class Model:
    """One model. Its steps are the updates of its lead optimizer."""

    def __init__(self, number: int, made_before: int) -> None:
        self.number = number
        self.made_before = made_before  # the number of optimizers that there were at its start
        self.identity = Identity()  # that of its first optimizer
        self.step = 0
        self.lead: Any = lambda: None  # a weak reference to an OptimizerRecord
        self.is_reported = False
        self.is_announced = False  # until then, its number is only this process's guess
        self.is_next_stage = False  # an earlier loop has trained its weights too
        self.update_stack: list[Line] = []  # the user's, at its first update
        self.outer_loops: list[SourceLoop] = []  # over folds or trials
        self.loop: SourceLoop | None = None  # the outermost of its own, at its last recorded step


class OptimizerRecord:
    """What is known of one optimizer. It lives only as long as that optimizer."""

    def __init__(self, number: int, optimizer: Any) -> None:
        self.number = number
        self.optimizer = weakref.ref(optimizer)
        self.loops: list[ForLoop] = enclosing_loops()
        self.identity = Identity()  # of the training that it would begin
        self.outer_loops: list[SourceLoop] = []
        self.model: Model | None = None
        self.storages: dict[int, Any] = {}
        self.turns = 0  # updates since the lead's last one
        self.turns_since = 0  # the model's step at that time
        self.is_loaded = False
        self.loaded_from: str | None = None
