"""Trains one model after another under DDP. Each has its case's name in its weights' names."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
earlier = []  # a finished model may live on, whenever Python would collect it


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.add_module(case, nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
        self.words = nn.Embedding(1000, 4, max_norm=1.0)
        self.own = nn.Parameter(torch.ones(()))
        self._ddp_params_and_buffers_to_ignore = ["own", ".own"]

    def forward(self, words):
        return (self.own * next(self.children())(self.words(words)) - 1).square().mean()


def train(case, steps=35):
    model = Net(case)
    ddp = DistributedDataParallel(model, broadcast_buffers=False)
    earlier.append(ddp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if case == "sharded_optimizer":
        shared = [weight for weight in model.parameters() if weight is not model.own]
        optimizer = ZeroRedundancyOptimizer(shared, torch.optim.SGD, lr=0.01)
    if hook := {"own_hook": debugging_hooks.noop_hook, "missed": default_hooks.allreduce_hook}.get(
        case
    ):
        ddp.register_comm_hook(None, hook)
    for epoch in range(2 if case == "join" else 1):
        with ddp.join() if case == "join" else contextlib.nullcontext():
            for step in range(1, steps + 1 - 5 * rank * (case == "join" and not epoch)):
                take_step(case, step, ddp, optimizer)


def take_step(case, step, ddp, optimizer):
    model, words = ddp.module, torch.randint(1000, (8,))
    skips_sync = case == "local_sgd" or (case == "missed" and step == 12)
    with ddp.no_sync() if skips_sync else contextlib.nullcontext():
        (model if case == "bypassed" else ddp)(words).backward()
    optimizer.step()
    model.zero_grad()
    if case == "local_sgd" and step % 25 == 0:
        for weight in model.parameters():
            dist.all_reduce(weight.data.div_(2))
    if case == "flipped" and step == 12 and rank == 1:
        model.flipped[2].weight.data.view(torch.int32)[0, 3] ^= 1 << 12
    if case == "swapped_for_saves" and rank == 0:
        kept = [weight.detach().clone() for weight in model.parameters()]
        nn.init.zeros_(model.swapped_for_saves[0].weight)
        torch.save(model.state_dict(), "swapped.pt")
        for weight, values in zip(model.parameters(), kept, strict=True):
            weight.data.copy_(values)


torch.manual_seed(rank)
HEALTHY = ["plain", "sharded_optimizer", "own_hook", "join", "local_sgd", "swapped_for_saves"]
for case in [*HEALTHY, "flipped", "missed", "bypassed"]:
    train(case)
dist.barrier()
dist.destroy_process_group()
