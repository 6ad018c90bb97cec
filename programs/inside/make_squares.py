"""Writes COUNT pictures of a square to data/, each with a caption and a bounding box."""

import random
import sys
from pathlib import Path

from PIL import Image

SIZE = 32
COLORS = ("red", "green", "blue", "yellow")


def write_square(name, rng):
    """Writes one picture and its box, and returns its row in the table of captions."""
    color = rng.choice(COLORS)
    side = rng.randrange(10, 20)
    left = rng.randrange(SIZE - side)
    top = rng.randrange(SIZE - side)
    picture = Image.new("RGB", (SIZE, SIZE))
    picture.paste(color, (left, top, left + side, top + side))
    picture.save(f"data/images/{name}.png")
    box = " ".join(str(pixels / SIZE) for pixels in (left + side / 2, top + side / 2, side, side))
    Path(f"data/labels/{name}.txt").write_text(f"0 {box}\n")
    return f"data/images/{name}.png\ta {color} square of {side} pixels\n"


def main():
    Path("data/images").mkdir(parents=True)
    Path("data/labels").mkdir()
    rng = random.Random(0)
    rows = [write_square(name, rng) for name in range(int(sys.argv[1]))]
    Path("data/captions.tsv").write_text("filepath\ttitle\n" + "".join(rows))


if __name__ == "__main__":
    main()
