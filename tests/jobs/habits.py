"""A small job with the habits in habits.json, which prints a digest of all of its results.

`--strike KIND:PLACE:FOLD:STEP` is one fault, which strikes once. KIND is `kill`, `raise`, or `wait`
(until the file `go` exists). With no fault, the job prints each moment at which one could strike.
differential_soak.py lists the habits.
"""

import argparse
import copy
import hashlib
import json
import os
import random
import signal
import time
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

BATCH = 4
EPOCH_STEPS = 6
EPOCHS = 6
STEPS = EPOCHS * EPOCH_STEPS
SAVE_STEPS = 5
PATIENCE = 2
MIN_DELTA = 1.0
RESUME_OPTIONS = {
    "plain": "--resume",
    "trainer": "--resume_from_checkpoint",
    "lightning": "--ckpt_path",
}

habits = SimpleNamespace(**json.loads(Path("habits.json").read_text()))
parser = argparse.ArgumentParser()
parser.add_argument("--strike")
parser.add_argument("--slow", nargs=2, type=int, default=(-1, 0), help="a fold and a step")
if habits.resume == "option":
    parser.add_argument(RESUME_OPTIONS[habits.loop], dest="resume")
args = parser.parse_args()
now = SimpleNamespace(fold=0, step=0)


def moment(place):
    here = f"{place}:{now.fold}:{now.step}"
    if args.strike is None:
        print(f"\nmoment {here}")
        return
    fold, step = args.slow
    if place == "forward" and now.fold == fold and 0 <= now.step - step < 4:
        time.sleep(0 if os.path.exists("fault") else 0.2)  # for a timed snapshot to fall due
    kind, _, there = args.strike.partition(":")
    if here != there or os.path.exists("fault"):
        return
    Path("fault").touch()
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "raise":
        raise KeyError("eval_accuracy")
    while not os.path.exists("go"):
        time.sleep(0.005)


def remembers(what):
    return what not in habits.forgets


# The parts that every loop shares.


def samples(count, generator):
    for _ in range(count):
        inputs = torch.randn(8, generator=generator)
        yield {"inputs": inputs, "labels": inputs.sum()}


class Stream(IterableDataset):
    """Each pass gives new samples."""

    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return samples(EPOCH_STEPS * BATCH, self.generator)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        dropout = nn.Dropout(0.2 if habits.dropout else 0.0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), dropout, nn.Linear(16, 1))

    def forward(self, inputs, labels):
        moment("forward" if self.training else "evaluation")
        return {"loss": nn.functional.mse_loss(self.layers(inputs).squeeze(-1), labels)}


class Momentum(torch.optim.Optimizer):
    """It updates one weight after another, so a fault can come in between."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for index, weight in enumerate(group["params"]):
                if index == 1:
                    moment("update")
                state = self.state[weight]
                state["momentum_buffer"] = state.get("momentum_buffer", 0) * 0.8 + weight.grad
                with torch.no_grad():
                    weight -= group["lr"] * state["momentum_buffer"]
        return loss


def make_optimizer(weights):
    if habits.optimizer == "momentum":
        return Momentum(weights, lr=0.01)
    optimizer = torch.optim.AdamW(weights, lr=0.02)
    optimizer.register_step_post_hook(lambda *_: moment("update"))
    return optimizer


def make_scheduler(optimizer):
    rate = optimizer.defaults["lr"]
    if habits.schedule == "cyclic":
        return lr_scheduler.CyclicLR(optimizer, rate / 4, rate, 5, cycle_momentum=False)
    if habits.schedule == "multi-step":
        return lr_scheduler.MultiStepLR(optimizer, [14, 27], 0.3)
    if habits.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    warm_up = 8 if habits.schedule == "warm-up" else 1
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm_up))


def make_generator(fold):
    """None stands for torch's global one."""
    if habits.generator == "global":
        return None
    return torch.Generator().manual_seed(fold if habits.seeded else random.getrandbits(32))


