"""Trains many ways of splitting a model over two ranks, and notes which steps changed a weight.

In each, only rank 1's part of the last layer has a NaN gradient, on the second of three steps.
"""

import json
import os
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

CPU = torch.device("cpu")
changed = {}
child = os.fork()  # which spares a launcher, and a second round of imports
rank = 0 if child else 1
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def local(tensor):
    return getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))


def train(name, model, backward, update, last_gradient, steps=3):
    for step in range(steps):
        before = [local(each).detach().clone() for each in model.parameters()]
        backward(model(torch.randn(4, 8).to(before[0].dtype)).square().mean())
        if step == 1 and rank == 1:
            local(last_gradient()).view(-1)[0] = float("nan")
        update()
        pairs = zip(before, map(local, model.parameters()), strict=True)
        changed.setdefault(name, []).append(not all(a.equal(b) for a, b in pairs))


def by_torch(name, model, *parts, steps=3, has_gradients=True):
    optimizers = [torch.optim.AdamW(part.parameters()) for part in parts or [model]]
    last = list(model.parameters())[-1]

    def update():
        if not has_gradients:
            model.zero_grad()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()

    train(name, model, torch.Tensor.backward, update, lambda: last.grad, steps)


def by_deepspeed(stage):
    model = network()
    groups = [{"params": list(model[index].parameters())} for index in (0, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True, "check_grad_overflow": False},
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.AdamW(groups, 0.1)
    engine, zero, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    gradients = lambda: zero.averaged_gradients[1][0]  # noqa: E731
    train(f"ZeRO {stage}", engine, engine.backward, engine.step, gradients)


dist.init_process_group("gloo", f"file://{Path.cwd()}/store", timedelta(seconds=30), 2, rank)
model = fully_shard(network())
by_torch("FSDP2 with two optimizers", model, model[0], model[2])
by_torch("no gradients on rank 0", fully_shard(network()), has_gradients=rank == 1)
model = network()
by_torch("whole, with two optimizers", model, model[0], model[2])
by_torch("FSDP", FullyShardedDataParallel(network(), device_id=CPU))
model = FullyShardedDataParallel(network(), device_id=CPU, use_orig_params=True)
by_torch("FSDP with its own parameters", model, model.module[0], model.module[2])
# Rank 0's optimizer would hold nothing of the last layer, so it has one optimizer fewer.
model = FullyShardedDataParallel(network(), device_id=CPU, use_orig_params=True)
by_torch("FSDP with uneven optimizers", model, *[model.module[0], model.module[2]][: rank + 1])
for stage in (1, 2, 3):
    by_deepspeed(stage)

# From here on the ranks take different numbers of steps, so a needless collective would hang.
by_torch("apart", network(), steps=3 + rank)
own_group = [dist.new_group([each]) for each in (0, 1)][rank]
model = fully_shard(network(), mesh=DeviceMesh.from_group(own_group, "cpu"))
by_torch("apart, in subgroups", model, steps=3 + rank)
# Only one rank has a drop left for this one, and then neither may drop it.
by_torch("out of drops", fully_shard(network()))
Path(f"changed{rank}.json").write_text(json.dumps(changed))
dist.barrier()
dist.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
