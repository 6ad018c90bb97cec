"""mendrun beside its peers, on a hand-written loop that loses a rank at random.

Lost time is the whole time since the first step, less the steps that were kept at their usual pace.
So it counts restarts, redone steps and saves. Each peer's job saves at Young's interval for that
failure rate, which is the best one. Under mendrun the job saves nothing by itself. The
undisturbed job has neither kills nor saves, and so shows what the machine's noise adds to each row.
"""

import argparse
import itertools
import math
import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launching import BIN, LOOP_JOB, free_port, scratch, spread

SHORTEST_GAP = 60  # between two kills, so that staggered runs do not restart at the same time
RANKS = ["--nproc-per-node", "2", "--max-restarts", "1000"]


def c10d():
    endpoint = f"127.0.0.1:{free_port()}"
    return ["--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--local-addr", "127.0.0.1"]


def mendrun(running, peers, job):
    running.start([BIN / "mendrun", *RANKS, *c10d(), *job])


def torchrun(running, peers, job):
    command = [BIN / "torchrun", *RANKS, *c10d(), *job]
    running.start(command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")


def ft_launcher(running, peers, job):
    flags = ["--nnodes", "1", *RANKS, *c10d()]
    running.start([peers / "ft_launcher", *flags, *job])


def dlrover(running, peers, job):
    port = str(free_port())
    master = ["--platform", "local", "--port", port, "--node_num", "1", "--job_name", "j"]
    running.start(
        [peers / "python", "-m", "dlrover.python.master.main", *master], POD_IP="127.0.0.1"
    )
    time.sleep(8)  # the master's own start is not counted
    address = {"POD_IP": "127.0.0.1", "DLROVER_MASTER_ADDR": f"127.0.0.1:{port}"}
    running.start([peers / "dlrover-run", "--nnodes", "1", *RANKS, *job], **address)


def undisturbed(running, peers, job):
    torchrun(running, peers, job)


def kill_times(seed, seconds, mean_gap):
    """As many as the mean gap asks for, at random. The last leaves time for its recovery."""
    rng, count = random.Random(seed), round(seconds / mean_gap)
    free = sorted(rng.uniform(0, seconds - (count + 0.5) * SHORTEST_GAP) for _ in range(count))
    return [moment + SHORTEST_GAP * number for number, moment in enumerate(free, 1)]


def save_seconds(job):
    with scratch() as running:
        torchrun(running, None, [*job, "--save-seconds", "0.5"])
        running.first_step(lambda step: step.number > 12)
        return statistics.median(map(float, (running.folder / "saves.log").read_text().split()))


def measure(launcher, peers, job, times, seconds, delay):
    time.sleep(delay)
    with scratch() as running:
        launcher(running, peers, job)
        first, killed = running.first_step(), []
        if first is None:
            return f"did not start: {(running.folder / 'output.log').read_text()[-2000:]}"
        for moment in times:
            time.sleep(max(0, first.time + moment - time.time()))
            os.kill((last := running.steps()[-1]).pid, signal.SIGKILL)
            killed.append((time.time(), last))
        time.sleep(max(0, first.time + seconds - time.time()))
        return table_cells(
            [s for s in running.steps() if s.time <= first.time + seconds], killed, seconds
        )


def table_cells(steps, killed, seconds):
    pace = statistics.median(
        b.time - a.time for a, b in itertools.pairwise(steps) if a.pid == b.pid
    )
    recoveries, redone = [], []
    for when, victim in killed:
        done = max(step.number for step in steps if step.pid == victim.pid)
        if after := next((s for s in steps if s.time > when and s.pid != victim.pid), None):
            recoveries.append(after.time - when)
            redone.append(max(0, done + 1 - after.number))
    lost = seconds - (steps[-1].number - 1) * pace
    recovered = f"{len(recoveries)} of {len(killed)}"
    return (
        f"{lost:.1f} s, {lost / seconds:.1%} | {sum(redone)} | {spread(recoveries)} | {recovered}"
    )


def compare(mean_gap, launchers, args):
    storage = ["--storage", str(args.storage)] if args.storage else []
    jobs = {engine: [LOOP_JOB, "--engine", engine, *storage] for engine in args.engine}
    times, peers = kill_times(args.seed, args.seconds, mean_gap), args.peers.absolute() / "bin"
    print(f"\n{len(times)} kills in {args.seconds} s.")
    saving = {}
    for engine, job in jobs.items():
        interval = math.sqrt(2 * (cost := save_seconds(job)) * mean_gap)
        saving[engine] = [*job, "--save-seconds", str(interval)]
        print(f"{engine}: a save takes {cost:.2f} s, so the peers save every {interval:.0f} s.")
    pairs = list(itertools.product(launchers, jobs))
    with ThreadPoolExecutor(len(pairs) if args.overlap else 1) as pool:
        rows = {}
        for number, (launcher, engine) in enumerate(pairs):
            job = jobs[engine] if launcher in (mendrun, undisturbed) else saving[engine]
            kills = [] if launcher is undisturbed else times
            delay = number * (args.overlap or 0)
            rows[engine, launcher.__name__] = pool.submit(
                measure, launcher, peers, job, kills, args.seconds, delay
            )
    print("\n| Job | Launcher | Time lost | Steps redone | Kill to next step | Recovered |")
    print("| --- | --- | --- | --- | --- | --- |")
    for (engine, name), row in sorted(rows.items()):
        print(f"| {engine} | {name} | {row.result()} |", flush=True)


def main():
    functions = (undisturbed, mendrun, torchrun, ft_launcher, dlrover)
    launchers = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="a venv made by install-peers")
    parser.add_argument("--seconds", type=int, default=600, help="for each launcher")
    parser.add_argument("--engine", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"])
    parser.add_argument(
        "--gap", nargs="+", type=int, default=[100, 300], help="mean seconds between kills"
    )
    parser.add_argument("--storage", type=float, help="MB/s that saves get; the disk's by default")
    parser.add_argument("--seed", type=int, default=0, help="of the kill times")
    parser.add_argument("--only", nargs="+", choices=launchers, default=list(launchers))
    parser.add_argument(
        "--overlap", type=float, metavar="S", help="start one every S seconds, and not in turn"
    )
    args = parser.parse_args()
    for gap in args.gap:
        compare(gap, [launchers[name] for name in args.only], args)


if __name__ == "__main__":
    main()