class Training:
    """One fold's model, data and folder."""

    def __init__(self, fold):
        self.fold = fold
        self.folder = Path("out" if habits.folders == "one" else f"out/fold{fold}")
        self.folder.mkdir(exist_ok=True)
        # A script that finds its own checkpoint must tell the folds in one folder apart.
        self.prefix = f"fold{fold}-" if (habits.folders, habits.resume) == ("one", "itself") else ""
        self.model = Regressor()
        self.ema = copy.deepcopy(self.model.layers).requires_grad_(False) if habits.ema else None
        self.optimizer = make_optimizer(self.model.parameters())
        self.scheduler = make_scheduler(self.optimizer)
        self.generator = make_generator(fold)
        fixed = torch.Generator().manual_seed(100 + fold)
        self.held_out = list(samples(8, fixed))
        self.data = list(samples(EPOCH_STEPS * BATCH, fixed))
        if habits.order == "stream":
            self.data = Stream(self.generator)

    def loader(self):
        shuffle = habits.order == "shuffle"
        return DataLoader(self.data, BATCH, shuffle, generator=self.generator if shuffle else None)

    def checkpoint(self, pattern):
        """The one to resume from, if any."""
        if habits.resume != "itself":
            return getattr(args, "resume", None)
        found = self.folder.glob(self.prefix + pattern)
        newest = max(found, key=lambda path: (len(path.name), path.name), default=None)
        return newest and str(newest)

    def end_step(self):
        if self.ema:
            with torch.no_grad():
                weights = self.model.layers.parameters()
                for average, weight in zip(self.ema.parameters(), weights, strict=True):
                    average.lerp_(weight, 0.1)
        moment("callback")

    def save_ema(self, folder):
        torch.save(self.ema.state_dict(), Path(folder, f"{self.prefix}ema.pt"))

    def load_ema(self, folder):
        if remembers("ema"):
            self.ema.load_state_dict(torch.load(Path(folder, f"{self.prefix}ema.pt")))

    def random_state(self):
        private = self.generator and self.generator.get_state()
        return {"global": torch.get_rng_state(), "private": private}

    def restore_random(self, state):
        if remembers("random"):
            torch.set_rng_state(state["global"])
            if self.generator:
                self.generator.set_state(state["private"])

    def result(self, steps):
        ema = self.ema.parameters() if self.ema else ()
        return {
            "weights": digest(self.model.layers.parameters()),
            "ema": digest(ema),
            "steps": steps,
        }


def digest(tensors):
    content = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(content).hexdigest()[:12]


# A plain loop.


class InFile:
    """Is pickled while the checkpoint's file is open, so a fault there leaves it torn."""

    def __reduce__(self):
        moment("save")
        return OrderedDict, ()


def save_plain(training, progress, epoch_random):
    state = {
        **progress,
        "model": training.model.state_dict(),
        "optimizer": training.optimizer.state_dict(),
        "notes": InFile(),
    }
    if remembers("scheduler"):
        state["scheduler"] = training.scheduler.state_dict()
    if remembers("random"):
        state.update(random=training.random_state(), epoch_random=epoch_random)
    if habits.ema == "checkpoint":
        state["ema"] = training.ema.state_dict()
    name = "ckpt_last" if habits.keeps == "last" else f"ckpt_{progress['step']}"
    torch.save(state, training.folder / f"{training.prefix}{name}.pt")
    if habits.ema == "beside":
        moment("between-files")
        training.save_ema(training.folder)
    moment("saved")


def load_plain(training, path, progress):
    saved = torch.load(path, weights_only=False)
    training.model.load_state_dict(saved["model"])
    training.optimizer.load_state_dict(saved["optimizer"])
    progress.update(step=saved["step"], epoch=saved["epoch"])
    if remembers("scheduler"):
        training.scheduler.load_state_dict(saved["scheduler"])
    if remembers("position"):
        progress.update(batches=saved["batches"])
    if remembers("patience"):
        progress.update(best=saved["best"], bad_epochs=saved["bad_epochs"])
    if habits.ema == "checkpoint" and remembers("ema"):
        training.ema.load_state_dict(saved["ema"])
    if habits.ema == "beside":
        training.load_ema(training.folder)
    return saved


def open_epoch(training, progress, saved):
    """Returns the epoch's remaining batches, and the random state that it began with."""
    if saved:
        training.restore_random(saved.get("epoch_random"))
    epoch_random = training.random_state()
    batches = iter(training.loader())
    for _ in range(progress["batches"]):
        next(batches)
    if saved and progress["batches"]:
        training.restore_random(saved.get("random"))
    return batches, epoch_random


def evaluate_plain(training, progress):
    training.model.eval()
    with torch.no_grad():
        loss = training.model(**torch.utils.data.default_collate(training.held_out))["loss"].item()
    training.model.train()
    if loss < progress["best"] - MIN_DELTA:
        progress.update(best=loss, bad_epochs=0)
    else:
        progress["bad_epochs"] += 1


def train_plain(training):
    progress = {"step": 0, "epoch": 0, "batches": 0, "best": 1e9, "bad_epochs": 0}
    path = training.checkpoint("ckpt_*.pt")
    saved = path and load_plain(training, path, progress)
    for epoch in range(progress["epoch"], EPOCHS):
        if habits.early_stopping and progress["bad_epochs"] >= PATIENCE:
            break
        batches, epoch_random = open_epoch(training, progress, saved)
        saved = None
        for batch in batches:
            now.step = progress["step"] + 1
            training.optimizer.zero_grad()
            training.model(**batch)["loss"].backward()
            training.optimizer.step()
            training.scheduler.step()
            progress.update(step=now.step, batches=progress["batches"] + 1)
            training.end_step()
            if habits.saves == "mid-epoch" and progress["step"] % SAVE_STEPS == 0:
                save_plain(training, progress, epoch_random)
        evaluate_plain(training, progress)
        progress.update(epoch=epoch + 1, batches=0)
        if habits.saves == "epoch":
            save_plain(training, progress, training.random_state())
    return progress["step"]


# Trainer.


