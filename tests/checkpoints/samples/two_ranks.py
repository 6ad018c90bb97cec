"""Writes the checkpoints of DeepSpeed and FSDP. Runs on two ranks."""

import math
import os

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny import language_model, run_trainer
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def network(width=7):
    """Its sizes are odd, so that the shards need padding."""
    model = nn.Sequential(nn.Linear(5, width), nn.Linear(width, 3))
    model.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
    return model


def save_deepspeed(folder, stage, dtype):
    model = network()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "bf16": {"enabled": dtype == torch.bfloat16},
    }
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(3):
        engine.backward(engine(torch.randn(2, 5, dtype=dtype)).sum())
        engine.step()
    engine.save_checkpoint(folder)
    if dist.get_rank() == 1 or stage == 0:
        next(iter(optimizer.state.values()))["exp_avg"].view(-1)[0] = math.nan
    engine.save_checkpoint(f"{folder}_nan")


def fsdp_state(width=7):
    model = fully_shard(network(width), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 5)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optim": moments, "step": 30, "best_loss": torch.tensor(math.inf)}


def save_fsdp():
    state = fsdp_state()
    dcp.save(state, checkpoint_id="dcp")
    dcp.save(state, checkpoint_id="dcp_per_rank", use_collectives=False)
    writer = dcp.FileSystemWriter(
        "dcp_safetensors", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(state, storage_writer=writer)
    dcp.save(fsdp_state(width=99), checkpoint_id="dcp_wider")
    dcp.save({"model": state["model"]}, checkpoint_id="dcp_weights")
    dcp.save({"optimizer": state["optim"]}, checkpoint_id="dcp_optimizer")
    torch.save(state, f"dtensor_{dist.get_rank()}.pt")
    if dist.get_rank() == 1:
        state["model"]["0.weight"].to_local()[0, 0] = math.nan
    dcp.save(state, checkpoint_id="dcp_nan")
    torch.save(state, f"dtensor_nan_{dist.get_rank()}.pt")


deepspeed.init_distributed("gloo")
save_fsdp()
for stage in range(4):
    save_deepspeed(f"zero{stage}", stage, torch.float32)
    save_deepspeed(f"zero{stage}_bf16", stage, torch.bfloat16)
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
run_trainer("trainer", language_model(), deepspeed=config, ddp_backend="gloo")
dist.barrier()
os._exit(0)  # gloo's threads sometimes abort the interpreter as it ends
