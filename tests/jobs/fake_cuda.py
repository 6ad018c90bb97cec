"""Importing this shows mendrun's probe, and nothing else, an asynchronous GPU.

torch still computes on the CPU. For the probe, every tensor is on the GPU until it has been copied
back, and a copy holds rubbish until its event has passed. Each time that the probe waits for the
GPU, the script's `step` and the probe's line are added to waits.log. A stream of the probe's own
waits for nothing, and each use of one is added to streams.log.
"""

import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

LAG_SECONDS = 0.05
_fault = None
_events, _copies = [], []
_thread = threading.local()


def fail(kind):
    """After "assert" every use of the GPU raises. After "stall" no later work ever ends."""
    global _fault
    while _events:
        _events[0].complete()
    _fault = kind


def _is_probe(frame):
    return frame.f_globals.get("__name__", "").startswith("_mendrun_probe")


def _use():
    if _fault == "assert":
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def _wait(frame):
    if getattr(_thread, "has_stream", False):
        return _use()
    if _is_probe(frame):
        step = getattr(sys.modules["__main__"], "step", 0)
        with Path("waits.log").open("a") as log:
            print(step, Path(frame.f_code.co_filename).name, frame.f_lineno, file=log)
    _use()
    while _fault == "stall":
        time.sleep(1)
    while _events:
        _events[0].complete()
    return None


@contextmanager
def _stream(_):
    with Path("streams.log").open("a") as log:
        print(threading.current_thread() is threading.main_thread(), file=log)
    before, _thread.has_stream = getattr(_thread, "has_stream", False), True
    try:
        yield
    finally:
        _thread.has_stream = before


class Event:
    def __init__(self):
        self.due, self.copies = time.monotonic() + LAG_SECONDS, _copies[:]
        _copies.clear()
        _events.append(self)

    def complete(self):
        _events.remove(self)
        for host, values in self.copies:
            host.copy_(values)

    def query(self):
        _use()
        while _events and not _fault and time.monotonic() >= _events[0].due:
            _events[0].complete()
        return self not in _events

    def synchronize(self):
        if self in _events:
            _wait(sys._getframe(1))


class TimedEvent:
    """It is passed as long after its recording as any other."""

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        _use()
        self.due = time.monotonic() + LAG_SECONDS

    def query(self):
        _use()
        return not _fault and time.monotonic() >= self.due

    def elapsed_time(self, end):
        assert self.query() and end.query(), "CUDA raises if either has not been passed"
        return 1000 * (end.due - self.due)


def _on_host(tensor):
    return hasattr(tensor, "was_copied_back")


def _for_probe(owner, name, answer):
    real = getattr(owner, name)

    def call(*args, **kwargs):
        return (answer if _is_probe(sys._getframe(1)) else real)(*args, **kwargs)

    setattr(owner, name, call)


def _waiting(read):
    def waits_and_reads(tensor):
        frame = sys._getframe(1)
        is_script = frame.f_globals["__name__"] == "__main__" and _fault == "assert"
        if (_is_probe(frame) or is_script) and not _on_host(tensor):
            _wait(frame)
        return read(tensor)

    return waits_and_reads


def _copy(tensor, *args, non_blocking=False, real=torch.Tensor.to):
    _use()
    if args != ("cpu",):
        return real(tensor, *args)
    assert non_blocking, "the probe never copies back in any other way"
    host = torch.full_like(tensor, -12345.0)
    host.was_copied_back = True
    _copies.append((host, tensor.clone()))
    return host


def _is_cuda(tensor):
    return _is_probe(sys._getframe(1)) and not _on_host(tensor)


def _is_cpu(tensor):
    return not _is_probe(sys._getframe(1)) or _on_host(tensor)


torch.Tensor.is_cuda, torch.Tensor.is_cpu = property(_is_cuda), property(_is_cpu)
for _name in ("item", "tolist", "__bool__", "__int__", "__float__"):
    setattr(torch.Tensor, _name, _waiting(getattr(torch.Tensor, _name)))
_for_probe(torch.Tensor, "to", _copy)
_for_probe(torch.cuda, "current_stream", lambda *_: SimpleNamespace(record_event=Event))
_for_probe(torch.cuda, "Stream", lambda _: None)
_for_probe(torch.cuda, "stream", _stream)
_for_probe(torch.cuda, "device", lambda _: nullcontext())
_for_probe(torch.cuda, "device_count", lambda: 1)
torch.cuda.default_generators = (SimpleNamespace(get_state=lambda: torch.ones(16).byte()),)
_for_probe(torch.cuda, "Event", TimedEvent)
_for_probe(torch.cuda, "is_initialized", lambda: True)
_for_probe(torch.cuda, "is_current_stream_capturing", lambda: False)
