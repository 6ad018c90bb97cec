"""timm's training script, from a checkout of huggingface/pytorch-image-models on GitHub."""

from program import EPOCHS, SAVE_EVERY, Program

from catalog.pytorch_examples import INSTALL

BATCH_SIZE = 4
MAKE_IMAGES = f"""\
import os, numpy
from PIL import Image

random = numpy.random.default_rng(0)
for split, count in (("train", {SAVE_EVERY * BATCH_SIZE}), ("val", 4)):
    for number in range(count):
        os.makedirs(folder := f"data/{{split}}/{{number % 2}}", exist_ok=True)
        pixels = random.integers(256, size=(40, 40, 3), dtype="uint8")
        Image.fromarray(pixels).save(f"{{folder}}/{{number}}.png")
"""

PROGRAMS = [
    Program(
        name="timm",
        install=INSTALL,
        from_checkout=("train.py", "timm"),
        files={"make_images.py": MAKE_IMAGES},
        prepare=("python make_images.py",),
        command=f"""
            python train.py --data-dir data --model test_resnet --num-classes 2 --img-size 32
            --device cpu -b {BATCH_SIZE} -j 1 --epochs {EPOCHS} --warmup-epochs 1 --model-ema
            --mixup 0.2 --output out --experiment tiny
        """,
        weights=("out/tiny/last.pth.tar",),
        weights_key="state_dict",
        resumes_exactly=False,  # by itself, since it saves no random state
    )
]
