"""Composer's Trainer: its rescue saves, and the resume from one."""

from __future__ import annotations

import os
import sys
from typing import Any

from ... import patch_table as table
from ...context import Probe
from ...hooks import Call
from ...training.models import Models
from ...training.trail import TrailRecorder
from ..driver import LoopDriver
from ..training_loop import TrainingLoop, own_objects

_FILE_NAME = "ep{epoch}-ba{batch}-rank{rank}.pt"
_SETTINGS = ("device_train_microbatch_size", "scale_schedule_ratio", "train_subset_num_batches")
# autoresume would beat load_path, and without save_overwrite it refuses newer checkpoints.
_FULL_RESUME = {
    "autoresume": False,
    "load_ignore_keys": None,
    "load_object_store": None,
    "load_weights_only": False,
    "save_overwrite": True,
}


class ComposerHooks:
    """Hooks Composer's Trainer."""

    def __init__(self, probe: Probe, models: Models, trail: TrailRecorder) -> None:
        self._probe = probe
        self._loop = LoopDriver(probe, models, trail, "load_path")
        self._is_resumable = False  # only a trainer's first fit is, since it loads as it is made
        driver = self._loop
        wrap = probe.patcher.wrap
        wrap(table.NEW_COMPOSER_TRAINER, before=self._constructing)
        wrap(table.COMPOSER_FIT, before=self._fitting)
        wrap(table.COMPOSER_LOOP, self._begin, driver.returned, failed=driver.raised)
        wrap(table.COMPOSER_BATCH, before=lambda call: driver.note_batch(call.args[0].state.batch))
        wrap(table.COMPOSER_PASSES, after=driver.before_update)
        wrap(table.COMPOSER_EVALUATE, after=self._evaluated)

    def _constructing(self, call: Call) -> None:
        is_for_evaluation = call.get("eval_dataloader") and call.get("train_dataloader") is None
        self._is_resumable |= not is_for_evaluation
        folder = str(call.get("save_folder") or ".").partition("{")[0]
        settings = {name: call.get(name) for name in _SETTINGS}
        if not is_for_evaluation and self._loop.called(call, call.get("model"), settings, folder):
            call.kwargs.update(_FULL_RESUME)

    def _fitting(self, call: Call) -> None:
        """A `duration` counts from where a trainer is, so a resumed one would train for longer."""
        self._is_resumable &= not (call.get("duration") or call.get("reset_time"))

    def _begin(self, call: Call) -> None:
        is_resumable, self._is_resumable = self._is_resumable, False
        self._loop.begin(ComposerLoop(call.args[0]) if is_resumable else None)
        self._loop.stop_if_ended()

    def _evaluated(self, call: Call, _: None) -> None:
        self._loop.after_step(call.args[0], is_epoch_end=call.args[1].value == "epoch_end")


class ComposerLoop(TrainingLoop):
    """A call of `Trainer.fit`."""

    name, resume_parameter = "Composer's Trainer", "load_path"

    @property
    def model(self) -> Any:
        return self.trainer.state.model

    @property
    def optimizers(self) -> list[Any]:
        return list(self.trainer.state.optimizers)

    @property
    def folder(self) -> str:
        saver = self.trainer._checkpoint_saver
        return "." if saver is None or saver.remote_uploader else self._filled_in(saver.folder)

    def _filled_in(self, name: str) -> str:
        state, fill = (
            self.trainer.state,
            sys.modules["composer.utils"].format_name_with_dist_and_time,
        )
        return str(fill(str(name).replace("{rank}", "0"), state.run_name, state.timestamp))

    @property
    def step(self) -> int:
        return self.position()

    @property
    def is_stopping(self) -> bool:
        state = self.trainer.state
        return state.max_duration is not None and bool(state.timestamp >= state.max_duration)

    def stop(self, has_begun: bool) -> None:
        if not self.is_stopping:
            self.trainer.state.stop_training()

    def objects(self) -> dict[str, Any]:
        return own_objects(self.trainer.state.callbacks if self.trainer else (), ("composer.",))

    def position(self) -> int:
        return int(self.trainer.state.timestamp.batch.value)

    def has_counted_step(self, since: int) -> bool:
        return self.position() > since

    def leaves_out(self, end: Any) -> str:
        return "" if end.is_over or not self.trainer.state.evaluators else "any evaluation"

    def only_exits_on(self, handler: Any) -> bool:
        return handler is getattr(sys.modules["composer.core.engine"], "sigterm_handler", self)

    def is_replicated(self) -> bool:
        return not self.trainer.state.fsdp_enabled and super().is_replicated()

    def write(self, folder: str, position: int, random: Any) -> str:
        from composer.utils import checkpoint, reproducibility

        state, saver = self.trainer.state, self.trainer._checkpoint_saver
        if state.fsdp_sharded_state_dict_enabled:
            file = checkpoint.get_save_filename(state, os.path.join(folder, _FILE_NAME))
            checkpoint._save_checkpoint(state, file)
            return os.path.relpath(os.path.dirname(file), folder)
        given = os.path.basename(saver.filename.filename) if saver else ""
        name = self._filled_in(given if given.endswith(".pt") else _FILE_NAME)  # never compressed
        rng = [_rng(slots[0]) for slots in random] if random else reproducibility.get_rng_state()
        content = {"state": state.state_dict(), "rng": rng}
        if random or self.rank == 0:
            checkpoint._write_checkpoint_file(content, os.path.join(folder, name))
        return name


def _rng(state: Any) -> dict[str, Any]:
    cpu, cuda = state.tensors()
    rng = {"python": state.python, "numpy": state.numpy_state(), "torch": cpu}
    return rng if cuda is None else {**rng, "cuda": cuda}
