"""What verifying a checkpoint costs a job that keeps every core busy."""

import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.process.helper import Helper

MIB, SECONDS, ROUNDS = 2**20, 5, 3
RATES = {"no reading": None, "100 MiB/s": 100 * MIB, "500 MiB/s": 500 * MIB, "no limit": 0}


def count_steps(_):
    torch.set_num_threads(1)
    matrix, steps, end = torch.randn(512, 512), 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        matrix.mm(matrix)
        steps += 1
    return steps


def measure(pool, path, rate):
    """The job's steps, and the MiB that were read in a second."""
    job, read = pool.map_async(count_steps, range(os.cpu_count()), 1), 0
    verifier = Verifier(Helper, rate=rate or 0)
    while rate is not None and not job.ready():
        verdict = verifier.submit(path)
        while not (verdict.done() or job.ready()):
            job.wait(0.05)
        read += path.stat().st_size if verdict.done() else verifier.progress[0]
    verifier.close()
    return sum(job.get()), read / MIB / SECONDS


def main():
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool() as pool:
        path = Path(folder, "ckpt.pt")
        torch.save({"model": {"layer.weight": torch.ones(256 * MIB)}}, path)
        rounds = [{n: measure(pool, path, r) for n, r in RATES.items()} for _ in range(ROUNDS)]
    for name in RATES:
        speed = statistics.median(each[name][0] / each["no reading"][0] for each in rounds)
        read = statistics.median(each[name][1] for each in rounds)
        print(f"{name}: the job at {speed:.1%} of its speed, {read:.0f} MiB read in a second")


if __name__ == "__main__":
    main()
