"""Reads a few of a run's losses, in a time that does not grow with the run."""

import math
from contextlib import suppress
from pathlib import Path

from mendrun.record.folder import RunFolder

_SAMPLES = 400  # of one attempt
_ROW_BYTES = 64  # no row is longer
_MOST_ATTEMPTS = 20

Point = tuple[int, float]  # a step and its loss


def last_loss(folder: RunFolder, attempts: int) -> float | None:
    rows = (_sample(folder.losses(number), 2) for number in range(attempts, 0, -1))
    return next((each[-1][1] for each in rows if each), None)


def loss_curve(folder: RunFolder, attempts: int) -> list[Point]:
    """The finite losses of the steps that were kept."""
    curve: list[Point] = []
    for number in range(max(0, attempts - _MOST_ATTEMPTS), attempts):
        if rows := _sample(folder.losses(number + 1), _SAMPLES):
            curve = [point for point in curve if point[0] < rows[0][0]] + rows
    return [point for point in curve if math.isfinite(point[1])]


def _sample(path: Path, count: int) -> list[Point]:
    """Rows that are spread over the file, with its last whole one."""
    lines: list[bytes] = []
    with suppress(OSError), path.open("rb", buffering=0) as file:
        last = path.stat().st_size - 3 * _ROW_BYTES
        if last < count * _ROW_BYTES:
            lines = file.read().split(b"\n")[:-1]
        else:
            lines = file.read(_ROW_BYTES).split(b"\n")[:1]
            for index in range(1, count):
                file.seek(last * index // (count - 1))
                lines += file.read(3 * _ROW_BYTES).split(b"\n")[1:-1][-1:]
    rows = []
    for line in lines:
        with suppress(ValueError):  # torn by a full disk
            step, _, loss = line.split(b",")
            rows.append((int(step), float(loss)))
    return rows
