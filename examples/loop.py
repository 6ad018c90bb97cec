"""A two-rank loop with no code to save or resume. With --kill, rank 0 is killed once, on step 35.

It knows nothing of mendrun. It ends by writing a digest of its weights.
"""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

KILLED_ON = 35


def main(args):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rows = torch.randn(240, 16)
    loader = DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows))
    layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    step = 0
    for epoch in range(4):
        loader.sampler.set_epoch(epoch)
        for inputs in loader:
            step += 1
            if args.kill and step == KILLED_ON and dist.get_rank() == 0:
                die_once(args.output_dir / "was-killed")
            time.sleep(0.05)  # a real step takes time
            nn.functional.mse_loss(model(inputs).squeeze(-1), inputs.sum(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    if dist.get_rank() == 0:
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        (args.output_dir / "weights.txt").write_text(hashlib.sha256(weights).hexdigest() + "\n")
    dist.destroy_process_group()


def die_once(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output_dir", type=Path, default=Path("out"))
parser.add_argument("--kill", action="store_true")
arguments = parser.parse_args()
arguments.output_dir.mkdir(parents=True, exist_ok=True)
main(arguments)
