"""What rescue costs: each step of a healthy Trainer job, and a save of a 1 GB state."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from launching import BIN, TRAINER_JOB, scratch, spread

MIB = 2**20
WIDTH = 9200  # its square, times 12 bytes for each weight and Adam's moments, is 1 GB

# A step's time varies by more than the probe costs. The fastest block is the least disturbed.
STEPS = """
import time, torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).sum()}
class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__): times.append(time.perf_counter())
times, data = [], [{"x": torch.ones(1)}] * 10_000
settings = transformers.TrainingArguments(
    "out", per_device_train_batch_size=1, max_steps=6000, save_strategy="no",
    logging_strategy="no", disable_tqdm=True, use_cpu=True, report_to="none",
)
transformers.Trainer(Model(1, 1), settings, train_dataset=data, callbacks=[Clock()]).train()
print(min(b - a for a, b in zip(times, times[20:])) / 20 * 1e6)
"""


def step(args):
    launchers = {
        "plain": [],
        "rescue off": [BIN / "mendrun", "exec", "--mend-set", "rescue.enabled=false"],
        "rescue on": [BIN / "mendrun", "exec"],
    }
    if args.against:
        launchers["the other mendrun"] = [args.against, "exec"]
    found = {name: [] for name in launchers}
    for name in list(launchers) * args.repeats:
        with scratch() as running:
            command = [*launchers[name], sys.executable, "-c", STEPS]
            found[name].append(
                float(subprocess.check_output(command, cwd=running.folder).split()[-1])
            )
    print(
        "a Trainer step:", ", ".join(f"{name} {min(each):.0f} µs" for name, each in found.items())
    )


def peak_growth(process, during):
    """Of the memory that is not a file's, while `during` runs."""

    def own():
        info = process.memory_info()
        return info.rss - info.shared

    before, peak, thread = own(), 0, threading.Thread(target=during)
    thread.start()
    while thread.is_alive() and process.is_running():
        peak = max(peak, own() - before)
        time.sleep(0.01)
    return peak


def large(args):
    """The job's own saves and the rescues take turns in one process."""
    with scratch() as running:
        job = [TRAINER_JOB, "--width", str(WIDTH), "--step-seconds", "1", "--save-seconds", "5"]
        running.start([BIN / "mendrun", "exec", "--mend-dir", "run", sys.executable, *job])
        rank, growth = psutil.Process(running.first_step(lambda s: s.number > 5).pid), []
        save = [BIN / "mendrun", "save", "run"]
        idle = peak_growth(rank, lambda: time.sleep(4))
        for _ in range(args.repeats):
            growth.append(
                peak_growth(rank, lambda: subprocess.run(save, cwd=running.folder, check=True))
            )
            time.sleep(5)
        log = (running.folder / "output.log").read_text()
        events = map(json.loads, (running.folder / "run/events.jsonl").read_text().splitlines())
        rescues = [event["seconds"] for event in events if event["event"] == "rescued"]
    own = [float(seconds) for seconds in re.findall(r"own save: (\S+) s in out\n", log)]
    ratio = statistics.median(rescues) / statistics.median(own)
    print(f"a 1 GB state: own save {spread(own)}, rescue {spread(rescues)}: x{ratio:.2f}")
    print(
        f"memory rose by {max(growth) / MIB:.0f} MiB at most, and {idle / MIB:.0f} MiB in training"
    )


def main():
    parts = {part.__name__: part for part in (step, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--against",
        type=lambda path: Path(path).absolute(),
        metavar="MENDRUN",
        help="another installation's mendrun, to take turns with in `step`",
    )
    args = parser.parse_args()
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()
