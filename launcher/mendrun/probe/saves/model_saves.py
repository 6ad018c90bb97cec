"""Notes in the ledger which model a save belongs to, with the fingerprint of its weights."""

from __future__ import annotations

import _thread
import os
import time
import weakref
from itertools import islice
from typing import Any

from .. import patch_table as table
from .. import protocol
from ..allowance import Allowance
from ..context import Probe
from ..hooks import Call, Hook
from ..protocol import AboutToWrite, Fingerprint, SaveFinished, Snapshot
from ..training.fingerprint import fingerprints
from ..training.model_records import Model, OptimizerRecord
from ..training.models import Models

_HOLD_SECONDS = 2.0
_MOST_UNHELD = 4096
_MOST_MODULES = 64
# A resumed job asks before every write at first, and then only before those of tensors.
_QUESTIONS = 256
_TENSOR_QUESTIONS = 2048
_COUNTERS = ("global_step", "step", "iteration", "iter", "iter_num", "epoch")


class ModelSaves:
    """Follows each save of this process, from its `state_dict` call until it is held."""

    def __init__(self, probe: Probe, models: Models) -> None:
        self._probe = probe
        self._models = models
        self.main_thread = _thread.get_ident()
        self._allowance = Allowance()
        # These are about the time since the last update.
        self._updates = 0
        self._modules: list[Any] = []  # weak references to those whose state was taken
        self._noted: list[OptimizerRecord] = []
        self._counters: dict[str, int] = {}
        self._is_considered = False
        self._written: set[str] = set()
        self._last: Snapshot | None = None
        self._saved_model: Model | None = None  # that one's
        self._unheld: set[str] = set()  # with their folders, until the supervisor has answered
        self._hold_request = 0
        self._questions = 0
        probe.patcher.wrap(table.SAVED_OPTIMIZER_STATE, after=self._took_optimizer)
        probe.patcher.wrap(table.MODULE_STATE, replace=self._watched_state_dict)
        probe.events.exit.listen(self._finish)
        probe.events.rejoined.listen(self._rejoined)
        probe.events.locating_loop.listen(self._note_loop_start)

    def _watched_state_dict(self, original: Hook) -> Hook:
        hooks = self._probe.hooks
        took_module = hooks.guard(self._took_module)

        def state_dict(module: Any, *args: Any, **kwargs: Any) -> Any:
            # It calls itself for every submodule, and some jobs call it on every step.
            if "destination" not in kwargs and not hooks.is_compiling():
                took_module(module)
            return original(module, *args, **kwargs)

        return state_dict

    def _rejoined(self) -> None:
        self.main_thread = _thread.get_ident()
        self._unheld = set()
        self._written = set()

    @property
    def in_background(self) -> bool:
        return _thread.get_ident() != self.main_thread or self._probe.link.is_forked

    @property
    def is_saving(self) -> bool:
        probe = self._probe
        has_state = self._updates == probe.updates and bool(self._noted or self._modules)
        return bool(self._written) or has_state

    def also_wrote(self, path: str) -> None:
        """Notes that a file or folder of the save gets its final name."""
        if self._written:
            self._written.add(path)

    def _begin(self) -> bool:
        """Tells whether this is the training thread, after its first update."""
        if self.in_background or self._probe.rescue_folder:
            return False
        self._probe.events.writing.fire()
        if self._updates != self._probe.updates:
            self._updates = self._probe.updates
            self._is_considered = False
            self._modules = []
            self._noted = []
            self._counters = {}
        return self._updates > 0

    def _took_module(self, module: Any) -> None:
        if self._begin() and len(self._modules) < _MOST_MODULES:
            self._modules.append(weakref.ref(module))
            self._is_considered = False
            self._probe.events.may_be_saving.fire(False, None)

    def may_be_saving(self) -> None:
        """Notes that the job writes a file, or gives one its name."""
        if self._begin():
            model = self._last and self._last.updates == self._updates and self._saved_model
            self._probe.events.may_be_saving.fire(bool(self._noted or self._modules), model or None)

    def _took_optimizer(self, call: Call, _: Any) -> None:
        """Notes the optimizer now, since another thread or process may write its state later."""
        record = self._models.records.get(call.args[0]) if self._begin() else None
        if record and record.model and record not in self._noted:
            if self._written or self._allowance.take():
                self._note(record.model, [record], took_state=True)
            else:
                self._modules.append(record.optimizer)

    def writing_tensors(self, path: str, saved: Any = None) -> None:
        """Notes that a file of tensors is written.

        `saved` is the object that is written, where that is known.
        """
        if not self._begin():
            return
        counters = _counters_in(saved)
        if isinstance(saved, _torch_module()):
            self._took_module(saved)
        if not self._is_considered or (counters and not self._counters):
            self._counters = self._counters or counters
            self._is_considered = True
            self._note_written()
        if len(self._written) < _MOST_UNHELD:
            self._written.add(path)
        self._probe.events.backward.listen(self._finish)
        self._probe.events.stepped.listen(self._finish)

    def _note_written(self) -> None:
        taken = [each for each in (reference() for reference in self._modules) if each is not None]
        modules = [each for each in taken if isinstance(each, _torch_module())]
        records = [*self._noted, *self._models.training(modules)]
        records += [self._models.records[each] for each in taken if each not in modules]
        took_state = bool(taken or self._noted)
        # With no better sign, it is the model whose state was taken or that trained last.
        model = next((record.model for record in reversed(records)), self._models.current)
        if model is None:
            return
        own = [record for record in dict.fromkeys(records) if record.model is model]
        own = own or [record for record in [model.lead()] if record]
        if took_state:
            self._allowance.refill()
        new = [record for record in own if record not in self._noted]
        self._note(model, new if took_state or self._allowance.take() else [], took_state)

    def _note(self, model: Model, records: list[OptimizerRecord], took_state: bool) -> None:
        probe = self._probe
        if records:
            probe.events.saving.fire(model)
            probe.events.updating.listen(self._note_again)
            probe.events.about_to_update.listen(self._note_again)
        self._noted += records
        self._saved_model = model
        probe.events.may_be_saving.fire(took_state, model)
        self._last = Snapshot(
            probe.pid, probe.updates, time.time(), probe.rank, model.number, model.step, took_state
        )
        if records:
            probe.events.locating_loop.fire(model)
        self._append(fingerprints(records))

    def _note_loop_start(self, model: Model) -> None:
        if self._last and model.update_stack and self._probe.option_names:
            from ..training.script.start_epoch import loop_start

            start = loop_start(model.update_stack, self._probe.option_names)
            self._last = self._last._replace(loop_start=start)

    def _append(self, found: tuple[Fingerprint, ...]) -> None:
        assert self._last is not None
        entry = self._last._replace(fingerprints=found, counters=self._counters)
        self._probe.link.append_to_ledger(b"\n" + protocol.encode(entry))

    def _note_again(self, *_: Any) -> None:
        """Notes the weights again, since a job may swap them for the save, as for an EMA.

        A resumed job does the same before its first update, so either form proves the resume.
        """
        self._probe.events.updating.remove(self._note_again)
        self._probe.events.about_to_update.remove(self._note_again)
        if self._last and self._last.updates == self._probe.updates:
            self._append(fingerprints(self._noted))

    def _finish(self, *_: Any) -> None:
        """Reports the save as complete, since training has gone on."""
        probe = self._probe
        probe.events.backward.remove(self._finish)
        probe.events.stepped.remove(self._finish)
        if not self._written or probe.crashed:
            return
        if probe.link.wait_for_reply(self._hold_request, 0) or len(self._unheld) > _MOST_UNHELD:
            self._unheld = set()
        for path in self._written:
            while path not in self._unheld:
                self._unheld.add(path)
                path = os.path.dirname(path)
        self._hold_request = probe.link.new_id()
        fields = (probe.pid, probe.updates, time.time(), False, self._written.pop(), "")
        probe.link.append_to_ledger(protocol.encode_file_event("trains", *fields))
        self._written = set()
        probe.link.send(SaveFinished(self._hold_request))

    def about_to_change(self, path: str) -> None:
        """Waits until the last save is held, if this path is part of it.

        The answer has long been there, unless the job saves many times a second.
        """
        if path in self._unheld:
            self._unheld = set()
            self._probe.link.wait_for_reply(self._hold_request, _HOLD_SECONDS)

    def ask_before_writing(self, path: str, holds_tensors: bool) -> None:
        """Asks first, since a resumed job that has started over must not overwrite its saves."""
        probe = self._probe
        most = _TENSOR_QUESTIONS if holds_tensors else _QUESTIONS
        is_due = probe.orders.prove and probe.updates and not probe.rescue_folder
        if is_due and self._questions < most:
            if not self.in_background:
                probe.events.replay_wanted.fire()
            request = probe.link.new_id()
            is_current = self._updates == probe.updates
            probe.link.send(AboutToWrite(request, path, self._counters if is_current else {}))
            reply = probe.link.wait_for_reply(request)
            self._questions += 1 if reply and not reply.is_settled else _TENSOR_QUESTIONS


def _counters_in(saved: Any) -> dict[str, int]:
    """Finds the step and epoch at the top of what is saved, or one level down, as under "meta"."""
    if not isinstance(saved, dict):
        return {}
    for level in (saved, *islice(saved.values(), _MOST_MODULES)):
        keys = [key for key in _COUNTERS if isinstance(level, dict) and key in level]
        if counters := {key: level[key] for key in keys if type(level[key]) is int}:
            return counters
    return {}


def _torch_module() -> Any:
    import torch

    return torch.nn.Module
