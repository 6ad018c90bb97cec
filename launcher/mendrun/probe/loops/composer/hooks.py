"""Hands Composer's Trainer its resume point, and tells the driver of its steps."""

from __future__ import annotations

from ... import patch_table as table
from ...context import Probe
from ...hooks import Call
from ...training.models import Models
from ...training.trail import TrailRecorder
from ..driver import LoopDriver
from ..snapshots.start import Snapshots
from .loop import ComposerLoop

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

    def __init__(
        self, probe: Probe, models: Models, trail: TrailRecorder, snapshots: Snapshots
    ) -> None:
        self._probe = probe
        self._driver = LoopDriver(probe, models, trail, "load_path", snapshots)
        self._is_resumable = False  # only a trainer's first fit is, since it loads as it is made
        driver = self._driver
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
        if not is_for_evaluation and self._driver.called(call, call.get("model"), settings, folder):
            call.kwargs.update(_FULL_RESUME)

    def _fitting(self, call: Call) -> None:
        """Rules out a resume of a `fit` with a `duration` of its own.

        A `duration` counts from where a trainer is, so a resumed one would train for longer.
        """
        self._is_resumable &= not (call.get("duration") or call.get("reset_time"))

    def _begin(self, call: Call) -> None:
        is_resumable = self._is_resumable
        self._is_resumable = False
        self._driver.begin(ComposerLoop(call.args[0]) if is_resumable else None)
        self._driver.restore()

    def _evaluated(self, call: Call, _: None) -> None:
        self._driver.after_step(call.args[0], is_epoch_end=call.args[1].value == "epoch_end")
