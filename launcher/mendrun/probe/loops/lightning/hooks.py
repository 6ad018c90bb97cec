"""Lightning, under both of its package names: its precision and its resume."""

from __future__ import annotations

import math
import os
import sys
from itertools import islice
from typing import Any

from ... import patch_table as table
from ...context import Probe
from ...hooks import Call
from ...options.framework_settings import expose
from ...rescue.kept_states import from_texts, keep_states, kept_states
from ...training.models import Models
from ...training.trail import TrailRecorder
from ..driver import LoopDriver
from ..training_loop import AT_FIRST_BATCH, AT_ITERATOR
from .best_checkpoints import BestCheckpoints
from .loop import METRICS_KEY, RANDOM_KEY, LightningLoop, close_batch, has_plateau_metrics

_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val")


class LightningHooks:
    """Hooks Fabric, Trainer and the loop over an epoch's batches."""

    def __init__(self, probe: Probe, models: Models, trail: TrailRecorder) -> None:
        self._probe = probe
        self._loop = LoopDriver(probe, models, trail, "ckpt_path")
        self._best = BestCheckpoints(probe)
        self._is_stage_due = self._is_batch_open = False
        self._is_epoch_resumed = False
        self._metrics: dict[str, Any] = {}
        self._generators: list[tuple[Any, Any]] = []  # the loaders' own, with their loaded states
        self._loaded: dict[int, Any] = {}  # this rank's random states, until they are in force
        expose(probe, table.NEW_FABRIC, "Fabric", "precision")
        expose(probe, table.NEW_LIGHTNING_TRAINER, "Trainer", "precision")
        self._hook_loop()

    def _hook_loop(self) -> None:
        driver = self._loop
        wrap = self._probe.patcher.wrap
        wrap(table.LIGHTNING_FIT, before=self._fit)
        wrap(table.LIGHTNING_RESTORE_LOOPS, before=self._restoring)
        wrap(table.LIGHTNING_STAGE, before=self._running_stage)
        wrap(table.LIGHTNING_RUN, self._begin, driver.returned, failed=driver.raised)
        wrap(table.LIGHTNING_RUN_START, after=self._training_began)
        wrap(table.LIGHTNING_ITERATE, before=self._iterating)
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
        trainer, model = call.args[0], call.get("model")
        self._loaded, self._is_batch_open = {}, False  # the last one may have had no epoch left
        settings = {name: getattr(trainer, name, None) for name in _SETTINGS}
        settings.update(vars(model).get("_hparams") or {})
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        self._best.note_fit(trainer, self._loop.called(call, model, settings, str(folder)))

    def _running_stage(self, call: Call) -> None:
        self._is_stage_due = call.args[0].state.fn == "fit"

    def _begin(self, call: Call) -> None:
        """A search for the learning rate or the batch size runs this loop too, by itself."""
        is_training, self._is_stage_due = self._is_stage_due, False
        loop = LightningLoop(call.args[0].trainer) if is_training else None
        self._loop.begin(loop)
        epochs = call.args[0].epoch_progress.current
        if loop and self._loaded and epochs.processed == epochs.ready:
            # With max_steps, Lightning would end that epoch a second time, and count it twice.
            _end_restart(call.args[0])

    def _restoring_handlers(self, call: Call) -> None:
        """After an exception too, when the launcher's SIGTERM would cut the rescue short."""
        if self._loop.rescuer:
            self._loop.rescuer.signals.postpone(call.args[0]._original_handlers)

    def _batch_begins(self, call: Call) -> None:
        self._loop.note_batch(call.args[1])

    def _ending(self, call: Call) -> None:
        """Lightning would skip the validation that was still to follow its own save."""
        is_open, self._is_batch_open, loop = self._is_batch_open, False, call.args[0]
        if is_open and getattr(loop, "_skip_next_val", False):
            loop._skip_next_val = loop.val_loop.restarting = False

    def _batch_ended(self, call: Call, _: None) -> None:
        self._loop.after_step(call.args[0].trainer)

    def _epoch_ending(self, call: Call) -> None:
        """A rescue cannot go back into an epoch once the next one's batches are drawn."""
        is_resumed, self._is_epoch_resumed = self._is_epoch_resumed, False
        if is_resumed and has_plateau_metrics(call.args[0].trainer):
            _end_restart(call.args[0])  # or Lightning would not step its ReduceLROnPlateau
        if self._loop.rescuer:
            self._loop.rescuer.boundary.wait_for_queued_update()

    def _epoch_ended(self, call: Call, _: None) -> None:
        self._loop.after_step(call.args[0].trainer, is_epoch_end=True)

    # The order of an epoch's batches depends on the random state at two moments.

    def _iterating(self, call: Call) -> None:
        rescuer = self._loop.rescuer
        trainer = rescuer and rescuer.loop.trainer
        if rescuer and trainer and call.args[0] is trainer.fit_loop._data_fetcher:
            rescuer.random.keep(0, AT_ITERATOR)
            if self._loaded:  # a resume makes one iterator more than the run would have
                self._generators = [(g, g.get_state()) for g in _generators_of(call.args[0])]

    def _epoch_began(self, call: Call, _: None) -> None:
        self._is_epoch_resumed = bool(self._loaded)
        if self._loaded:
            self._go_to_saved_batch(call.args[0], call.args[1])
        else:
            self._note_first_batch()

    def _saving(self, call: Call) -> None:
        """Lightning saves no random state, so each rank keeps its own beside the run's record."""
        trainer, rescuer = call.args[0], self._loop.rescuer
        if rescuer and rescuer.loop.trainer is trainer:
            counters = trainer.fit_loop.state_dict()
            with self._probe.own_writes():
                keep_states(self._states_file(trainer, counters), rescuer.random_states_now())

    def _states_file(self, trainer: Any, counters: dict[str, Any]) -> str:
        """The counters tell a save at a batch's end from one at the epoch's, of the same step."""
        batches = counters["epoch_loop.batch_progress"]["total"]
        epochs = counters["epoch_progress"]["total"]["processed"]
        name = f"{self._loop.training.training}-{batches['processed']}-{epochs}"
        return os.path.join(self._probe.orders.random_states, str(trainer.global_rank), name)

    def _restoring(self, call: Call) -> None:
        checkpoint, trainer = call.args[0]._loaded_checkpoint, call.args[0].trainer
        ranks, counters = (
            checkpoint.get(RANDOM_KEY, ()),
            checkpoint.get("loops", {}).get("fit_loop"),
        )
        if trainer.state.fn != "fit" or not counters:
            return
        self._metrics = checkpoint.get(METRICS_KEY, {})
        if len(ranks) == trainer.world_size:
            self._loaded = from_texts(ranks[trainer.global_rank])
        elif self._probe.orders.resume and self._loop.training.resumes:
            self._loaded = kept_states(self._states_file(trainer, counters))
            self._is_batch_open = close_batch(counters)

    def _training_began(self, call: Call, _: None) -> None:
        if self._loaded:  # the next epoch's first hooks may draw, and so may what follows the last
            self._loaded[0].restore()
        metrics, self._metrics = self._metrics, {}
        for name, value in metrics.items():
            call.args[0].trainer.callback_metrics.setdefault(name, value)
        self._loop.stop_if_ended()

    def _go_to_saved_batch(self, epoch_loop: Any, fetcher: Any) -> None:
        """By itself, Lightning would fill the rest of the epoch with its first batches again."""
        states, self._loaded = self._loaded, {}
        progress, loaders = epoch_loop.batch_progress, fetcher.combined_loader
        done = progress.current.ready
        is_plain = not loaders._state_dicts() and hasattr(fetcher, "prefetch_batches")
        is_over = progress.is_last_batch or done >= (fetcher.length or math.inf)
        generators, self._generators = self._generators, []
        for generator, state in generators if is_plain and (is_over or not done) else ():
            generator.set_state(state)
        if is_plain and not done:  # a new epoch, whose iterator was made before the state was back
            iter(fetcher)
            self._note_first_batch()
            return
        if is_plain and not is_over and AT_FIRST_BATCH in states:
            if AT_ITERATOR in states:  # or else the script had it made before the loop began
                states[AT_ITERATOR].restore()
                iter(fetcher)
            else:
                fetcher.fetched -= done
            states[AT_FIRST_BATCH].restore()
            self._note_first_batch()
            for _ in islice(iter(fetcher.__next__, None), done):
                pass
        states[0].restore()

    def _note_first_batch(self) -> None:
        if self._loop.rescuer:
            self._loop.rescuer.random.keep(0, AT_FIRST_BATCH)


def _generators_of(fetcher: Any) -> list[Any]:
    """Those that its loaders, or their data sets, have for themselves."""
    loaders = fetcher.combined_loader.flattened
    owners = [*loaders, *(getattr(each, "dataset", None) for each in loaders)]
    members = (value for each in owners for value in getattr(each, "__dict__", {}).values())
    return [value for value in members if type(value) is sys.modules["torch"].Generator]


def _end_restart(loop: Any) -> None:
    """Past the fit loop's own setter, which would overrule it."""
    kind = type(loop)
    super(kind, kind).restarting.fset(loop, False)
