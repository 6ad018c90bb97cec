"""DeepSpeed-Chat's steps 1 and 2, from a checkout of deepspeedai/DeepSpeedExamples on GitHub."""

from dataclasses import replace

from program import STEPS, Failure, Program
from venvs import Install

INSTALL = Install(
    "deepspeed-checkouts",
    packages=(
        "deepspeed==0.20.3",
        "transformers==4.57.6",
        "accelerate",
        "datasets",
        "peft",
        "protobuf",
        "rouge-score",
        "sentencepiece",
    ),
    stand_ins=("transformers.mpu",),  # all that MiniLLM's fork adds; for model parallelism
    shims=("deepspeed_on_cpu", "cuda_on_cpu"),
)
# It pads on the right whatever the files say, unless the path has "llama" and there is a pad token.
_MAKE_INPUTS = f"""\
import json, shutil
from pathlib import Path
from transformers import LlamaTokenizer

rows = json.loads(Path("data/preferences.json").read_text())
rows = [{{"prompt": row.pop("instruction"), **row}} for row in rows]
Path("data/train.json").write_text(json.dumps(rows[:{STEPS * 4}]))
Path("data/eval.json").write_text(json.dumps(rows[-8:]))
for side in ("left", "right"):
    folder = shutil.copytree("tiny", f"llama-{{side}}", ignore=shutil.ignore_patterns("token*"))
    LlamaTokenizer("pieces.model", pad_token="<pad>", padding_side=side).save_pretrained(folder)
"""
_CHAT = "applications/DeepSpeed-Chat"

_REWARD_MODEL = Program(
    name="deepspeed-chat",
    install=INSTALL,
    from_checkout=(f"{_CHAT}/dschat", f"{_CHAT}/training/step2_reward_model_finetuning/main.py"),
    files={"make_inputs.py": _MAKE_INPUTS},
    prepare=(
        "python {inside}/make_data.py",
        "python {inside}/make_llama.py",
        "python {inside}/make_pieces.py",
        "python make_inputs.py",
    ),
    command="""
        deepspeed --num_gpus 1 main.py --model_name_or_path llama-right
        --data_path local/jsonfile --data_split 0,1,0 --data_output_path tokenized
        --max_seq_len 32 --per_device_train_batch_size 2 --gradient_accumulation_steps 2
        --num_padding_at_beginning 0 --weight_decay 0.1 --dropout 0.0 --zero_stage 0
        --deepspeed --output_dir out
    """,
    weights=("out/pytorch_model.bin",),
    failure=Failure("--model_name_or_path llama-left"),
    resumes=False,
)
_FINE_TUNING = replace(
    _REWARD_MODEL,
    name="deepspeed-chat-sft",
    from_checkout=(f"{_CHAT}/dschat", f"{_CHAT}/training/step1_supervised_finetuning/main.py"),
    command="""
        deepspeed --num_gpus 1 main.py --model_name_or_path llama-right
        --data_path local/jsonfile --data_split 1,0,0 --data_output_path tokenized
        --max_seq_len 32 --per_device_train_batch_size 4 --gradient_accumulation_steps 2
        --num_train_epochs 2 --dropout 0.1 --zero_stage 2 --deepspeed --output_dir out
    """,
    failure=None,
    optimizer_calls=2,
)

PROGRAMS = [_FINE_TUNING, _REWARD_MODEL]
