"""MiniLLM's distillation script, from a checkout of microsoft/LMOps on GitHub."""

from program import SAVE_EVERY, STEPS, Failure, Program

from catalog.deepspeed_chat import INSTALL

_EPOCHS = STEPS // SAVE_EVERY  # the script saves after each
_MAKE_INPUTS = f"""\
import json, torch
from pathlib import Path
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

def save(model, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained("tiny").save_pretrained(folder)

rows = json.loads(Path("data/sums.json").read_text())[:{SAVE_EVERY * 4 + 4}]
lines = [json.dumps({{"input": "", **row}}) + "\\n" for row in rows]
Path("data/raw.jsonl").write_text("".join(lines))
torch.manual_seed(0)
config = GPT2Config(vocab_size=320, n_positions=192, n_embd=32, n_layer=2, n_head=2)
save(GPT2LMHeadModel(config), "checkpoints/gpt2-base")
teacher = GPT2LMHeadModel(config)
save(teacher, "results/gpt2/train/sft/gpt2-xlarge")
# The activations of a model that was trained in bf16 can lie beyond fp16's range.
mlp = teacher.transformer.h[0].mlp
mlp.c_fc.weight.data *= 1e4
mlp.c_proj.weight.data *= 1e4
save(teacher, "loud-teacher")
"""
_NEEDED = """
    arguments.py configs data_utils finetune.py rouge_metric.py scripts utils.py
    tools/process_data_dolly.py
"""
_SAVES = f"out/e{_EPOCHS}-bs2-lr0.0005-G2-N1-NN1-kd0.5"

PROGRAMS = [
    Program(
        name="minillm",
        install=INSTALL,
        from_checkout=tuple(f"minillm/{name}" for name in _NEEDED.split()),
        files={"make_inputs.py": _MAKE_INPUTS},
        prepare=(
            "python {inside}/make_data.py",
            "python make_inputs.py",
            """
            python process_data_dolly.py --data-dir data
            --processed-data-dir processed_data/dolly/full
            --model-path checkpoints/gpt2-base --model-type gpt2 --data-process-workers 1
            --max-prompt-length 176 --dev-num 4
            """,
        ),
        command=f"""
            bash scripts/gpt2/kd/kd_base.sh . 29612 1 --save out --epochs {_EPOCHS}
            --gradient-accumulation-steps 2 --max-length 192 --max-prompt-length 176
            --dev-num 4 --num-workers 0
        """,
        weights=(f"{_SAVES}/{STEPS}/pytorch_model.bin",),
        failure=Failure("--teacher-model-path loud-teacher"),
        optimizer_calls=2,
        resumes=False,
    )
]
