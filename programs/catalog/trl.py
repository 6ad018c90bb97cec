"""TRL's bundled script for supervised fine-tuning, and a script for its GRPO."""

from program import SAVE_EVERY, STEPS, Failure, Program
from venvs import Install

_INSTALL = Install("trl", ("trl==1.20.0", "transformers==5.27.1"))
_PREPARE = ("python {inside}/make_data.py", "python {inside}/make_llama.py")
# One generation serves four steps, so that a save falls inside it.
_GRPO = f"""\
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

def reward(completions, **_):
    return [float(len(set(text))) for text in completions]

data = load_dataset("json", data_files="data/sums.json", split="train")
config = GRPOConfig(
    "out", use_cpu=True, bf16=False, max_steps={STEPS}, save_steps={SAVE_EVERY}, report_to="none",
    per_device_train_batch_size=4, num_generations=2, steps_per_generation=4,
    max_completion_length=6, learning_rate=1e-3,
)
trainer = GRPOTrainer("tiny", reward, config, data.rename_column("instruction", "prompt"))
trainer.train()
trainer.save_model()
"""

PROGRAMS = [
    Program(
        name="trl-sft",
        install=_INSTALL,
        prepare=_PREPARE,
        command=f"""
            trl sft --model_name_or_path tiny --dataset_name data/text --output_dir out --use_cpu
            --max_steps {STEPS} --save_steps {SAVE_EVERY} --logging_steps 5
            --per_device_train_batch_size 4 --learning_rate 1e-3 --report_to none
        """,
        weights=("out/model.safetensors",),
        failure=Failure("--dtype float16 --fp16"),
    ),
    Program(
        name="trl-grpo",
        install=_INSTALL,
        files={"train.py": _GRPO},
        prepare=_PREPARE,
        command="python train.py",
        weights=("out/model.safetensors",),
    ),
]
