"""A detector under Ultralytics, set by train.yaml. It resumes from last.pt if that is there."""

from pathlib import Path

import torch
from ultralytics import YOLO

LAST = Path("out/detect/train/weights/last.pt")


def main():
    if LAST.exists():
        model = YOLO(LAST)
        model.train(resume=True)
    else:
        model = YOLO("tiny.yaml")
        model.train(cfg="train.yaml")
    # Ultralytics' own saves hold the time of day, and only its own classes can load them.
    torch.save({"model": model.trainer.model.state_dict()}, "out/final.pt")


if __name__ == "__main__":
    main()
