"""DeepSpeed's own fp16 mode, which overflows from step 16. It resumes from its `latest` file."""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

# DeepSpeed allows fp16 only on some CPUs, and would compile its own collectives for them.
type(get_accelerator()).is_fp16_supported = lambda _: True
deepspeed.comm.torch.build_shm_op = lambda: None

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", type=int)
args = parser.parse_args()
config = {
    "train_micro_batch_size_per_gpu": 16,
    "fp16": {"enabled": True, "initial_scale_power": 8},
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 10_000},
}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
if Path("out/latest").exists():
    engine.load_checkpoint("out")
done, dtype = engine.global_steps, next(model.parameters()).dtype

for step in range(done + 1, 61):
    inputs = torch.randn(16, 8) * (1e5 if step > 15 else 1)
    loss = (engine(inputs.to(engine.device, dtype)).float() - 1).square().mean()
    engine.backward(loss)
    engine.step()
    if step % 10 == 0:
        engine.save_checkpoint("out")

Path("result.json").write_text(
    json.dumps({"started_at": done, "dtype": str(dtype), "loss": loss.item()})
)
