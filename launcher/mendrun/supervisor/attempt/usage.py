"""Looks at the job's processes from outside, for the monitor."""

import os
import time
from contextlib import suppress

import psutil

from mendrun.monitor.actions import ProcessUsage
from mendrun.monitor.workers import Workers
from mendrun.process.channel import BOOT

_SECONDS_TO_CONNECT = 2.0


def measure(processes: list[psutil.Process]) -> dict[int, ProcessUsage]:
    usage = {}
    for process in processes:
        written = 0
        read = 0
        with suppress(psutil.Error, AttributeError, ValueError):  # not every kernel counts I/O
            counters = process.io_counters()
            written = counters.write_chars
            read = counters.read_chars
        with suppress(psutil.Error):
            is_stopped = process.status() == psutil.STATUS_STOPPED
            seconds = sum(process.cpu_times()[:4])
            usage[process.pid] = ProcessUsage(seconds, written, read, is_stopped)
    return usage


def is_stale_lock(path: str, launched_at: float) -> bool:
    """Older than this attempt, and open in no process. torch keeps a live build's lock open."""
    with suppress(OSError):
        return os.stat(path).st_mtime < launched_at and not any(
            file.path == path
            for process in psutil.process_iter(["open_files"])
            for file in process.info["open_files"] or ()
        )
    return False


def has_unprobed_python(processes: list[psutil.Process], workers: Workers) -> bool:
    probed = {worker.os_pid for worker in workers.all}
    for process in processes:
        with suppress(psutil.Error):
            command = process.cmdline()
            is_python = bool(command) and "python" in command[0] and "-c" not in command
            is_overdue = time.time() - process.create_time() > _SECONDS_TO_CONNECT
            has_boot = str(BOOT) in process.environ().get("PYTHONPATH", "")
            if is_python and is_overdue and process.pid not in probed and not has_boot:
                parent = process.parent()
                if not (parent and parent.cmdline() == command):  # a fork connects only to train
                    return True
    return False
