"""What mendrun costs a job on a real GPU, and how soon that job trains again after a kill."""

import argparse
import itertools
import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from launching import scratch

JOB = [sys.executable, Path(__file__).with_name("gpu_job.py")]
MENDRUN = [sys.executable, "-m", "mendrun", "exec", "--mend-dir", "run"]
SECONDS = 6
SNAPSHOTS = 3
# Left alone, it would wait for minutes between two snapshots of this size.
IMPATIENT = """
import runpy, mendrun.rescue.schedule
mendrun.rescue.schedule.memory_interval = lambda *_: 5
runpy.run_module("mendrun", run_name="__main__")
"""


def step_times(steps):
    """Leaves out the first twenty steps, in which CUDA loads its kernels."""
    pairs = itertools.pairwise(steps[1:])
    return [(b.time - a.time) / (b.number - a.number) for a, b in pairs]


def events(running, kind):
    lines = (running.folder / "run/events.jsonl").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def train(running, command):
    running.start(command)
    if not running.first_step(lambda step: step.number >= 20):
        sys.exit((running.folder / "output.log").read_text())


def step(options):
    medians = []
    for launcher in ([], MENDRUN):
        with scratch() as running:
            train(running, [*launcher, *JOB, *options])
            time.sleep(SECONDS)
            medians.append(1000 * statistics.median(step_times(running.steps())))
    print(f"a step with {options}: {medians[1]:.2f} ms, and {medians[0]:.2f} without mendrun")


def snapshot(options):
    """A pause is how much longer ten steps took than they usually do."""
    with scratch() as running:
        train(running, [sys.executable, "-c", IMPATIENT, *MENDRUN[3:], *JOB, *options])
        while len(events(running, "rescued")) < SNAPSHOTS:
            for refusal in events(running, "not_rescued"):
                sys.exit(refusal["text"])
            time.sleep(0.2)
        time.sleep(3)
        steps = running.steps()
        times = step_times(steps)
        usual = statistics.median(times)
        pauses = [round(10 * (each - usual), 2) for each in times if each > 1.03 * usual]
        counted = [round(event["seconds"], 2) for event in events(running, "rescued")]
        print(
            f"timed snapshots with {options}: pauses of {pauses} s, which mendrun counts as"
            f" {counted} s, among steps of {1000 * usual:.0f} ms"
        )
        killed_at = time.time()
        os.kill(steps[-1].pid, signal.SIGKILL)
        resumed = running.first_step(lambda step: step.pid != steps[-1].pid)
        before = next((each.loss for each in steps if each.number == resumed.number), None)
        print(
            f"killed after step {steps[-1].number}; step {resumed.number} was done again"
            f" {resumed.time - killed_at:.1f} s later, with a loss of {resumed.loss}, for {before}"
        )


def main():
    parts = {part.__name__: part for part in (step, snapshot)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args, options = parser.parse_known_args()  # the others go to gpu_job.py
    for name in args.only:
        parts[name](options)


if __name__ == "__main__":
    main()
