"""One small model under Trainer, Lightning or Composer, with faults at chosen places.

It has dropout, BatchNorm, shuffling and a use of Python's and numpy's generators, so only an
exact resume ends with an undisturbed run's weights. An epoch has 8 steps.

Each fault is `KIND:PLACE:STEP:RANK`, and strikes once. STEP may be `any`, and RANK `all`.

* KIND is `kill`, `raise`, `hang`, `full` (no space left), `slow` (3 s), or `wait` (until the file
  `go` exists). On a device there is also `stall`: a sync that never ends. The stand-in's own faults
  are `assert`, `copies` (none ends any more) and `abort` (of NCCL).
* PLACE is `forward`, `accumulation` (a later micro-batch), `update` (after half of it),
  `callback` (after the step), `evaluation`, or `save` (whenever the weights are taken).
"""

import argparse
import errno
import hashlib
import importlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("framework", choices=["trainer", "lightning", "composer"])
parser.add_argument("faults", nargs="*")
parser.add_argument("--output_dir", default="out")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--save_steps", type=int, default=1000)
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--seconds", type=float, default=0.0)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--sharding", choices=["zero2", "fsdp"])
parser.add_argument("--device", choices=["cpu", "stand-in", "cuda"], default="cpu")
parser.add_argument("--optimizer", choices=["momentum", "adamw"], default="momentum")
parser.add_argument("--options", type=json.loads, default={})
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NODES = WORLD if args.device == "cuda" else 1  # see `share_one_gpu`
OUT, BATCH = Path(args.output_dir), 4
OUT.mkdir(exist_ok=True)
step, passes = 1, 0  # the step that is under way, and its forward passes so far


def fault(place):
    for text in args.faults:
        kind, *where, rank = text.split(":")
        marker = OUT / f"struck-{text}-{RANK}"
        is_due = where in ([place, str(step)], [place, "any"])
        if not is_due or rank not in (str(RANK), "all") or marker.exists():
            continue
        marker.write_text(str(os.getpid()))
        if kind == "kill":
            if args.device != "cpu":  # so that it is known which step its GPU had finished
                torch.cuda.synchronize()
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "stall":
            torch.cuda._sleep(10**12)
            torch.cuda.synchronize()
        if kind == "slow":
            time.sleep(3)
            continue
        if kind == "abort":
            return sys.modules["fake_cuda"].abort() or time.sleep(0.5)
        if kind in ("assert", "copies"):
            sys.modules["fake_cuda"].fail(kind)
            if kind == "copies":
                return None
            kind = "raise"
        if kind == "raise":
            raise KeyError("eval_accuracy")
        if kind == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        while kind == "hang" or not Path("go").exists():
            time.sleep(0.02 if kind == "wait" else 1000)
    return None


def step_begins(number):
    global step, passes
    step, passes = number, 0


def step_ends(number):
    if RANK == 0:
        with (OUT / "steps.txt").open("a") as steps:
            print(number, file=steps)
    fault("callback")


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.Identity() if args.sharding else nn.BatchNorm1d(32)
        self.layers = nn.Sequential(nn.Linear(8, 32), norm, nn.Dropout(0.2), nn.Linear(32, 1))
        self.layers[0].register_state_dict_pre_hook(lambda *_: fault("save"))

    def forward(self, inputs, labels):
        global passes
        fault("evaluation" if not self.training else "accumulation" if passes else "forward")
        passes += 1
        time.sleep(args.seconds)
        scale = 1 + (random.gauss(0, 1) + numpy.random.randn()) / 100
        return {"loss": nn.functional.mse_loss(self.layers(inputs * scale).squeeze(-1), labels)}


class Momentum(torch.optim.Optimizer):
    """It updates one weight after another, so a fault can come in between."""

    def __init__(self, weights, lr=0.02):
        super().__init__(weights, {"lr": lr})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for index, weight in enumerate(group["params"]):
                if index == 1:
                    fault("update")
                if weight.grad is not None:
                    state = self.state[weight]
                    state["step"] = state.get("step", 0) + 1
                    state["momentum_buffer"] = state.get("momentum_buffer", 0) * 0.8 + weight.grad
                    with torch.no_grad():
                        weight -= group["lr"] * state["momentum_buffer"]
        return loss


def optimizer_for(model):
    if args.sharding or args.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), lr=0.02)
    return Momentum(model.parameters())


