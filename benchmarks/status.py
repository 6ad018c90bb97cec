"""Times `mendrun status` on a made-up run of 1,000 ranks, and the leader's comparison of them."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from launching import BIN, spread

from mendrun.monitor.ranks.comparison import Comparer, NodeReport
from mendrun.monitor.ranks.paces import CoreUse, Pace, Split, Spread, Workload
from mendrun.record.folder import RunFolder
from mendrun.record.journal import Journal
from mendrun.record.live import Checkpoint, LiveStatus, RankRow, Slow, to_json
from mendrun.record.summary import AttemptSummary, Summary

RANKS, SLOW_RANK, REPEATS = 1000, 777, 7


def times(rank):
    return (0.312345 if rank == SLOW_RANK else 0.012345, 0.8 + rank / 1e6, 0.312345)


def make_run(root, per_node):
    """Returns the leader's folder, which stays locked for as long as it is kept."""
    rows = [RankRow(n, n // per_node, 12_345, times(n), times(n)) for n in range(RANKS)]
    for node in reversed(range(RANKS // per_node)):
        folder = RunFolder(root / f"node-{node}" if node else root)
        folder.claim()
        folder.lease.release()
        attempts = [AttemptSummary(started=time.time())]
        journal = Journal(folder, Summary(command=["torchrun"], attempts=attempts), print)
        for step in range(1 if node else 1000):
            journal.event("checkpoint", path=f"out/{step}.pt", step=step, state="sound")
        journal.save()
        own = [row for row in rows if node in (0, row.node)]
        known = (12_345, time.time(), 2.5, 1e-4, 0.9, Checkpoint("out/999.pt", 12_000), 380.0, ())
        hosts, slow = {row.node: f"gpu-{row.node}" for row in own}, Slow(SLOW_RANK, "data", 0.2)
        status = LiveStatus(time.time(), 1, not node, *known, slow, hosts, tuple(own))
        journal.replace(folder.live, to_json(status))
    return folder


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([BIN / "mendrun", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def comparison():
    def pace(rank):
        busy = Spread(*[sum(times(rank)[:2])] * 3)
        load = Workload("all", str(rank // 8), 4096, busy, busy, CoreUse(), None, False, 100)
        return Pace(rank, 100, Split(*times(rank)), Split(*times(rank)), load)

    reports = [NodeReport(n, "", tuple(map(pace, range(n, n + 8)))) for n in range(0, RANKS, 8)]
    start = time.perf_counter()
    Comparer().compare(reports, {})
    return time.perf_counter() - start


def main():
    print(f"mendrun --version: {spread([seconds('--version') for _ in range(REPEATS)])}")
    for per_node in (8, 1):
        with tempfile.TemporaryDirectory() as scratch:
            leader = make_run(Path(scratch), per_node)
            sizes = [
                RunFolder(path).live.stat().st_size
                for path in (leader.path / "node-1", leader.path)
            ]
            print(f"{RANKS // per_node} nodes; {sizes[0]} bytes each, and the leader's {sizes[1]}")
            for flags in ([], ["--json"]):
                found = [seconds("status", scratch, *flags) for _ in range(REPEATS)]
                print(f"  mendrun status {' '.join(flags)}: {spread(found)}")
    median = statistics.median(comparison() for _ in range(REPEATS))
    print(f"the leader's comparison: {1000 * median:.1f} ms")


if __name__ == "__main__":
    main()
