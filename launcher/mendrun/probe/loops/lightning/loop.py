"""Writes a Lightning checkpoint of a finished step, from a trainer that may have gone on."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterator
from typing import Any

from ... import capabilities as can
from ...rescue.host_state import Replaced
from ...rescue.kept_states import as_texts
from ..settings import numbers_in
from ..training_loop import FollowedLoop, SaveRequest, StepEnd, WrittenSave, own_objects
from .resume import METRICS_KEY, RANDOM_KEY, LightningResume, close_batch, epoch_means

_EXITING_HANDLERS = ("_sigterm_notifier_fn", "_sigterm_handler_fn")
_MEMBERS = {
    "Trainer": (
        "fit_loop", "_accelerator_connector", "_logger_connector", "should_stop", "callbacks",
        "datamodule", "gradient_clip_val", "accumulate_grad_batches",
    ),
    "_AcceleratorConnector": ("strategy",),
    "Strategy": ("_model", "_optimizers", "lr_scheduler_configs", "_precision_plugin"),
    "_LoggerConnector": ("_callback_metrics",),
    "_FitLoop": ("epoch_loop", "epoch_progress", "_combined_loader"),
    "_TrainingEpochLoop": (
        "batch_progress", "scheduler_progress", "_batches_that_stepped", "val_loop",
        "automatic_optimization", "manual_optimization",
    ),
    "_EvaluationLoop": ("batch_progress",),
    "_AutomaticOptimization": ("optim_progress",),
    "_ManualOptimization": ("optim_step_progress",),
    "CombinedLoader": ("_flattened",),
    "ProgressBar": (),
}  # fmt: skip
# Members and classes whose state its checkpoints have.
_KEPT = {
    "_accelerator_connector", "_logger_connector", "should_stop", "epoch_loop", "epoch_progress",
    "ModelCheckpoint", "EarlyStopping", "LearningRateMonitor",
}  # fmt: skip
_RESTART_FLAGS = {"_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint"}


class LightningLoop(FollowedLoop):
    """A call of `Trainer.fit`. Its position is a copy of each of its progress counters."""

    name = "Lightning's Trainer"
    resume_parameter = "ckpt_path"
    snapshots_capability = can.LIGHTNING_SNAPSHOTS
    members = _MEMBERS
    kept = _KEPT

    def __init__(self, trainer: Any, resume: LightningResume | None, module: Any = None) -> None:
        """`module` is for a trainer that has not been given it yet."""
        super().__init__(trainer)
        self._module = module
        self._resume = resume
        self._progress = dict(_progress_of(trainer.fit_loop))
        self._parts = [part for each in self._progress.values() for part in _parts_of(each)]
        self._batches = trainer.fit_loop.epoch_loop.batch_progress.total
        self.arrived()

    def arrived(self) -> None:
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        self._batches_before_resume = progress.current.processed

    def methods_with_loops(self) -> list[tuple[Any, int]]:
        fit_loop = self.trainer.fit_loop
        return [(type(each).run, 1) for each in (fit_loop, fit_loop.epoch_loop)]

    def roots(self) -> dict[str, Any]:
        module = self.trainer.lightning_module if self._module is None else self._module
        return {"model": getattr(module, "_orig_mod", module), "trainer": self.trainer}

    @property
    def has_stateful_loader(self) -> bool:  # type: ignore[override]
        fit_loop = self.trainer.fit_loop
        loader = fit_loop._combined_loader
        return bool(
            fit_loop._combined_loader_states_to_load
            or (loader is not None and loader._state_dicts())
        )

    def rewind(self) -> None:
        self._resume = None
        for counters in self._parts:
            vars(counters).update(
                {k: type(v)() for k, v in vars(counters).items() if isinstance(v, int)}
            )
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = 0
        for loop in _loops_in(self.trainer.fit_loop):
            vars(loop).update(dict.fromkeys(vars(loop).keys() & _RESTART_FLAGS, False))

    @property
    def model(self) -> Any:
        return self.trainer.strategy.model

    @property
    def optimizers(self) -> list[Any]:
        return list(self.trainer.optimizers)

    @property
    def folder(self) -> str:
        trainer = self.trainer
        folder = str(
            getattr(trainer.checkpoint_callback, "dirpath", "") or trainer.default_root_dir
        )
        return "." if "://" in folder else folder

    @property
    def step(self) -> int:
        return int(self.trainer.global_step)

    @property
    def is_stopping(self) -> bool:
        return bool(self.trainer.should_stop and self.trainer.fit_loop._can_stop_early)

    def stop(self, has_begun: bool) -> None:
        # An epoch that has run out ends by itself, with its validation and its callbacks.
        if not (has_begun and self.trainer.fit_loop.epoch_loop._is_training_done):
            self.trainer.should_stop = True

    def objects(self) -> dict[str, Any]:
        trainer = self.trainer
        candidates = [*trainer.callbacks, trainer.lightning_module] if trainer else []
        return own_objects(candidates, ("lightning.", "pytorch_lightning."))

    def _trainer_settings(self, trainer: Any) -> dict[str, str]:
        names = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")
        return numbers_in({name: vars(trainer).get(name) for name in names}, "trainer")

    def lost_by_resume(self) -> str:
        """Names a monitored mean that the resume has cut short.

        No checkpoint of Lightning's holds the running means of an epoch.
        """
        trainer = self.trainer
        if trainer is None or self._batches_before_resume in (0, trainer.num_training_batches):
            return ""
        users = [*trainer.lr_scheduler_configs, *trainer.callbacks]
        monitored = {getattr(each, "monitor", None) for each in users}
        name = next((name for name in epoch_means(trainer) if name in monitored), "")
        return name and f"this epoch's mean of `{name}` lacks the steps before the resume"

    def host_objects(self) -> list[Any]:
        trainer = self.trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        own = [*trainer.callbacks, trainer.lightning_module, trainer.datamodule]
        found = [*schedulers, *self._parts, trainer._logger_connector, *own]
        return [each for each in found if each is not None]

    def position(self) -> tuple[int, int, list[dict[str, Any]]]:
        stepped = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        return self._batches.processed, stepped, [vars(part).copy() for part in self._parts]

    def has_counted_step(self, since: Any) -> bool:
        loop = self.trainer.fit_loop.epoch_loop
        schedulers = loop.scheduler_progress.total
        is_counted = self._batches.processed == self._batches.ready > since[0]
        return bool(is_counted and schedulers.ready == schedulers.completed)

    def _leaves_out(self, end: StepEnd) -> str:
        """Names the work that a resume will not do. A validation that has begun is begun again."""
        if self._is_in_epoch_end:
            return "the work at the epoch's end"
        trainer = self.trainer
        is_open = self._batches.completed < self._batches.processed
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.processed
        is_due = trainer.enable_validation and not batches % trainer.val_check_batch
        return "the validation" if is_open and is_due and not end.is_over else ""

    @property
    def _is_in_epoch_end(self) -> bool:
        epochs = self.trainer.fit_loop.epoch_progress.total
        return bool(epochs.completed < epochs.processed)

    def only_exits_on(self, handler: Any) -> bool:
        names = {getattr(each, "__name__", "") for each in getattr(handler, "signal_handlers", [0])}
        saves = any(
            getattr(each, "save_on_exception", type(each).__name__ == "OnExceptionCheckpoint")
            for each in self.trainer.callbacks
        )
        return names.issubset(_EXITING_HANDLERS) and not saves

    def restore(self, checkpoint: str | None, has_ended: bool) -> None:
        """Works without a `checkpoint` too, for a rescue that the script has loaded by itself."""
        if self._resume:
            self._resume.restore(self.trainer)

    def write(self, request: SaveRequest) -> WrittenSave:
        trainer = self.trainer
        is_alone = request.random_by_rank is not None
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        self._put_back(checkpoint, request.end.position)
        states = request.random_by_rank or self._from_all_ranks(request.own_random())
        checkpoint[RANDOM_KEY] = list(map(as_texts, states))
        metrics = trainer._logger_connector._callback_metrics.items()
        # Those that a later step has replaced are logged again when that step is.
        checkpoint[METRICS_KEY] = {k: v for k, v in metrics if not isinstance(v, Replaced)}
        name = f"epoch={checkpoint['epoch']}-step={checkpoint['global_step']}.ckpt"
        if not (is_alone or self.is_replicated()):
            trainer.strategy.save_checkpoint(checkpoint, os.path.join(request.folder, name))
        elif is_alone or self.rank == 0:  # Lightning's own writer first copies it all to memory
            sys.modules["torch"].save(checkpoint, os.path.join(request.folder, name))
        return WrittenSave(name, self._leaves_out(request.end))

    def _from_all_ranks(self, own: Any) -> list[Any]:
        gathered = [own] * self.world_size
        if self.world_size > 1:
            sys.modules["torch.distributed"].all_gather_object(gathered, own)
        return gathered

    def _put_back(self, checkpoint: dict[str, Any], position: Any) -> None:
        """Writes that position into the checkpoint, since the live counters may have gone on."""
        loops = checkpoint["loops"]["fit_loop"]
        saved = iter(position[2])
        for key, progress in copy.deepcopy(self._progress).items():
            for part, counters in zip(_parts_of(progress), saved):  # noqa: B905
                vars(part).update({k: v for k, v in counters.items() if isinstance(v, int)})
            loops[key] = progress.state_dict()
        loops["epoch_loop.state_dict"]["_batches_that_stepped"] = position[1]
        close_batch(loops)
        # An epoch that is over is written as Lightning's own save at its end would have it.
        for epochs in loops["epoch_progress"].values():
            epochs["processed"] = (
                epochs["started"] if self._is_in_epoch_end else epochs["processed"]
            )
            is_over = epochs["processed"] == epochs["ready"]
            epochs["completed"] = epochs["processed"] - 1 if is_over else epochs["completed"]
        checkpoint["epoch"] = loops["epoch_progress"]["current"]["completed"]


def _progress_of(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Gives the loop's counters, under the keys that a checkpoint has for them."""
    for name, value in vars(loop).items():
        if _is_loop(value):
            yield from _progress_of(value, f"{prefix}{name}.")
        elif hasattr(value, "__dataclass_fields__") and hasattr(value, "state_dict"):
            yield prefix + name, value


def _loops_in(loop: Any) -> Iterator[Any]:
    yield loop
    for value in vars(loop).values():
        if _is_loop(value):
            yield from _loops_in(value)


def _is_loop(value: Any) -> bool:
    return hasattr(value, "on_save_checkpoint") and hasattr(value, "restarting")


def _parts_of(progress: Any) -> list[Any]:
    inner = [each for each in vars(progress).values() if hasattr(each, "__dataclass_fields__")]
    return [progress, *(part for each in inner for part in _parts_of(each))]