def with_trainer(model, data):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Faults(TrainerCallback):
        def on_step_begin(self, _, state, control, **kwargs):
            step_begins(state.global_step + 1)

        def on_step_end(self, _, state, control, **kwargs):
            step_ends(state.global_step)

    settings = dict(
        use_cpu=args.device != "cuda", report_to="none", disable_tqdm=True, **args.options
    )
    settings.update(
        ddp_backend="gloo" if "RANK" in os.environ and args.device != "cuda" else None,
        max_steps=args.steps,
    )
    settings.update(
        per_device_train_batch_size=BATCH, gradient_accumulation_steps=args.accumulation
    )
    settings.update(save_steps=args.save_steps, dataloader_num_workers=args.workers)
    if args.sharding == "zero2":
        zero = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
        sizes = dict.fromkeys(
            ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
        )
        settings.update(deepspeed=zero | sizes)
    trainer = Trainer(
        model,
        TrainingArguments(OUT.name, **settings),
        train_dataset=data,
        eval_dataset=data[:8],
        callbacks=[Faults()],
        optimizers=(optimizer_for(model), None),
    )
    seed(RANK)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)


def with_lightning(model, data):
    import lightning
    from lightning.pytorch import callbacks, strategies

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def configure_model(self):
            if args.sharding == "fsdp":
                torch.distributed.fsdp.fully_shard(model, mesh=self.device_mesh["data_parallel"])

        def on_train_batch_start(self, batch, index):
            if index % args.accumulation == 0:
                step_begins(self.global_step + 1)

        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        validation_step = training_step

        def on_train_batch_end(self, output, batch, index):
            if (index + 1) % args.accumulation == 0:
                step_ends(self.global_step)

        def configure_optimizers(self):
            optimizer = optimizer_for(model)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, args.steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="cuda" if args.device == "cuda" else "cpu",
        devices=args.options.pop("devices", WORLD // NODES),
        num_nodes=NODES,
        strategy=strategies.ModelParallelStrategy(WORLD, 1) if args.sharding else "auto",
        max_steps=args.steps,
        accumulate_grad_batches=args.accumulation,
        default_root_dir=OUT,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[callbacks.ModelCheckpoint(OUT, every_n_train_steps=args.save_steps)],
        **args.options,
    )
    seed(RANK)
    loaders = (
        DataLoader(data, BATCH, shuffle=True, num_workers=args.workers),
        DataLoader(data[:8], 8),
    )
    trainer.fit(Module(), *loaders, ckpt_path=args.resume_from_checkpoint)


def with_composer(model, data):
    import composer

    class Model(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return self.model(**batch)["loss"]

        def loss(self, outputs, batch):
            return outputs

    class Faults(composer.Callback):
        def batch_start(self, state, logger):
            step_begins(state.timestamp.batch.value + 1)

        def batch_end(self, state, logger):
            step_ends(state.timestamp.batch.value)

    sampler = DistributedSampler(data, WORLD, RANK)
    composer.Trainer(
        model=Model(),
        train_dataloader=DataLoader(data, BATCH * args.accumulation, sampler=sampler),
        device_train_microbatch_size=BATCH,
        optimizers=optimizer_for(model),
        schedulers=composer.optim.LinearScheduler(alpha_f=0.1),
        max_duration=f"{args.steps}ba",
        callbacks=Faults(),
        save_folder=OUT.name,
        save_interval=f"{args.save_steps}ba",
        load_path=args.resume_from_checkpoint,
        seed=1,
        progress_bar=False,
    ).fit()


def seed(number):
    for generator in (random.seed, numpy.random.seed, torch.manual_seed):
        generator(number)


def digest(tensors):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
    return hashlib.sha256(
        b"".join(each.detach().cpu().numpy().tobytes() for each in whole)
    ).hexdigest()


def share_one_gpu():
    """Each rank passes for a node of its own, or NCCL would refuse two on one GPU."""
    os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if "RANK" in os.environ:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(RANK))


if args.device == "cuda":
    share_one_gpu()
if args.device == "stand-in":
    importlib.import_module("fake_cuda")
seed(0)
inputs = torch.randn(8 * BATCH * WORLD * args.accumulation, 8)
network = Regressor().cuda() if args.device == "stand-in" else Regressor()
globals()[f"with_{args.framework}"](network, [{"inputs": x, "labels": x.sum()} for x in inputs])
result = {"weights": digest(network.parameters()), "buffers": digest(network.buffers())}
if RANK == 0:
    (OUT / "result.json").write_text(json.dumps(result))
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
