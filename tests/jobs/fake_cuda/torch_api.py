"""Replaces as much of `torch.cuda`, and of a tensor's methods, as the tests and the probe use."""

import math
import sys
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # an older one refuses to load once the classes of torch.cuda are replaced

from . import stream
from .kernels import is_on_gpu, put_on_gpu
from .stream import gpu, is_probe, thread

MEMORY = 2**30
FACTORIES = ("empty", "full", "randn", "tensor", "zeros")


@contextmanager
def _for_this_thread(flag):
    before = getattr(thread, flag, False)
    setattr(thread, flag, True)
    try:
        yield
    finally:
        setattr(thread, flag, before)


def _to_host(tensor, frame, non_blocking=False):
    if not is_on_gpu(tensor):
        return tensor
    if not non_blocking:
        stream.synchronize(frame)
    with _for_this_thread("to_host"):
        copy = torch.ops.aten._to_copy(tensor, device=tensor.device, non_blocking=non_blocking)
    copy.untyped_storage().is_on_host = True
    return copy


def _to(tensor, *args, real=torch.Tensor.to, **kwargs):
    if args == ("cpu",):
        return _to_host(tensor, sys._getframe(1), kwargs.get("non_blocking", False))
    if args and getattr(args[0], "type", None) == "cuda":
        return put_on_gpu(real(tensor, *args[1:], copy=True))
    return real(tensor, *args, **kwargs)


def _reading(read):
    def waits_and_reads(tensor, *args, **kwargs):
        if is_on_gpu(tensor):
            stream.synchronize(sys._getframe(1))
        return read(tensor, *args, **kwargs)

    return waits_and_reads


def _factory(make):
    def make_on_device(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") != "cuda":
            return make(*args, **kwargs)
        if make.__name__ == "empty" and math.prod(args) > MEMORY:
            size = f"{math.prod(args) / 2**30:.2f} GiB"
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size}.")
        return put_on_gpu(make(*args, **kwargs | {"device": None}))

    return make_on_device


def _only_for_probe(name, answer):
    real = getattr(torch.cuda, name)
    setattr(torch.cuda, name, lambda *a: answer if is_probe(sys._getframe(1)) else real(*a))


def _install_amp():
    """Both take the type of their device as their first argument."""
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    def init_autocast(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        autocast(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = init_autocast
    torch.amp.GradScaler.__init__ = lambda self, device="", *a, **k: scaler(self, "cpu", *a, **k)


class CUDAGraph(list):
    def capture_begin(self):
        gpu.graph = self

    def replay(self):
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            for job in self:
                stream.submit(job)


@contextmanager
def _capture(graph):
    graph.capture_begin()
    try:
        yield
    finally:
        gpu.graph = None


def _set_sync_debug_mode(mode, synchronize=stream.synchronize):
    def warn_and_synchronize(frame=None):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
        synchronize(frame)

    gpu.refuses_syncs = mode == "error"
    stream.synchronize = warn_and_synchronize if mode == "warn" else synchronize


def _install_tensors():
    tensor, save = torch.Tensor, torch.save
    tensor.is_cuda = property(lambda self: is_probe(sys._getframe(1)) and is_on_gpu(self))
    tensor.is_cpu = property(lambda self: not (is_probe(sys._getframe(1)) and is_on_gpu(self)))
    tensor.cuda = lambda self, *_, **__: self if is_on_gpu(self) else put_on_gpu(self.clone())
    tensor.cpu = lambda self: _to_host(self, sys._getframe(1))
    tensor.to = _to
    tensor.record_stream = lambda *_: None
    for name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__"):
        setattr(tensor, name, _reading(getattr(tensor, name)))
    for name in FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.save = lambda *args, **kwargs: stream.synchronize() or save(*args, **kwargs)


def install():
    _install_tensors()
    _install_amp()
    for name, answer in dict(is_initialized=True, device_count=1, set_rng_state=None).items():
        _only_for_probe(name, answer)
    for name in ("torch.optim.adam", "torch.optim.adamw"):
        sys.modules[name]._get_capturable_supported_devices = lambda **_: ["cpu"]
    vars(torch.cuda).update(
        Event=stream.Event,
        Stream=stream.Stream,
        CUDAGraph=CUDAGraph,
        graph=_capture,
        current_stream=stream.Stream,
        stream=lambda _: _for_this_thread("has_side_stream"),
        device=lambda _: nullcontext(),
        synchronize=lambda *_: stream.synchronize(sys._getframe(1)),
        is_current_stream_capturing=lambda: gpu.graph is not None,
        set_sync_debug_mode=_set_sync_debug_mode,
        mem_get_info=lambda: (MEMORY, MEMORY),
        default_generators=(SimpleNamespace(get_state=lambda: torch.ones(16).byte()),),
        _sleep=lambda _: stream.fail("stall"),
    )
