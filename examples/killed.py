"""A two-rank Trainer job that saves every 500 steps. Once, on step 35, rank 0 is killed.

It knows nothing of mendrun.
"""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

KILLED_ON = 35


class Regressor(nn.Sequential):
    def forward(self, inputs, labels):
        marker = Path(args.output_dir, "was-killed")
        is_due = trainer.state.global_step + 1 == KILLED_ON and args.process_index == 0
        if is_due and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)  # a real step takes time
        return {"loss": nn.functional.mse_loss(super().forward(inputs).squeeze(-1), labels)}


parser = HfArgumentParser(TrainingArguments)
parser.set_defaults(use_cpu=True, ddp_backend="gloo", disable_tqdm=True, report_to="none")
parser.set_defaults(max_steps=60, logging_steps=10, learning_rate=1e-2)
(args,) = parser.parse_args_into_dataclasses()
set_seed(0)
data = [{"inputs": x, "labels": x.sum()} for x in torch.randn(1024, 16)]
model = Regressor(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
trainer = Trainer(model, args, train_dataset=data)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.accelerator.end_training()
