"""Hands Lightning's Trainer its resume point, and tells the driver of its steps.

The code for saving and restoring is imported only by a job that trains with Lightning.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ... import patch_table as table
from ...context import Probe
from ...hooks import Call
from ...options.framework_settings import expose
from ...training.models import Models
from ...training.trail import TrailRecorder
from ..driver import LoopDriver
from ..snapshots.start import Snapshots
from .best_checkpoints import BestCheckpoints

if TYPE_CHECKING:
    from .resume import LightningResume

_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val")


class LightningHooks:
    """Hooks Fabric, Trainer and the loop over an epoch's batches."""

    def __init__(
        self, probe: Probe, models: Models, trail: TrailRecorder, snapshots: Snapshots
    ) -> None:
        self._probe = probe
        self._driver = LoopDriver(probe, models, trail, "ckpt_path", snapshots)
        self._best = BestCheckpoints(probe)
        self._is_stage_due = False
        self._resume: LightningResume | None = None
        expose(probe, table.NEW_FABRIC, "Fabric", "precision")
        expose(probe, table.NEW_LIGHTNING_TRAINER, "Trainer", "precision")
        self._hook_loop()

    def _hook_loop(self) -> None:
        driver = self._driver
        wrap = self._probe.patcher.wrap
        wrap(table.LIGHTNING_FIT, before=self._fit)
        wrap(table.LIGHTNING_RESTORE_LOOPS, before=self._restoring)
        wrap(table.LIGHTNING_STAGE, before=self._running_stage)
        wrap(table.LIGHTNING_RUN, self._begin, driver.returned, failed=driver.raised)
        wrap(table.LIGHTNING_RUN_START, after=lambda *_: driver.restore())
        wrap(table.LIGHTNING_ITERATE, before=self._iterating)
        wrap(table.LIGHTNING_DRAW, before=lambda call: self._drawing(call.args[0]))
        wrap(table.LIGHTNING_EPOCH_START, after=self._epoch_began)
        wrap(table.LIGHTNING_BATCH_START, before=self._batch_begins)
        wrap(table.LIGHTNING_AFTER_CLOSURE, before=driver.before_update)
        wrap(table.LIGHTNING_BATCH_END, self._ending, self._batch_ended)
        wrap(table.LIGHTNING_EPOCH_END, self._epoch_ending, self._epoch_ended)
        wrap(table.LIGHTNING_SAVE, before=self._saving)
        wrap(table.LIGHTNING_RESTORE_HANDLERS, before=self._restoring_handlers)
        # Where rank 0 has started the others, it kills them and itself once one has died.
        wrap(table.KILL_RANKS, before=driver.wait_for_rescue)

    def _fit(self, call: Call) -> None:
        from .loop import LightningLoop

        trainer = call.args[0]
        model = call.get("model")
        self._resume = None  # the last one may have had no epoch left
        settings = {name: getattr(trainer, name, None) for name in _SETTINGS}
        settings.update(vars(model).get("_hparams") or {})
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        self._best.note_fit(trainer, self._driver.called(call, model, settings, str(folder)))
        self._driver.prepare(LightningLoop(trainer, None, model), call)

    def _running_stage(self, call: Call) -> None:
        from .loop import LightningLoop

        self._is_stage_due = call.args[0].state.fn == "fit"
        if self._is_stage_due:
            loop = LightningLoop(call.args[0], None)
            loop.is_check_due = bool(call.args[0].num_sanity_val_steps)
            self._driver.after_load(loop)

    def _begin(self, call: Call) -> None:
        """Tells the driver of the loop.

        A search for the learning rate or the batch size runs this loop too, by itself.
        """
        from .loop import LightningLoop

        fit_loop = call.args[0]
        is_training = self._is_stage_due
        self._is_stage_due = False
        self._driver.begin(LightningLoop(fit_loop.trainer, self._resume) if is_training else None)
        if self._driver.follows_snapshot:
            self._resume = None
        if is_training and self._resume:
            self._resume.before_loop(fit_loop)

    def _restoring_handlers(self, call: Call) -> None:
        """Keeps signals put off after an exception, since SIGTERM would cut the rescue short."""
        if self._driver.rescuer:
            self._driver.rescuer.signals.postpone(call.args[0]._original_handlers)

    def _batch_begins(self, call: Call) -> None:
        self._driver.note_batch(call.args[1])

    def _ending(self, call: Call) -> None:
        if self._resume:
            self._resume.before_batch_end(call.args[0])

    def _batch_ended(self, call: Call, _: None) -> None:
        self._driver.after_step(call.args[0].trainer)

    def _epoch_ending(self, call: Call) -> None:
        if self._resume:
            self._resume.before_epoch_end(call.args[0])
        # A rescue cannot go back into an epoch once the next one's batches are drawn.
        if self._driver.rescuer:
            self._driver.rescuer.boundary.wait_for_queued_update()

    def _epoch_ended(self, call: Call, _: None) -> None:
        self._driver.after_step(call.args[0].trainer, is_epoch_end=True)

    def _iterating(self, call: Call) -> None:
        if self._driver.rescuer and self._is_for_training(call.args[0]):
            self._driver.forget_draws(call.args[0])
            self._driver.rescuer.random.keep_at_iterator()
            if self._resume:
                self._resume.before_iterator(call.args[0])

    def _drawing(self, fetcher: Any) -> None:
        if self._is_for_training(fetcher):
            self._driver.count_draws(fetcher, 1)

    def _is_for_training(self, fetcher: Any) -> bool:
        trainer = self._driver.rescuer and self._driver.rescuer.loop.trainer
        return bool(trainer and fetcher is trainer.fit_loop._data_fetcher)

    def _epoch_began(self, call: Call, _: None) -> None:
        if self._resume and self._resume.random:
            self._resume.go_to_saved_batch(call.args[0], call.args[1], self._note_first_batch)
        else:
            self._note_first_batch()

    def _saving(self, call: Call) -> None:
        """Keeps this rank's random state beside the run's record, since Lightning saves none."""
        trainer = call.args[0]
        rescuer = self._driver.rescuer
        if rescuer and rescuer.loop.trainer is trainer:
            from ...rescue.kept_states import keep_states

            self._driver.note_save()
            counters = trainer.fit_loop.state_dict()
            with self._probe.own_writes():
                keep_states(self._states_file(trainer, counters), rescuer.random_states_now())

    def _states_file(self, trainer: Any, counters: dict[str, Any]) -> str:
        """Names the file with the random states for one save.

        The counters tell a save at a batch's end from one at the epoch's, of the same step.
        """
        batches = counters["epoch_loop.batch_progress"]["total"]
        epochs = counters["epoch_progress"]["total"]["processed"]
        name = f"{self._driver.training.training}-{batches['processed']}-{epochs}"
        return os.path.join(self._probe.orders.random_states, str(trainer.global_rank), name)

    def _restoring(self, call: Call) -> None:
        checkpoint = call.args[0]._loaded_checkpoint
        trainer = call.args[0].trainer
        counters = checkpoint.get("loops", {}).get("fit_loop")
        if trainer.state.fn != "fit" or not counters:
            return
        from .resume import LightningResume

        is_ours = self._probe.orders.resume and self._driver.training.resumes
        states_file = self._states_file(trainer, counters) if is_ours else None
        self._resume = self._resume or LightningResume()
        self._resume.read(checkpoint, trainer, states_file)

    def _note_first_batch(self) -> None:
        if self._driver.rescuer:
            self._driver.rescuer.random.keep_at_first_batch()
