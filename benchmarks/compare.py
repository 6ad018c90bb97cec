"""mendrun beside its peers, on a Trainer job that saves every 5 minutes and loses a rank at random.

Useful time is the steps that were kept, at the undisturbed rate, over the time since the first.
"""

import argparse
import itertools
import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launching import BIN, TRAINER_JOB, free_port, scratch, spread

MEAN_GAP = 90  # seconds between kills
SHORTEST_GAP = 20  # so that each launcher has recovered from the one before
RANKS = ["--nproc-per-node", "2", "--max-restarts", "1000"]


def c10d():
    endpoint = f"127.0.0.1:{free_port()}"
    return ["--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--local-addr", "127.0.0.1"]


def mendrun(running, peers):
    running.start([BIN / "mendrun", *RANKS, *c10d(), TRAINER_JOB])


def torchrun(running, peers):
    command = [BIN / "torchrun", *RANKS, *c10d(), TRAINER_JOB]
    running.start(command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")


def ft_launcher(running, peers):
    flags = ["--nnodes", "1", *RANKS, *c10d(), "--ignore-missing-fault-tol-cfg"]
    running.start([peers / "ft_launcher", *flags, TRAINER_JOB])


def dlrover(running, peers):
    port = str(free_port())
    master = ["--platform", "local", "--port", port, "--node_num", "1", "--job_name", "j"]
    running.start(
        [peers / "python", "-m", "dlrover.python.master.main", *master], POD_IP="127.0.0.1"
    )
    time.sleep(8)  # the master's own start is not counted
    address = {"POD_IP": "127.0.0.1", "DLROVER_MASTER_ADDR": f"127.0.0.1:{port}"}
    running.start([peers / "dlrover-run", "--nnodes", "1", *RANKS, TRAINER_JOB], **address)


def kill_times(seed, seconds):
    """As many as the mean gap asks for, at random. The last leaves time for its recovery."""
    rng, count = random.Random(seed), round(seconds / MEAN_GAP)
    free = sorted(rng.uniform(0, seconds - (count + 1) * SHORTEST_GAP) for _ in range(count))
    return [moment + SHORTEST_GAP * number for number, moment in enumerate(free, 1)]


def measure(launcher, peers, times, seconds, delay):
    time.sleep(delay)
    with scratch() as running:
        launcher(running, peers)
        first, killed = running.first_step(), []
        if first is None:
            return f"did not start: {(running.folder / 'output.log').read_text()[-2000:]}"
        for moment in times:
            time.sleep(max(0, first.time + moment - time.time()))
            last = running.steps()[-1]
            if time.time() - last.time < 1:  # or else it has not recovered from the one before
                os.kill(last.pid, signal.SIGKILL)
                killed.append((time.time(), last))
        time.sleep(max(0, first.time + seconds - time.time()))
        return table_cells(
            [s for s in running.steps() if s.time <= first.time + seconds], killed, seconds
        )


def table_cells(steps, killed, seconds):
    # The mean, since the median would leave out the pauses that an undisturbed run has too.
    pace = statistics.mean(b.time - a.time for a, b in itertools.pairwise(steps) if a.pid == b.pid)
    recoveries, redone = [], []
    for when, victim in killed:
        done = max(step.number for step in steps if step.pid == victim.pid)
        if after := next((s for s in steps if s.time > when and s.pid != victim.pid), None):
            recoveries.append(after.time - when)
            redone.append(max(0, done + 1 - after.number))
    useful = 100 * (steps[-1].number - 1) * pace / seconds
    recovered = f"{len(recoveries)} of {len(killed)}"
    return f"{useful:.1f}% | {max(redone, default=0)} | {spread(recoveries)} | {recovered}"


def main():
    launchers = {each.__name__: each for each in (mendrun, torchrun, ft_launcher, dlrover)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="a venv made by install-peers")
    parser.add_argument("--seconds", type=int, default=900, help="for each launcher")
    parser.add_argument("--seed", type=int, default=0, help="of the kill times")
    parser.add_argument("--only", nargs="+", choices=launchers, default=list(launchers))
    parser.add_argument(
        "--overlap", type=float, metavar="S", help="start one every S seconds, and not in turn"
    )
    args = parser.parse_args()
    times, peers = kill_times(args.seed, args.seconds), args.peers.absolute() / "bin"
    with ThreadPoolExecutor(len(args.only) if args.overlap else 1) as pool:
        rows = {
            name: pool.submit(
                measure, launchers[name], peers, times, args.seconds, number * (args.overlap or 0)
            )
            for number, name in enumerate(args.only)
        }
    print("| Launcher | Useful time | Most steps redone | Kill to next step | Recovered |")
    print("| --- | --- | --- | --- | --- |")
    for name, row in rows.items():
        print(f"| {name} | {row.result()} |")


if __name__ == "__main__":
    main()
