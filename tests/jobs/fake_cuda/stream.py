"""The stand-in's queue of work, with its events, syncs and faults."""

import ctypes
import os
import sys
import threading
import time
import weakref
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import torch

LAG_SECONDS = 0.02
LIBC = ctypes.CDLL(None)

gpu = SimpleNamespace(fault=None, graph=None, refuses_syncs=False, synced_at=0.0, pid=os.getpid())
thread = threading.local()
queue = deque()  # its first job is the one that is running
_arrivals = deque()  # non-blocking copies: when each is due, its target and its values
_lock = threading.RLock()
_has_work = threading.Condition(_lock)


def fail(kind):
    """After "assert" every use raises. After "stall" no later work ends, after "copies" no copy."""
    if kind == "stall":
        submit_slow(threading.Event().wait)
    else:
        gpu.synced_at = time.monotonic()
        gpu.fault = kind


def check():
    if gpu.fault == "assert":
        error = getattr(torch, "AcceleratorError", RuntimeError)
        raise error("CUDA error: device-side assert triggered")


def is_probe(frame):
    return frame.f_globals.get("__name__", "").startswith("_mendrun_probe")


def is_on_side_stream():
    return getattr(thread, "has_side_stream", False)


def submit(job):
    with _lock:
        if queue:
            return queue.append(job)
    return job()


def submit_slow(job):
    """Queue a job that the host must not wait for."""
    with _has_work:
        queue.append(job)
        _has_work.notify()


def _work():
    while True:
        with _has_work:
            _has_work.wait_for(lambda: queue)
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
            queue[0]()
        with _lock:
            queue.popleft()


def drain():
    """Wait in one call of compiled code, where Python runs no signal handler."""
    mutex, deadline = ctypes.create_string_buffer(64), time.monotonic() + 0.5
    LIBC.pthread_mutex_lock(mutex)
    submit(lambda: LIBC.pthread_mutex_unlock(mutex))
    LIBC.pthread_mutex_lock(mutex)
    while queue and time.monotonic() < deadline:  # the job that woke it has yet to leave the queue
        time.sleep(0.0001)


def synchronize(frame=None):
    """Wait for this thread's stream. `frame` is that of the caller."""
    check()
    if gpu.graph is not None or gpu.refuses_syncs:
        raise RuntimeError("called a synchronizing CUDA operation")
    if is_on_side_stream():
        return
    if frame and is_probe(frame):
        step = getattr(sys.modules["__main__"], "step", 0)
        with Path("waits.log").open("a") as log:
            print(step, Path(frame.f_code.co_filename).name, frame.f_lineno, file=log)
    drain()
    gpu.synced_at = time.monotonic()
    _land_copies()


def copy_later(host, source):
    submit(lambda: _arrivals.append((time.monotonic(), host, source.clone())))


def _has_passed(moment):
    return moment is not None and moment <= max(gpu.synced_at, time.monotonic() - LAG_SECONDS)


def _land_copies():
    with _lock, torch._C._DisableTorchDispatch():
        while _arrivals and _has_passed(_arrivals[0][0]):
            _, host, values = _arrivals.popleft()
            host.copy_(values)


def _refuse_capture():
    check()
    if gpu.graph is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed, self._moments = enable_timing, []

    @property
    def _moment(self):
        return next(iter(self._moments), None)

    def record(self, stream=None):
        _refuse_capture()
        self._moments = moments = []  # an earlier recording may still be queued
        submit(lambda: moments.append(time.monotonic()))
        return self

    def query(self):
        _refuse_capture()
        has_passed = _has_passed(self._moment)
        _land_copies()
        return has_passed

    def synchronize(self):
        if not self.query():
            synchronize(sys._getframe(1))

    def elapsed_time(self, end):
        assert self._is_timed and self.query() and end.query(), "CUDA raises otherwise"
        return 1000 * (end._moment - self._moment)

    def __del__(self, getpid=os.getpid, pid=gpu.pid, abort=os.abort, count=weakref.getweakrefcount):
        if getpid() != pid or count(self):
            abort()


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def __eq__(self, other):
        return isinstance(other, Stream)

    def __hash__(self):
        return 0

    def wait_stream(self, _):
        drain()

    def record_event(self):
        return Event().record()

    def query(self):
        _refuse_capture()
        return not queue


os.register_at_fork(after_in_child=queue.clear)
threading.Thread(target=_work, daemon=True).start()
