"""What mendrun costs a healthy job, beside plain torchrun, and how fast it recovers."""

import argparse
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from launching import BIN, JOB, scratch, spread

RANKS = ["--standalone", "--nproc-per-node", "2"]
MIB = 2**20

# The same loop runs with and without the probe. The fastest block is the least disturbed.
STEPS = """
import time, torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
def block():
    start = time.perf_counter()
    for _ in range(200):
        weight.sum().backward()
        optimizer.step()
    return (time.perf_counter() - start) / 200
print(min(block() for _ in range(100)) * 1e6)
"""
# Every hook that a data-parallel step meets. The other rank is torch's fake one, which never waits.
DDP_STEPS = """
import sys, time, torch
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), init_sync=False)
def reduce(state, bucket):
    (done := torch.futures.Future()).set_result(bucket.buffer())
    return done
reduce.__module__ = "default_hooks"  # or the probe would not compare the replicas
model.register_comm_hook(None, reduce)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
batches = iter(torch.utils.data.DataLoader([torch.zeros(1)] * 20_000, batch_size=None))
if sys.argv[1:] and "_mendrun_probe" in sys.modules:
    sys.modules["_mendrun_probe.device"].HostClock.gap = 0
def block():
    start = time.perf_counter()
    for _ in range(200):
        model(next(batches)).backward()
        optimizer.step()
    return (time.perf_counter() - start) / 200
print(min(block() for _ in range(60)) * 1e6)
"""
FLOOD = """
import os, sys
line = b"{'loss': '0.4878', 'grad_norm': '1.2345', 'learning_rate': '4.2e-05', 'epoch': '1.5'}\\n"
lines = line * 1000
for _ in range(int(sys.argv[1]) // 1000):
    os.write(1, lines)
"""


def launch(args):
    for flags, title in (([], "Trainer imported"), (["--light"], "torch alone")):
        times = {"torchrun": [], "mendrun": []}
        for name in list(times) * args.repeats:
            with scratch() as running:
                running.start([BIN / name, *RANKS, JOB, *flags])
                times[name].append(running.first_step().time - running.started)
        plain, ours = map(statistics.median, times.values())
        print(f"launch to first step, {title}: torchrun {spread(times['torchrun'])},", end=" ")
        print(f"mendrun {spread(times['mendrun'])}: {ours - plain:+.2f} s, x{ours / plain:.3f}")


def probe(args):
    probe_cost(args, "per step", STEPS)
    probe_cost(args, "per step of DDP with a DataLoader", DDP_STEPS)
    probe_cost(args, "per such step when each is timed", DDP_STEPS, "all")


def probe_cost(args, title, *code):
    def microseconds(*launcher):
        with scratch() as running:
            command = [*launcher, sys.executable, "-c", *code]
            return float(subprocess.check_output(command, cwd=running.folder))

    launchers = [(), *((each, "exec") for each in (BIN / "mendrun", args.against) if each)]
    rounds = [[microseconds(*each) for each in launchers] for _ in range(args.repeats)]
    plain, ours, *others = map(min, zip(*rounds, strict=True))
    print(f"the probe, {title}: {ours - plain:.1f} µs ({plain:.1f} without it, {ours:.1f} with)")
    for other in others:
        print(f"  the other mendrun's: {other - plain:.1f} µs")


def overflow(args):
    cures, colds = [], []
    for _ in range(args.repeats):
        with scratch() as running:
            running.start([BIN / "mendrun", *RANKS, JOB, "--precision", "fp16"])
            colds.append(running.first_step().time - running.started)
            time.sleep(args.settle)
            (running.folder / "overflow").touch()
            bad = running.first_step(lambda step: not math.isfinite(step.loss))
            cures.append(
                running.first_step(lambda s, bad=bad: s.pid != bad.pid and s.time > bad.time).time
                - bad.time
            )
    share = statistics.median(cures) / statistics.median(colds)
    print(f"first NaN to next good step: {spread(cures)}, {share:.2f} of a cold launch")


def mendruns(args):
    return {"this mendrun": BIN / "mendrun"} | ({"the other": args.against} if args.against else {})


def interleaved(args, title, unit, measure):
    """`measure` gets a job that has trained long enough for its standby to be ready."""
    values = {name: [] for name in mendruns(args)}
    for name, mendrun in list(mendruns(args).items()) * args.repeats:
        with scratch() as running:
            supervisor = running.start([mendrun, *RANKS, JOB])
            running.first_step()
            time.sleep(args.settle)
            values[name].append(measure(running, supervisor))
    print(f"{title}:", ", ".join(f"{name} {spread(found, unit)}" for name, found in values.items()))


def kill(args):
    def seconds(running, _):
        victim, killed = running.steps()[-1].pid, time.time()
        psutil.Process(victim).kill()
        return running.first_step(lambda step: step.pid != victim).time - killed

    interleaved(args, "kill to next step", "s", seconds)


def memory(args):
    interleaved(args, "supervisor's memory", "MiB", lambda _, ours: ours.memory_info().rss / MIB)


def idle(args):
    for period, title in (("10", "two saves a second"), ("10000", "between saves")):
        with scratch() as running:
            supervisor = running.start([BIN / "mendrun", *RANKS, JOB, "--period", period])
            running.first_step()
            time.sleep(args.settle)
            share, size = supervisor.cpu_percent(interval=20), supervisor.memory_info().rss
            print(f"supervisor, {title}: {size / MIB:.0f} MiB, {share:.2f}% of a core")
            helpers(supervisor)


def helpers(supervisor):
    for child in supervisor.children():
        tree = [child, *child.children(recursive=True)]
        is_standby = any("MENDRUN_STANDBY" in process.environ() for process in tree)
        name = "verifier" if "_serve" in child.cmdline() else "standby" if is_standby else "guard"
        own = sum(process.memory_full_info().uss for process in (tree if is_standby else [child]))
        print(f"  {name}: {own / MIB:.0f} MiB of its own")


def relay(_):
    for lines in (1_000_000, 10_000_000):
        with scratch() as running:
            command = [BIN / "mendrun", "exec", sys.executable, "-c", FLOOD, str(lines)]
            process = psutil.Popen(command, cwd=running.folder, stdout=subprocess.PIPE, bufsize=0)
            size, peak, start = len(process.stdout.read(MIB)), 0, time.monotonic()
            while chunk := process.stdout.read(MIB):
                size, end = size + len(chunk), time.monotonic()
                if size % (16 * MIB) < len(chunk):
                    peak = max(peak, process.memory_info().rss)
            process.wait()
        print(
            f"relay of {lines:,} lines: {size / (end - start) / 1e6:.0f} MB/s, {peak / MIB:.0f} MiB"
        )


def main():
    parts = {part.__name__: part for part in (launch, probe, kill, memory, idle, overflow, relay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--against",
        type=lambda path: Path(path).absolute(),
        metavar="MENDRUN",
        help="another installation's mendrun, to take turns with in `probe`, `kill` and `memory`",
    )
    parser.add_argument("--settle", type=float, default=15, help="seconds of training beforehand")
    args = parser.parse_args()
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()
