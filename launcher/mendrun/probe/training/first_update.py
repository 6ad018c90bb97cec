"""Reports what each model starts from, so that the supervisor can prove a resume."""

from __future__ import annotations

from typing import Any

from .. import patch_table as table
from ..allowance import Allowance
from ..context import Probe
from ..frames import Line, user_frames
from ..hooks import Call
from ..protocol import Fingerprint, FirstUpdate, LoopStart
from .fingerprint import fingerprints, shapes_of
from .identity import weights_digest
from .loaded_weights import LoadedWeights
from .model_records import Model, OptimizerRecord
from .models import Models, parameters_of


class FirstUpdates:
    """Looks at a model just before its first update, and reports just after it."""

    def __init__(self, probe: Probe, models: Models) -> None:
        self._probe = probe
        self._models = models
        self._allowance = Allowance()
        self._last_read: str | None = None
        self._gave_empty_state = False  # since the last file was read
        self._at_backward: tuple[Fingerprint, ...] = ()
        self._restored: tuple[Fingerprint, ...] = ()  # unless a file was read since
        self._looks: dict[Model, FirstUpdate] = {}
        self._loaded = LoadedWeights(probe)
        probe.patcher.wrap(table.OPTIMIZER_STATE, after=self._note_state)
        probe.patcher.wrap(table.LOAD_OPTIMIZER_STATE, after=self._note_load)
        probe.events.read.listen(self._note_read)
        probe.events.snapshot_restored.listen(self._note_restored)

    def _note_read(self, path: str) -> None:
        self._last_read = path
        self._gave_empty_state = False
        self._restored = ()
        if self._probe.orders.resume and not self._probe.updates:
            self._probe.events.backward.listen(self._look_early)

    def _note_state(self, call: Call, _: Any) -> None:
        self._gave_empty_state = not call.args[0].state

    def _note_load(self, call: Call, _: None) -> None:
        # accelerate moves a new optimizer to the device by handing it its own state back.
        if not (self._gave_empty_state and not call.args[0].state):
            record = self._models.record_of(call.args[0])
            record.is_loaded = True
            record.loaded_from = self._last_read

    def _note_restored(self) -> None:
        """Takes them at a snapshot's head, since a step may clip its weights before its update."""
        self._restored = fingerprints(list(self._models.records.values()))

    def _with_restored(self, now: tuple[Fingerprint, ...]) -> tuple[Fingerprint, ...]:
        restored = self._restored
        self._restored = ()
        numbers = {each.optimizer for each in now}
        return (*now, *(each for each in restored if each.optimizer in numbers and each not in now))

    def _look_early(self, *_: Any) -> None:
        """Takes the fingerprints now, since a compiled update is seen only after it has run."""
        self._probe.events.backward.remove(self._look_early)
        self._at_backward = fingerprints(list(self._models.records.values()))

    def look(self, record: OptimizerRecord, is_late: bool = False) -> None:
        model = record.model
        assert model is not None
        if model in self._looks:
            return
        in_loop = any(loop.is_running() for loop in record.loops)
        if not in_loop:  # a loop over folds or trials is not one of epochs
            model.update_stack = [(f.f_code.co_filename, f.f_lineno) for f in user_frames()]
        records = list(self._models.records.values())
        early = self._at_backward
        self._at_backward = ()
        if not is_late:
            own = [each for each in records if each.model is model or _may_join(each, record)]
            early = fingerprints(own) if self._allowance.take() else ()
        self._models.announce(model, early)
        parameters = parameters_of(record.optimizer()) if early and not is_late else []
        self._looks[model] = FirstUpdate(
            None,
            model.number,
            shapes_of(record.optimizer()),
            fingerprints=self._with_restored(early),
            optimizer_loaded=record.is_loaded,
            loaded_from=record.loaded_from or self._last_read,
            beside_earlier=any(each.model not in (None, model) for each in records),
            in_loop=in_loop,
            loop_start=self._loop_start(model.update_stack),
            weights=weights_digest(parameters),
            has_saved_weights=self._loaded.has_all(parameters),
            is_next_stage=model.is_next_stage,
        )

    def _loop_start(self, stack: list[Line]) -> LoopStart | None:
        if not self._probe.orders.resume:
            return None
        from .script.start_epoch import loop_start

        return loop_start(stack, self._probe.option_names)

    def report(self, record: OptimizerRecord, batches: int) -> None:
        """Reports the update, and waits for any check: a job that fails it must not save."""
        probe = self._probe
        self.look(record, is_late=True)
        assert record.model is not None
        update = self._looks.pop(record.model)
        is_first = not probe.updates
        has_read = update.loaded_from is not None and update.optimizer_loaded
        waits = (probe.orders.prove or has_read) and (is_first or update.fingerprints)
        request = probe.link.new_id() if waits else None
        probe.link.send(update._replace(id=request, batches=batches, setup=probe.setup()))
        if is_first:
            probe.events.first_update.fire()
        reply = None if request is None else probe.link.wait_for_reply(request)
        if probe.orders.prove:
            probe.events.replay_begins.fire(record.model, reply)


def _may_join(other: OptimizerRecord, first: OptimizerRecord) -> bool:
    """Tells whether another optimizer may belong to the first one's model.

    One that was loaded, unlike the first, is left from a fold that was resumed at its end.
    """
    return other.model is None and (first.is_loaded or not other.is_loaded)
