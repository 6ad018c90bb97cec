"""Ultralytics' `yolo train`. Its saves hold the EMA in fp16, and not the weights in training."""

from program import EPOCHS, SAVE_EVERY, Program
from venvs import Install

_BATCH_SIZE = 4
_MODEL = """\
nc: 1
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
head:
  - [[2], 1, Detect, [nc]]
"""

PROGRAMS = [
    Program(
        name="ultralytics",
        install=Install(
            "ultralytics",
            packages=(
                "matplotlib",
                "opencv-python-headless",
                "polars",
                "psutil",
                "pyyaml",
                "requests",
            ),
            without_dependencies=("ultralytics==8.4.190", "torchvision==0.29.1"),
            shims=("torchvision_in_python",),
        ),
        files={
            "tiny.yaml": _MODEL,
            "data.yaml": "{train: data/images, val: data/images, names: [square]}\n",
            # It downloads a missing font even when offline. With no plots, it never reads it.
            "settings/Ultralytics/Arial.ttf": "",
        },
        prepare=(
            f"python {{inside}}/make_squares.py {SAVE_EVERY * _BATCH_SIZE}",
            "yolo settings sync=False runs_dir=out",
        ),
        variables={
            "YOLO_OFFLINE": "1",
            "YOLO_AUTOINSTALL": "0",
            "YOLO_CONFIG_DIR": "{folder}/settings",
            "ULTRALYTICS_API_KEY": "",
        },
        loopback_only=True,
        command=f"""
            yolo detect train model=tiny.yaml data=data.yaml pretrained=False device=cpu amp=False
            epochs={EPOCHS} batch={_BATCH_SIZE} nbs={_BATCH_SIZE} imgsz=32 optimizer=AdamW lr0=1e-3
            workers=0 plots=False
        """,
        weights=("out/detect/*/weights/last.pt",),
        weights_key=None,
        last_epoch=rf"\b{EPOCHS}/{EPOCHS} +0G",
        resumes_exactly=False,
    )
]
