"""How soon a rank that is 30% slower is named, and whether healthy jobs on busy cores are not."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from launching import BIN, scratch

JOB = Path(__file__).parents[1] / "tests/jobs/paced.py"
SLOW = [
    "ddp --slow 1:compute",
    "ddp --slow 1:compute --spin --steps 300",
    "ddp --slow 0:data",
    "ddp --slow 1:data --workers 2",
    "no_loader --slow 1:data",
    "accumulation --slow 0:compute",
    "by_hand --slow 1:compute",
    "compiled --slow 1:compute",
    "fsdp --slow 1:compute",
    "accelerate --slow 1:data",
    "deepspeed --slow 1:compute",
    "trainer --slow 1:compute",
    "lightning --slow 1:data",
]
HEALTHY = [
    "ddp --workers 2",
    "ddp --spin",
    "ddp --spin --seconds 0.005 --steps 600",
    "ddp --spin --workers 1",
    "ddp --spin --logging",
    "ddp --uneven always",
    "ddp --spin --uneven always",
    "ddp --spin --uneven random",
    "no_loader --logging",
    "no_loader --spin --uneven always",
    "accumulation --spin --uneven random",
    "by_hand --spin --logging",
    "pipeline",
    "pipeline --spin",
    "compiled --spin",
    "fsdp --spin --logging",
    "accelerate --spin --uneven always",
    "deepspeed --spin --logging",
    "trainer --spin",
    "lightning --spin --logging",
]


def run(arguments, steps):
    """The warnings about ranks, and the events that name a slow one."""
    with scratch() as running:
        launch = ["--mend-dir", "run", "--mend-set", "standby=false", "--standalone"]
        job = ["--nproc-per-node", "2", JOB, "--steps", str(steps), *arguments.split()]
        if running.start([BIN / "mendrun", *launch, *job]).wait() != 0:
            sys.exit(f"{arguments} failed")
        lines = (running.folder / "run/events.jsonl").read_text().splitlines()
    events = [json.loads(line) for line in lines]
    warnings = [event["text"] for event in events if event["event"] == "warning"]
    return warnings, [event for event in events if event["event"] == "slow_rank"]


def slow(cases):
    for arguments in SLOW[cases]:
        _, named = run(arguments, 60)
        found = [f"rank {each['rank']}, {each['phase']}, on step {each['step']}" for each in named]
        print(f"{arguments}: {'; '.join(found) or 'not named'}", flush=True)


def healthy(cases):
    """One more process than the ranks leave room for, so that their shares of a core differ."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            for arguments in HEALTHY[cases]:
                print(
                    f"{arguments}: {run(f'--seconds 0.03 {arguments}', 100)[0] or 'no warning'}",
                    flush=True,
                )
        finally:
            hog.kill()


def main():
    parts = {part.__name__: part for part in (slow, healthy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--cases", type=int, nargs=2, default=[0, None], metavar=("FROM", "TO"))
    args = parser.parse_args()
    for name in args.only:
        parts[name](slice(*args.cases))


if __name__ == "__main__":
    main()
