"""Starts benchmarks/job.py under a launcher, and reads its steps."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

JOB = Path(__file__).with_name("job.py")
TRAINER_JOB = JOB.with_name("trainer_job.py")
LOOP_JOB = JOB.with_name("loop_job.py")
BIN = Path(sys.executable).parent
QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Step(NamedTuple):
    time: float
    pid: int
    number: int
    loss: float


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Running:
    def __init__(self, folder):
        self.folder, self.processes, self.started = folder, [], 0.0

    def start(self, command, **variables):
        path = f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, **QUIET, "PATH": path, "BENCHMARK": str(self.folder), **variables}
        self.started = time.time()
        with (self.folder / "output.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.processes.append(psutil.Popen(command, cwd=self.folder, env=env, **streams))
        return self.processes[-1]

    def steps(self):
        path = self.folder / "steps.log"
        rows = map(str.split, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [Step(float(t), int(pid), int(n), float(loss)) for t, pid, n, loss in rows]

    def first_step(self, wanted=lambda step: True, seconds=120):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            if found := next(filter(wanted, self.steps()), None):
                return found
            time.sleep(0.25)
        return None

    def kill_all(self):
        """Peers leave workers behind, so find this run's processes by their variable."""
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("BENCHMARK") == str(self.folder):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for process in self.processes:
            process.wait()


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        running = Running(Path(folder))
        try:
            yield running
        finally:
            running.kill_all()


def spread(values, unit="s"):
    if not values:
        return "none"
    return f"{statistics.median(values):.2f} {unit} ({min(values):.2f} to {max(values):.2f})"
