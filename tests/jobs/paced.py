"""One small model under many kinds of loop, with a rank that is slow or only different.

`--slow RANK:PHASE` makes that rank take 30% longer, in data or compute. Every other
option leaves the job healthy.
"""

import argparse
import contextlib
import os
import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("loop")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--seconds", type=float, default=0.06, help="of one forward pass")
parser.add_argument("--slow", default="-1:none")
parser.add_argument("--spin", action="store_true", help="use the CPU instead of sleeping")
parser.add_argument("--uneven", choices=["always", "random"], help="the ranks' batches differ")
parser.add_argument("--logging", action="store_true", help="rank 0 logs slowly, on every step")
parser.add_argument("--workers", type=int, default=0)
args = parser.parse_args()
rank, rows = int(os.environ["RANK"]), 16
slow_phase = args.slow.partition(":")[2] if args.slow.startswith(f"{rank}:") else None


def work(seconds):
    """With --spin it is a fixed amount of work, which takes about that long."""
    if args.spin:
        sum(number for number in range(int(seconds * 2e7)))
    else:
        time.sleep(seconds)


def log():
    if args.logging and rank == 0:
        work(args.seconds)


class Batches(Dataset):
    """Item n is the whole batch of step n."""

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if args.workers:  # they only just keep up with the model
            work(args.seconds * args.workers * (1.2 if slow_phase != "data" else 1.2 * 1.3))
        elif slow_phase == "data":
            work(args.seconds * 0.3)
        factor = {"always": 1 + rank % 2, "random": random.uniform(0.5, 2), None: 1}[args.uneven]
        return {"inputs": torch.randn(int(rows * factor), 8)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, inputs):
        torch.compiler.disable(work)(
            args.seconds * len(inputs) / rows * (1.3 if slow_phase == "compute" else 1)
        )
        return {"loss": (self.layers(inputs) - 1).square().mean()}


def loader():
    return DataLoader(Batches(), collate_fn=lambda items: items[0], num_workers=args.workers)


def train(model, batches, passes=1, after_backward=lambda: None):
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.01), iter(batches)
    for _ in range(args.steps):
        for left in reversed(range(passes)):
            batch = next(batches)
            with model.no_sync() if left else contextlib.nullcontext():
                model(**batch)["loss"].backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    train(DistributedDataParallel(Net()), loader(), after_backward=log)


def no_loader():
    batches = (log() or Batches()[step] for step in range(args.steps))
    train(DistributedDataParallel(Net()), batches)


def accumulation():
    args.seconds /= 2
    train(DistributedDataParallel(Net()), loader(), passes=2, after_backward=log)


def compiled():
    train(torch.compile(DistributedDataParallel(Net()), backend="eager"), loader())


def by_hand():
    def average():
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
        log()

    train(model := Net(), loader(), after_backward=average)


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), Net()
    fully_shard(model.layers[0], mesh=mesh)
    train(fully_shard(model, mesh=mesh), loader(), after_backward=log)


def pipeline():
    """Two stages of the same shape, which both read the data. The second has twice the work."""
    stage = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
    for _, batch in zip(range(args.steps), loader(), strict=False):
        passed = batch["inputs"].clone()
        if rank == 0:
            work(args.seconds / 2)
            outputs = stage(batch["inputs"])
            dist.send(outputs.detach(), 1)
            dist.recv(passed, 1)
            outputs.backward(passed)
        else:
            dist.recv(passed, 0)
            work(args.seconds)
            stage(passed.requires_grad_()).square().mean().backward()
            dist.send(passed.grad, 0)
        optimizer.step()
        optimizer.zero_grad()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader())
    for _, batch in zip(range(args.steps), batches, strict=False):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        log()


def deepspeed():
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _, batch in zip(range(args.steps), loader(), strict=False):
        engine.backward(engine(**batch)["loss"])
        engine.step()
        log()


def trainer():
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        "out",
        max_steps=args.steps,
        per_device_train_batch_size=1,
        use_cpu=True,
        ddp_backend="gloo",
        logging_steps=1,
        save_steps=20,
        report_to=[],
    )
    Trainer(Net(), settings, lambda items: items[0], Batches()).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, _):
            return self.net(**batch)["loss"]

        def on_train_batch_end(self, *_):
            log()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    options = {"accelerator": "cpu", "strategy": "ddp", "devices": dist.get_world_size()}
    lightning.Trainer(max_steps=args.steps, logger=False, **options).fit(Module(), loader())


dist.init_process_group("gloo")
torch.manual_seed(0)
globals()[args.loop]()
dist.barrier()
dist.destroy_process_group()
