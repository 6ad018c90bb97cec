"""A Trainer job for two ranks that saves by the clock, and resumes from its newest checkpoint.

Rank 1 logs every step's time to steps.log.
"""

import argparse
import os
import time
from pathlib import Path

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--step-seconds", type=float, default=0.1)
parser.add_argument("--save-seconds", type=float, default=300, help="of training between saves")
parser.add_argument("--width", type=int, default=64)
args = parser.parse_args()


class Regressor(nn.Sequential):
    def forward(self, inputs, labels):
        time.sleep(args.step_seconds)
        return {"loss": nn.functional.mse_loss(super().forward(inputs).squeeze(-1), labels)}


class Log(TrainerCallback):
    def on_step_end(self, settings, state, control, **_):
        if settings.process_index == settings.world_size - 1:
            with open("steps.log", "a") as log:
                print(time.time(), os.getpid(), state.global_step, 0, file=log)


class TimedTrainer(Trainer):
    def _save_checkpoint(self, *given):
        began = time.perf_counter()
        super()._save_checkpoint(*given)
        print(f"own save: {time.perf_counter() - began} s in {self.args.output_dir}", flush=True)


def plain_cpu(storage, location, restore=torch.serialization.default_restore_location):
    """With several CPU ranks, Trainer loads its optimizer onto `cpu:0`, which torch refuses."""
    return restore(storage, "cpu")


torch.serialization.default_restore_location = plain_cpu
set_seed(0)
inputs = torch.randn(1024, 16)
width = args.width
model = Regressor(nn.Linear(16, width), nn.Linear(width, width), nn.Dropout(), nn.Linear(width, 1))
settings = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo" if "RANK" in os.environ else None,
    max_steps=10**7,
    save_steps=round(args.save_seconds / args.step_seconds),
    save_total_limit=1,
    report_to="none",
    disable_tqdm=True,
)
data = [{"inputs": x, "labels": x.sum()} for x in inputs]
trainer = TimedTrainer(model, settings, train_dataset=data, callbacks=[Log()])
trainer.train(get_last_checkpoint("out") if Path("out").is_dir() else None)
