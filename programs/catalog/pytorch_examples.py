"""Two programs with no code to resume, from a checkout of https://github.com/pytorch/examples."""

from program import EPOCHS, SAVE_EVERY, Program
from venvs import Install

INSTALL = Install(
    "vision-checkouts",
    packages=("numpy", "pillow", "pyyaml", "huggingface-hub", "safetensors"),
    without_dependencies=("torchvision==0.29.1",),
    shims=("torchvision_in_python",),
)
_WORDS = f"""\
import os, random

random.seed(0)
os.makedirs("words"), os.makedirs("out")
for split, lines in (("train", {SAVE_EVERY} * 2), ("valid", 4), ("test", 4)):
    with open(f"words/{{split}}.txt", "w") as file:
        for _ in range(lines):
            print(*random.choices("abcdefgh", k=9), file=file)
"""

PROGRAMS = [
    Program(
        name="word-language-model",
        install=INSTALL,
        from_checkout=tuple(f"word_language_model/{n}.py" for n in ("main", "model", "data")),
        files={"make_words.py": _WORDS},
        prepare=("python make_words.py",),
        command=f"""
            python main.py --data words --emsize 8 --nhid 8 --batch_size 4 --bptt 5 --lr 0.01
            --epochs {EPOCHS} --use-optimizer --save out/model.bin
        """,
        weights=("out/model.bin",),
        resumes=False,
    ),
    Program(
        name="dcgan",
        install=INSTALL,
        from_checkout=("dcgan/main.py",),
        command=f"""
            python main.py --dataset fake --workers 1 --batchSize {1000 // SAVE_EVERY} --ngf 2
            --ndf 2 --niter {EPOCHS} --manualSeed 0 --outf out
        """,
        weights=(f"out/netG_epoch_{EPOCHS - 1}.pth",),
        weights_key="",
        optimizer_calls=2,
        resumes=False,
    ),
]
