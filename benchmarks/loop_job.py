"""A hand-written loop for two ranks, which saves by the clock and resumes by itself.

Most of its state is never computed with, so that a save costs something and a step almost nothing.
Rank 1 logs every step's time to steps.log, and every save's length to saves.log.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

STEP_SECONDS = 0.25
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--engine", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--save-seconds", type=float, help="of training between saves; none by default")
parser.add_argument("--megabytes", type=int, default=400, help="of weights and Adam's moments")
parser.add_argument("--storage", type=float, help="MB/s that saves get; the disk's own by default")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(), nn.Linear(64, 1))
ballast = nn.ParameterList(torch.zeros(1000, 1000) for _ in range(args.megabytes // 12))
ballast = nn.Sequential(ballast)
if args.engine == "fsdp":
    for each in (model, ballast):
        fully_shard(each, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
else:
    model[0].ballast = ballast.requires_grad_(False)  # so that DDP waits for no gradient of it
    model = nn.parallel.DistributedDataParallel(model)
    ballast.requires_grad_(True)
weights = list(dict.fromkeys([*model.parameters(), *ballast.parameters()]))
optimizer = torch.optim.Adam(weights)


def log(name, *values):
    if rank == 1:
        with open(name, "a") as file:
            print(*values, file=file)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def state():
    moments = [each for weight in weights for each in optimizer.state[weight].values()]
    return [local(each.detach()) for each in (*weights, *moments)]


def part(slot):
    return Path(f"out/{slot}-{rank if args.engine == 'fsdp' else 0}.pt")


def save(step, slot):
    began = time.time()
    if rank == 0 or args.engine == "fsdp":
        with part(slot).open("wb") as file:
            torch.save({"step": step, "state": state()}, file)
            file.flush()
            os.fsync(file.fileno())
    if args.storage:
        time.sleep(max(0, began + args.megabytes / args.storage - time.time()))
    dist.barrier()
    if rank == 0:
        Path("out/new").write_text(str(slot))
        os.replace("out/new", "out/latest")
    log("saves.log", time.time() - began)


for weight in weights:
    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    optimizer.state[weight] = {"step": torch.tensor(0.0), **moments}
Path("out").mkdir(exist_ok=True)
start = slot = 0
if Path("out/latest").exists():
    slot = int(Path("out/latest").read_text())
    saved = torch.load(part(slot), mmap=True)
    start = saved["step"]
    for live, value in zip(state(), saved.pop("state"), strict=True):
        live.copy_(value)
for step in range(start + 1, 10**7):
    inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(2 * step + rank))
    loss = nn.functional.mse_loss(model(inputs).squeeze(-1), inputs.sum(1))
    time.sleep(STEP_SECONDS)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log("steps.log", time.time(), os.getpid(), step, 0)
    if args.save_seconds and step % round(args.save_seconds / STEP_SECONDS) == 0:
        save(step, slot := 1 - slot)
