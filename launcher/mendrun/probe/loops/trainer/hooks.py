"""Hands Trainer its settings and its resume point, and tells the driver of its steps."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from ... import capabilities as can
from ... import patch_table as table
from ...context import Probe
from ...frames import outwards
from ...hooks import Call, Hook
from ...options.framework_settings import edited, flatten, report_settings
from ...protocol import SavingCallback
from ...training.models import Models
from ...training.trail import TrailRecorder
from ..driver import LoopDriver
from ..snapshots.start import Snapshots
from .loop import TrainerLoop, no_batches

TRAINER_SETTINGS = (
    "fp16",
    "bf16",
    "fp16_full_eval",
    "bf16_full_eval",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "dataloader_num_workers",
    "output_dir",
    "deepspeed",
)
# Arguments that differ between ranks, nodes or launches of one training, or change no weight.
_NOT_TRAINING = re.compile(
    r"^_|rank|log|tqdm|report|hub|resume|overwrite|^save_|^dataloader_|^ddp_|^seed$|timeout|^do_"
)


class TrainerHooks:
    """Hooks TrainingArguments and Trainer."""

    def __init__(
        self, probe: Probe, models: Models, trail: TrailRecorder, snapshots: Snapshots
    ) -> None:
        self.probe = probe
        self.driver = LoopDriver(probe, models, trail, "resume_from_checkpoint", snapshots)
        self.is_resume_prepared = False
        self.is_trial = False
        self.starting: Any = None  # the trainer whose loop is about to begin
        self.saved_in = ""  # the checkpoint that `on_save` callbacks are told of
        self.hooked_classes: set[type] = set()
        wrap = probe.patcher.wrap
        wrap(table.TRAINING_ARGUMENTS, before=self.training_arguments)
        wrap(table.TRAINER_TRAIN, self.train, self.returned, failed=self.raised)
        wrap(table.TRAINER_BEGIN, self.after_load, self.begin_loop)
        wrap(table.TRAINER_ON_SAVE, self.before_on_save, self.after_on_save)
        wrap(table.TRAINER_BATCHES, self.before_batches, self.note_batches)
        wrap(table.TRAINER_LOAD_SCALER, before=self.skip_saved_scaler)
        wrap(table.TRAINER_LOAD_STATE, after=self.forget_saved_batch_size)

    def training_arguments(self, call: Call) -> None:
        arguments = call.args[0]
        values = {name: getattr(arguments, name, None) for name in TRAINER_SETTINGS}
        for name, value in report_settings(self.probe, "TrainingArguments", values).items():
            setattr(arguments, name, value)
        if isinstance(arguments.deepspeed, dict):
            # Trainer compares this with its own arguments before DeepSpeed sees it.
            flat = flatten(arguments.deepspeed)
            explicit = {key: value for key, value in flat.items() if value != "auto"}
            edits = report_settings(self.probe, "DeepSpeed", explicit)
            arguments.deepspeed = edited(arguments.deepspeed, edits)

    def train(self, call: Call) -> None:
        trainer = call.args[0]
        settings = {k: v for k, v in vars(trainer.args).items() if not _NOT_TRAINING.search(k)}
        self.driver.called(call, trainer.model, settings, str(trainer.args.output_dir))
        self.driver.prepare(TrainerLoop(trainer, self.probe), call)
        self.starting = trainer
        self.is_trial = call.get("trial") is not None
        if self.probe.orders.resume and not self.is_resume_prepared:
            self.is_resume_prepared = True
            self.probe.patcher.wrap(table.RESTORE_LOCATION, before=plain_cpu)
            self.probe.patcher.wrap(table.TRAINER_LOAD, replace=self.accepting_loaded_adapter)

    def after_load(self, _: Call) -> None:
        if self.starting is not None:
            self.driver.after_load(TrainerLoop(self.starting, self.probe))

    def begin_loop(self, *_: Any) -> None:
        trainer = self.starting
        if trainer is None:
            return
        can_rescue = self.probe.patcher.is_on(can.TRAINER_RESCUE)
        if self.probe.patcher.is_on(can.TRAINER_STEPS):
            self.hook_step_end(type(trainer))
        loop = TrainerLoop(trainer, self.probe)
        self.driver.begin(loop, can_resume=can_rescue and not self.is_trial)
        self.driver.restore()

    def hook_step_end(self, kind: type) -> None:
        """Hooks the class whose method runs, since a subclass's may never call its parent's."""
        owner = next(each for each in kind.__mro__ if table.TRAINER_STEP_END.name in vars(each))
        if owner not in self.hooked_classes:
            self.hooked_classes.add(owner)
            self.probe.patcher.wrap(table.TRAINER_STEP_END, after=self.end_step, on=owner)

    def before_batches(self, call: Call) -> None:
        self.driver.count_draws(call.get("epoch_iterator"), 0)

    def note_batches(self, call: Call, result: Any) -> None:
        self.driver.count_draws(call.get("epoch_iterator"), len(result[0]))
        if result[0]:
            self.driver.note_batch(result[0][0])

    def before_on_save(self, call: Call) -> None:
        self.driver.note_save()
        name = f"checkpoint-{call.get('state').global_step}"
        self.saved_in = os.path.abspath(os.path.join(call.get("args").output_dir, name)) + os.sep
        self.probe.events.file_event.listen(self.note_saving_callback)

    def after_on_save(self, *_: Any) -> None:
        self.probe.events.file_event.remove(self.note_saving_callback)

    def note_saving_callback(self, path: str) -> None:
        frames = outwards(sys._getframe()) if path.startswith(self.saved_in) else ()
        if caller := next((f for f in frames if f.f_code.co_name == "call_event"), None):
            self.probe.link.send(SavingCallback(type(caller.f_locals["callback"]).__name__))

    def end_step(self, call: Call, _: None) -> None:
        """Runs after each step, and once more after each epoch."""
        self.driver.after_step(call.args[0], is_epoch_end=True)

    def returned(self, *_: Any) -> None:
        self.end_loop(None)

    def raised(self, _: Call, error: BaseException) -> None:
        self.end_loop(error)

    def end_loop(self, error: BaseException | None) -> None:
        trainer = self.starting
        self.starting = None
        if trainer is not None and vars(trainer).get("get_batch_samples") is no_batches:
            del trainer.get_batch_samples
        self.driver.end(error)

    def accepting_loaded_adapter(self, original: Hook) -> Hook:
        """Forgives Trainer's failure to load an adapter into a wrapped model, as for a value head.

        The script may have loaded it already. The weights' fingerprint shows whether it has.
        """

        def load(own: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
            folder = resume_from_checkpoint
            try:
                original(own, folder, *args, **kwargs)
            except ValueError as error:
                is_adapter = os.path.isfile(os.path.join(folder, "adapter_config.json"))
                if not (is_adapter and "checkpoint index" in str(error)):
                    raise
                self.probe.changed("Trainer's load of the adapter", "on", "left to the script")

        return load

    def skip_saved_scaler(self, call: Call) -> None:
        """Passes over an fp16 checkpoint's scaler.pt, which crashes a run that has no scaler."""
        if self.probe.orders.precision and call.args[0].accelerator.scaler is None:
            call.set("checkpoint", None)

    def forget_saved_batch_size(self, call: Call, state: Any) -> None:
        """Drops the saved batch size, which in many releases beats the argument."""
        size = self.probe.orders.settings.get("TrainingArguments", {})
        if "per_device_train_batch_size" in size:
            state.train_batch_size = None


def plain_cpu(call: Call) -> None:
    """Has torch load onto plain `cpu`.

    With several CPU ranks, Trainer loads its optimizer onto `cpu:0`, which torch refuses.
    """
    if str(call.get("location")).startswith("cpu:"):
        call.set("location", "cpu")