def trainer_arguments(training):
    from transformers import TrainingArguments

    return TrainingArguments(
        str(training.folder),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential" if habits.order == "fixed" else "random",
        data_seed=training.generator and training.generator.initial_seed(),
        eval_strategy="steps",
        eval_steps=EPOCH_STEPS,
        metric_for_best_model="loss" if habits.early_stopping else None,
        save_strategy={"epoch": "epoch", "mid-epoch": "steps", "never": "no"}[habits.saves],
        save_steps=SAVE_STEPS,
        save_total_limit=1 if habits.keeps == "last" else None,
        ignore_data_skip=not remembers("position"),
        restore_callback_states_from_checkpoint=remembers("patience"),
    )


def train_with_trainer(training):
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

    def ema_folder(state):
        inside = training.folder / f"checkpoint-{state.global_step}"
        return inside if habits.ema == "callback" else training.folder

    class Extras(TrainerCallback):
        def on_train_begin(self, _, state, control, **kwargs):
            if state.global_step and habits.ema in ("beside", "callback"):
                training.load_ema(ema_folder(state))

        def on_step_begin(self, _, state, control, **kwargs):
            now.step = state.global_step + 1

        def on_step_end(self, _, state, control, **kwargs):
            training.end_step()

        def on_save(self, _, state, control, **kwargs):
            # save_total_limit can remove the new checkpoint, in favour of an earlier fold's.
            if habits.ema in ("beside", "callback") and ema_folder(state).exists():
                moment("between-files")
                training.save_ema(ema_folder(state))
            moment("saved")

    if habits.ema == "checkpoint":
        training.model.ema = training.ema
    training.optimizer.register_state_dict_pre_hook(lambda _: moment("save"))
    stopping = [EarlyStoppingCallback(PATIENCE, MIN_DELTA)] if habits.early_stopping else []
    trainer = Trainer(
        training.model,
        trainer_arguments(training),
        train_dataset=training.data,
        eval_dataset=training.held_out,
        callbacks=[Extras(), *stopping],
        optimizers=(training.optimizer, training.scheduler),
    )
    if habits.resume == "none":
        trainer.train()
    else:
        trainer.train(resume_from_checkpoint=training.checkpoint("checkpoint-*"))
    return trainer.state.global_step


# Lightning.


def lightning_module(training):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = training.model
            self.ema = training.ema if habits.ema == "checkpoint" else None

        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def validation_step(self, batch, _):
            self.log("val_loss", self.model(**batch)["loss"], batch_size=8)

        def configure_optimizers(self):
            return [training.optimizer], [{"scheduler": training.scheduler, "interval": "step"}]

        def on_save_checkpoint(self, checkpoint):
            moment("save")
            if remembers("random"):
                checkpoint["random"] = training.random_state()
            if not remembers("scheduler"):
                checkpoint["lr_schedulers"] = []

        def on_load_checkpoint(self, checkpoint):
            training.restore_random(checkpoint.get("random"))
            if habits.ema == "beside":
                training.load_ema(training.folder)

    return Module()


def lightning_callbacks(training):
    from lightning.pytorch import callbacks

    class Extras(callbacks.Callback):
        def on_train_batch_start(self, trainer, *_):
            now.step = trainer.global_step + 1

        def on_train_batch_end(self, *_):
            training.end_step()

        def state_dict(self):
            is_kept = habits.ema == "callback" and remembers("ema")
            return training.ema.state_dict() if is_kept else {}

        def load_state_dict(self, state):
            training.ema.load_state_dict(state)

    class Checkpoints(callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            if habits.ema == "beside":
                moment("between-files")
                training.save_ema(training.folder)
            moment("saved")

    class Stopping(callbacks.EarlyStopping):
        def state_dict(self):
            return super().state_dict() if remembers("patience") else {}

    saving = Checkpoints(
        training.folder,
        filename=training.prefix + "{step}",
        every_n_train_steps=SAVE_STEPS if habits.saves == "mid-epoch" else None,
        save_top_k=1 if habits.keeps == "last" else -1,
    )
    stopping = [Stopping("val_loss", MIN_DELTA, PATIENCE)] if habits.early_stopping else []
    return [Extras(), *stopping] + [saving] * (habits.saves != "never")


def train_with_lightning(training):
    import lightning

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        default_root_dir=training.folder,
        logger=False,
        enable_checkpointing=habits.saves != "never",
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        callbacks=lightning_callbacks(training),
    )
    given = {} if habits.resume == "none" else {"ckpt_path": training.checkpoint("step=*.ckpt")}
    loaders = (training.loader(), DataLoader(training.held_out, 8))
    trainer.fit(lightning_module(training), *loaders, **given)
    return trainer.global_step


# The job.

LOOPS = {"plain": train_plain, "trainer": train_with_trainer, "lightning": train_with_lightning}


def run_fold(fold):
    record = Path(f"out/result{fold}.json")
    if habits.skips_finished and record.exists():
        return json.loads(record.read_text())
    now.fold = fold
    if habits.seeded:
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(fold)
    training = Training(fold)
    result = training.result(LOOPS[habits.loop](training))
    moment("ended")
    record.write_text(json.dumps(result))
    moment("recorded")
    return result


Path("out").mkdir(exist_ok=True)
results = [run_fold(fold) for fold in range(habits.folds)]
print(f"\nresults {json.dumps(results)}")
