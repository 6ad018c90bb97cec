"""How fast, and in how much memory, checkpoints are verified from the page cache.

Usage: python benchmarks/verify.py [--gigabytes 1 10] [--dir SCRATCH]
"""

import argparse
import re
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.process.helper import Helper

TENSOR_BYTES = 10_000_000
WRITERS = {
    "torch": torch.save,
    "safetensors": save_file,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
}


def write(format: str, count: int, path: Path) -> None:
    # Each tensor is a storage of its own, shifted along one array, so writing needs little RAM.
    numbers = np.random.default_rng(0).standard_normal(TENSOR_BYTES // 4 + count, np.float32)
    windows = [torch.from_numpy(numbers[i : i + TENSOR_BYTES // 4]) for i in range(count)]
    WRITERS[format]({f"layers.{i}.weight": window for i, window in enumerate(windows)}, path)


def seconds(verifier: Verifier, path: Path, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):  # the first starts the helper and fills the cache
        start = time.perf_counter()
        verdict = verifier.submit(path).result()
        times.append(time.perf_counter() - start)
        assert verdict.state is State.SOUND, verdict
    return statistics.median(times[1:])


def peak_mebibytes(verifier: Verifier) -> int:
    status = Path(f"/proc/{verifier.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--dir", help="where to write the checkpoints")
    options = parser.parse_args()
    for format in options.formats:
        for gigabytes in options.gigabytes:
            with (
                tempfile.TemporaryDirectory(dir=options.dir) as scratch,
                closing(Verifier(Helper)) as verifier,
            ):
                path = Path(scratch, "checkpoint")
                write(format, round(gigabytes * 1e9 / TENSOR_BYTES), path)
                took = seconds(verifier, path, 3)
                speed, peak = gigabytes / took, peak_mebibytes(verifier)
                print(f"{format:12}{gigabytes:5g} GB {took:6.2f} s {speed:5.2f} GB/s {peak:4} MiB")
    with (
        tempfile.TemporaryDirectory(dir=options.dir) as scratch,
        closing(Verifier(Helper)) as verifier,
    ):
        path = Path(scratch, "small.pt")
        torch.save({f"{i}.weight": torch.ones(64, 64) for i in range(16)}, path)
        print(f"16 small tensors: {seconds(verifier, path, 50) * 1000:.1f} ms")


if __name__ == "__main__":
    main()
