"""LitGPT's full fine-tuning, and its adapter training, which has no code to resume."""

from dataclasses import replace

from program import SAVE_EVERY, STEPS, Failure, Program
from venvs import Install

_MODEL = """\
name: tiny
block_size: 256
vocab_size: 320
padded_vocab_size: 320
n_layer: 2
n_head: 2
n_embd: 32
"""
_MAKE_MODEL = """\
import torch
from litgpt import GPT, Config

torch.manual_seed(0)
torch.save(GPT(Config.from_file("tiny/model_config.yaml")).state_dict(), "tiny/lit_model.pth")
"""

_OPTIONS = f"""
    tiny --out_dir out --precision 32-true
    --data JSON --data.json_path data/sums.json --data.val_split_fraction 0.05
    --data.num_workers 0 --train.max_steps {STEPS} --train.save_interval {SAVE_EVERY}
    --train.global_batch_size 4 --train.micro_batch_size 2 --train.lr_warmup_steps 2
    --train.log_interval 10 --eval.max_iters 1 --eval.max_new_tokens 8
"""
_FULL = Program(
    name="litgpt",
    install=Install(
        "litgpt", ("litgpt==0.5.13", "lightning==2.6.6", "tokenizers<0.23", "requests")
    ),
    files={"tiny/model_config.yaml": _MODEL, "make_model.py": _MAKE_MODEL},
    prepare=("python {inside}/make_data.py", "python make_model.py"),
    command=f"litgpt finetune_full {_OPTIONS}",
    weights=("out/final/lit_model.pth",),
    failure=Failure("--precision 16-true"),
)
_ADAPTER = replace(
    _FULL,
    name="litgpt-adapter",
    command=f"litgpt finetune_adapter_v2 {_OPTIONS}",
    weights=("out/final/lit_model.pth.adapter_v2",),
    failure=None,
    resumes=False,
)

PROGRAMS = [_FULL, _ADAPTER]
