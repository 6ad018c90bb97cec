"""The Trainer of transformers: its settings, its resume, and its rescue saves."""

from __future__ import annotations

import copy
import functools
import os
import sys
from types import MethodType
from typing import Any

from .. import device
from ..context import Probe
from ..hooks import Call
from ..observers.steps import Steps
from ..rescue.loop import LoopHooks, TrainingLoop
from .resume import ResumeArgument
from .settings import edited, flatten, settle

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
_STEP_END = "_maybe_log_save_evaluate"


class HuggingFaceTrainer:
    """Hooks TrainingArguments and Trainer."""

    def __init__(self, probe: Probe, steps: Steps) -> None:
        self.probe = probe
        self.resume = ResumeArgument(probe, "resume_from_checkpoint")
        self.loop = LoopHooks(probe, steps.models)
        self.starting: Any = None  # the trainer whose loop is about to begin
        self.hooked_classes: set[type] = set()
        probe.hooks.on_import("transformers.training_args", self.hook_training_arguments)
        probe.hooks.on_import("transformers.trainer", self.hook_trainer)

    def hook_training_arguments(self, module: Any) -> None:
        self.probe.hooks.wrap(module.TrainingArguments, "__post_init__", self.training_arguments)

    def training_arguments(self, call: Call) -> None:
        arguments = call.args[0]
        values = {name: getattr(arguments, name, None) for name in TRAINER_SETTINGS}
        for name, value in settle(self.probe, "TrainingArguments", values).items():
            setattr(arguments, name, value)
        if isinstance(arguments.deepspeed, dict):
            # Trainer compares this with its own arguments before DeepSpeed sees it.
            flat = flatten(arguments.deepspeed)
            explicit = {key: value for key, value in flat.items() if value != "auto"}
            edits = settle(self.probe, "DeepSpeed", explicit)
            arguments.deepspeed = edited(arguments.deepspeed, edits)

    def hook_trainer(self, module: Any) -> None:
        wrap = self.probe.hooks.wrap
        self.probe.hooks.wrap_loop(module.Trainer, "train", self.train, self.end_loop)
        wrap(module.CallbackHandler, "on_train_begin", after=self.begin_loop)
        wrap(module.Trainer, "_load_scaler", before=self.skip_saved_scaler)
        wrap(module.TrainerState, "load_from_json", after=self.forget_saved_batch_size)

    def train(self, call: Call) -> None:
        self.resume.fill_in(call, call.args[0].args.output_dir)
        self.starting = call.args[0] if call.get("trial") is None else None
        if self.probe.orders.resume and self.resume.calls == 1:
            serialization = sys.modules["torch.serialization"]
            self.probe.hooks.wrap(serialization, "default_restore_location", before=plain_cpu)
            self.accept_loaded_adapter(sys.modules["transformers.trainer"].Trainer)

    def begin_loop(self, *_: Any) -> None:
        trainer = self.starting
        if trainer is None or self.probe.orders.rescue_signals is None:
            return
        owner = next(each for each in type(trainer).__mro__ if _STEP_END in vars(each))
        if owner not in self.hooked_classes:  # a subclass's own may never call its parent's
            self.hooked_classes.add(owner)
            self.probe.hooks.wrap(owner, _STEP_END, after=self.end_step)
        self.loop.begin(TrainerLoop(trainer, self.resume.calls))

    def end_step(self, call: Call, _: None) -> None:
        """Trainer calls it after each step, and once more after each epoch."""
        self.loop.after_step(call.args[0], is_epoch_end=True)

    def end_loop(self, error: BaseException | None) -> None:
        self.starting = None
        self.loop.end(error)

    def accept_loaded_adapter(self, trainer: Any) -> None:
        """Trainer cannot load an adapter into a model that is wrapped, as for a value head.

        The script may have loaded it already. The weights' fingerprint shows whether it has.
        """
        original = trainer._load_from_checkpoint

        @functools.wraps(original)
        def load(own: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
            folder = resume_from_checkpoint
            try:
                original(own, folder, *args, **kwargs)
            except ValueError as error:
                is_adapter = os.path.isfile(os.path.join(folder, "adapter_config.json"))
                if not (is_adapter and "checkpoint index" in str(error)):
                    raise
                self.probe.changed("Trainer's load of the adapter", "on", "left to the script")

        trainer._load_from_checkpoint = load

    def skip_saved_scaler(self, call: Call) -> None:
        """An fp16 checkpoint's scaler.pt crashes a run that has no scaler."""
        if self.probe.orders.precision and call.args[0].accelerator.scaler is None:
            call.set("checkpoint", None)

    def forget_saved_batch_size(self, call: Call, state: Any) -> None:
        """Many releases let the saved batch size beat the argument."""
        size = self.probe.orders.settings.get("TrainingArguments", {})
        if "per_device_train_batch_size" in size:
            state.train_batch_size = None


class TrainerLoop(TrainingLoop):
    """A call of `Trainer.train`."""

    name, resume_parameter = "Trainer", "resume_from_checkpoint"
    _step = -1

    @property
    def model(self) -> Any:
        return self.trainer.model_wrapped

    @property
    def optimizers(self) -> list[Any]:
        return [self.trainer.optimizer]

    @property
    def folder(self) -> str:
        return str(self.trainer.args.output_dir)

    def position(self) -> tuple[int, bool]:
        """Its step, and whether it is there for the second time, as after an epoch."""
        before, self._step = self._step, self.trainer.state.global_step
        return self._step, self._step == before

    def has_counted_step(self, since: tuple[int, bool]) -> bool:
        return bool(self.trainer.state.global_step > since[0])

    def leaves_out(self, end: Any) -> str:
        args, control, epoch = self.trainer.args, self.trainer.control, self.trainer.state.epoch
        ends_epoch = epoch and epoch == int(epoch) and not (end.is_over and end.position[1])
        strategy = getattr(args, "eval_strategy", None)
        if (control.should_evaluate and not end.is_over) or (ends_epoch and strategy == "epoch"):
            return "the evaluation"
        if (control.should_save and not end.is_over) or (
            ends_epoch and args.save_strategy == "epoch"
        ):
            return "the job's own save"
        return ""

    def is_replicated(self) -> bool:
        return not self.trainer.is_fsdp_enabled and super().is_replicated()

    def write(self, folder: str, position: Any, random: Any) -> str:
        from ..rescue.alone import for_this_thread

        trainer = _copy_that_saves_in(self.trainer, folder)
        try:
            if random is None:
                trainer._save_checkpoint(self.model, None)
            else:
                trainer.args.distributed_state = None  # so it takes itself for the only rank
                trainer._save_rng_state = lambda checkpoint: _save_rng_states(checkpoint, random)
                with for_this_thread(sys.modules["torch.distributed"], "get_rank", lambda *_: 0):
                    trainer._save_checkpoint(self.model, None)
            return f"checkpoint-{trainer.state.global_step}"
        finally:
            vars(trainer).clear()
            trainer.__class__ = _Discarded


class _Discarded:
    """What a trainer's copy becomes, so that no `__del__` closes what the real one still uses."""


def _copy_that_saves_in(original: Any, folder: str) -> Any:
    """It shares the model and the optimizer, and neither rotates nor uploads anything."""
    trainer = object.__new__(type(original))
    for name, value in list(vars(original).items()):
        is_bound = isinstance(value, MethodType) and value.__self__ is original
        vars(trainer)[name] = MethodType(value.__func__, trainer) if is_bound else value
    trainer.args, trainer.state = copy.copy(original.args), copy.copy(original.state)
    trainer.state.stateful_callbacks = copy.deepcopy(original.state.stateful_callbacks)
    vars(trainer.args).update(
        output_dir=folder, push_to_hub=False, save_only_model=False, save_total_limit=None
    )
    trainer.args.save_strategy = type(original.args.save_strategy)("no")  # it is not the best one
    if not isinstance(trainer._save_checkpoint, MethodType):
        raise TypeError("the script has replaced its trainer's _save_checkpoint")
    return trainer


def _save_rng_states(checkpoint: str, ranks: list[Any]) -> None:
    torch = sys.modules["torch"]
    for rank, slots in enumerate(ranks):
        cpu, cuda = slots[0].tensors()
        states = {"python": slots[0].python, "numpy": slots[0].numpy_state(), "cpu": cpu}
        if cuda is not None:  # with several ranks, it loads one for each GPU of the node
            states["cuda"] = [cuda] * device.gpu_count() if len(ranks) > 1 else cuda
        name = f"rng_state_{rank}.pth" if len(ranks) > 1 else "rng_state.pth"
        torch.save(states, os.path.join(checkpoint, name))


def plain_cpu(call: Call) -> None:
    """With several CPU ranks, Trainer loads its optimizer onto `cpu:0`, which torch refuses."""
    if str(call.get("location")).startswith("cpu:"):
        call.set("location", "cpu")
