"""All that the probe does with an accelerator. Nothing here waits for it on every step."""

from __future__ import annotations

import functools
import math
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

# Copying in batches keeps the cost for each step small when steps are short.
BATCH_SECONDS = 0.1
EXIT_SECONDS = 60.0  # no GPU has this much work queued, unless it is stuck
PINNED_BYTES = 2**25

Deliver = Callable[[Any, "list[float]"], None]
Item = tuple[Any, list[Any], Any]  # a label, its values, and a snapshot of those on the GPU

_cuda_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _safe_in_forks(value: Any) -> Any:
    """Keeps a fork from freeing this object.

    Freeing an event or pinned memory calls CUDA, which aborts a forked loader worker.
    """
    _cuda_objects[id(value)] = value
    return value


def _never_free_cuda_objects() -> None:
    for value in list(_cuda_objects.values()):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


os.register_at_fork(after_in_child=_never_free_cuda_objects)


def is_capturing() -> bool:
    """Tells whether a CUDA graph is being captured, which must not record the probe's work."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def becomes_idle(gpu: Any) -> bool:
    """Waits for the GPU, but not for ever: it may be in a collective whose peer has gone."""
    with suppress(RuntimeError):
        return have_passed(record_events([gpu]), EXIT_SECONDS)
    return False


def record_events(gpus: list[Any]) -> list[Any]:
    cuda = sys.modules["torch"].cuda
    return [_safe_in_forks(cuda.current_stream(gpu).record_event()) for gpu in gpus]


def is_idle(gpus: list[Any]) -> bool:
    """Tells whether this thread's streams have nothing queued.

    After a CUDA error they never are.
    """
    with suppress(RuntimeError):
        return all(sys.modules["torch"].cuda.current_stream(gpu).query() for gpu in gpus)
    return False


def is_pending(events: list[Any]) -> bool:
    """Tells whether any is still to pass. After a CUDA error none is."""
    with suppress(RuntimeError):
        return not all(event.query() for event in events)
    return False


def have_passed(events: list[Any], seconds: float) -> bool:
    """Tells whether the work before them ends in that time. After a CUDA error it never does."""
    end = time.monotonic() + seconds
    with suppress(RuntimeError):
        while not all(event.query() for event in events) and time.monotonic() < end:
            time.sleep(0.005)
        return all(event.query() for event in events)
    return False


def gpus_of(parameters: list[Any]) -> list[Any]:
    return list(dict.fromkeys(parameter.device for parameter in parameters if parameter.is_cuda))


def gpu_count() -> int:
    return int(sys.modules["torch"].cuda.device_count())


def is_fatal(error: BaseException | None) -> bool:
    """Tells whether this is CUDA's or NCCL's error, after which memory may hold anything."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return not kinds.isdisjoint(("AcceleratorError", "CudaError", "DistBackendError"))


def random_state(gpu: Any) -> Any:
    """Reads the GPU's generator, which is kept on the host and so waits for nothing."""
    return sys.modules["torch"].cuda.default_generators[gpu.index or 0].get_state()


def as_bytes(state: Any) -> bytes:
    """Returns the bytes of a generator's state, which is a tensor on the host."""
    import ctypes

    return ctypes.string_at(state.data_ptr(), state.numel())


def set_random_state(state: Any) -> None:
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized():
        cuda.set_rng_state(state)


def scalar(value: Any, wait: bool = False) -> Any:
    """Returns a number if it is free to read, else a GPU scalar to read later, else None."""
    tensor = sys.modules["torch"].Tensor
    if type(value) is tensor and value.is_cpu and type(number := value.item()) is float:
        return number
    if not isinstance(value, tensor):
        return float(value)
    value = getattr(value, "_local_tensor", value)
    if type(value) is not tensor or value.is_complex():
        return None
    if value.is_cpu or (wait and value.is_cuda):
        return float(value.item())
    if not value.is_cuda:
        return None
    return value.detach().view(()) if value.dim() else value.detach()


def readable(parameters: list[Any]) -> list[Any]:
    """Returns this rank's plain data.

    Sharding libraries free a parameter's storage between uses.
    """
    torch = sys.modules["torch"]
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    tensors = [getattr(parameter, "_local_tensor", parameter).detach() for parameter in parameters]
    return [
        torch.atleast_1d(tensor)
        for tensor in tensors
        if type(tensor) is torch.Tensor
        and tensor.dtype in floats
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and 0 < tensor.numel() * tensor.element_size() <= tensor.untyped_storage().nbytes()
    ]


def read(tensors: list[Any], dtype: str) -> list[Any]:
    """Returns the values of some small tensors, with one wait for all of them."""
    torch = sys.modules["torch"]
    flat = [tensor.reshape(-1).to(getattr(torch, dtype)) for tensor in tensors]
    return list(torch.cat([each.to(flat[0].device) for each in flat]).tolist()) if flat else []


def are_finite(parameters: list[Any], most: int | None = None) -> list[bool]:
    """Gives one answer for each readable one, from about its first `most` elements.

    `max` allocates nothing and passes NaN on. It overlooks -inf, which some layers use.
    """
    tensors = readable(parameters)
    heads = [t if most is None else t[: max(1, most * len(t) // t.numel())] for t in tensors]
    return [largest < math.inf for largest in read([head.max() for head in heads], "float64")]


def has_useful_gradients(parameters: list[Any]) -> bool:
    """Tells whether all are finite, and some are not zero."""
    gradients = readable([p.grad for p in parameters if p.grad is not None])
    extremes = read([extreme for g in gradients for extreme in g.aminmax()], "float64")
    return all(map(math.isfinite, extremes)) and any(extremes)


def has_finite_gradients(parameters: list[Any]) -> bool:
    """Checks all gradients, and so waits for the backward pass, as a loss scaler does."""
    gradients = readable([parameter.grad for parameter in parameters])
    largest = sys.modules["torch"]._foreach_norm(gradients, math.inf) if gradients else []
    return all(map(math.isfinite, read(list(largest), "float64")))


class Readback:
    """Calls `deliver(label, numbers)` for each `put`, in order, once the numbers are known."""

    def __init__(self, deliver: Deliver) -> None:
        self.deliver = deliver
        self.queued: list[Item] = []
        self.copying: deque[tuple[Any, Any, list[Item]]] = deque()
        self.next_copy = 0.0

    def put(self, label: Any, values: list[Any], on_gpu: bool) -> bool:
        """Returns False if the numbers will be delivered later."""
        if not (on_gpu or self.queued or self.copying):
            self.deliver(label, values)
            return True
        # A loss scale, and often a loss, is changed in place before its turn comes.
        tensors = [value for value in values if not isinstance(value, float)]
        snapshot = sys.modules["torch"].stack(on_one_device(tensors)) if tensors else None
        self.queued.append((label, values, snapshot))
        now = time.monotonic()
        if now >= self.next_copy:
            self.next_copy = now + BATCH_SECONDS
            self.collect()
            self.start_copy()
        return False

    def flush(self) -> None:
        """Waits for everything, at a moment when the job waits for the GPU anyway."""
        if self.queued:
            self.start_copy()
        for done, _, _ in self.copying:
            if done is not None:
                done.synchronize()
        self.collect()

    def salvage(self) -> None:
        """Takes only what the GPU gives soon, since after a crash it may be broken or stuck."""
        end = time.monotonic() + BATCH_SECONDS
        with suppress(RuntimeError):
            if self.queued:
                self.start_copy()
            self.collect()
            while self.copying and time.monotonic() < end:
                self.collect()

    def start_copy(self) -> None:
        torch = sys.modules["torch"]
        items = self.queued
        self.queued = []
        snapshots = [snapshot for _, _, snapshot in items if snapshot is not None]
        done = host = None
        if snapshots:
            # Fresh pinned memory would stall the GPU, but torch reuses it after the first time.
            host, done = _copy_later(torch.cat(on_one_device(snapshots)).float())
        self.copying.append((done, host, items))

    def collect(self) -> None:
        while self.copying and (self.copying[0][0] is None or self.copying[0][0].query()):
            _, host, items = self.copying.popleft()
            numbers = iter([] if host is None else host.tolist())
            for label, values, _ in items:
                self.deliver(label, [v if isinstance(v, float) else next(numbers) for v in values])


def _copy_later(tensor: Any) -> tuple[Any, Any]:
    """Returns its copy on the host, and the event after which that can be read."""
    host = _safe_in_forks(tensor.to("cpu", non_blocking=True))
    return host, record_events([tensor.device])[0]


class ByteSource(NamedTuple):
    """A tensor of bytes, and its place in a file."""

    offset: int
    size: int
    get: Callable[[], Any]


class PinnedCopies:
    """Brings bytes from GPUs to the host, on side streams.

    Any thread may use it. Its copies begin after all that the thread which made it had queued.
    """

    def __init__(self, gpus: list[Any]) -> None:
        self._cuda = sys.modules["torch"].cuda
        self._buffers = [_pinned_buffer(), _pinned_buffer()] if gpus else []
        self._streams = {gpu: _side_stream(gpu) for gpu in gpus}
        for gpu, stream in self._streams.items():
            stream.wait_stream(self._cuda.current_stream(gpu))

    def record_stream(self, tensor: Any) -> None:
        """Has the allocator wait for a copy that is under way, if the job frees this tensor."""
        tensor.record_stream(self._streams[tensor.device])

    def pieces(self, sources: Iterable[ByteSource]) -> Iterator[tuple[int, Any]]:
        """Gives each piece with its offset. It is good until the next is asked for.

        One is copied while the caller writes the last. No GPU tensor is held meanwhile.
        """
        copying: deque[tuple[int, Any, Any]] = deque()
        for offset, size, get in sources:
            for start in range(0, size, PINNED_BYTES):
                end = min(size, start + PINNED_BYTES)
                copying.append((offset + start, *self._copy(get()[start:end])))
                yield from _arrived(copying, leave=1)
        yield from _arrived(copying, leave=0)

    def _copy(self, piece: Any) -> tuple[Any, Any]:
        if not piece.is_cuda:
            return piece.cpu(), None
        self._buffers.reverse()
        stream = self._streams[piece.device]
        # Without the first, a new thread would make a context on GPU 0.
        with self._cuda.device(piece.device), self._cuda.stream(stream):
            host = self._buffers[0][: len(piece)].copy_(piece, non_blocking=True)
            return host, _safe_in_forks(stream.record_event())


def _pinned_buffer() -> Any:
    torch = sys.modules["torch"]
    buffer = torch.empty(PINNED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    return _safe_in_forks(buffer)


@functools.cache
def _side_stream(gpu: Any) -> Any:
    """Keeps to one, since torch hands out the same few in turn, and the job has some of them."""
    return sys.modules["torch"].cuda.Stream(gpu, priority=-1)  # NCCL's has the usual priority


def _arrived(copying: deque[tuple[int, Any, Any]], leave: int) -> Iterator[tuple[int, Any]]:
    while len(copying) > leave:
        offset, host, event = copying.popleft()
        if event is not None:
            event.synchronize()
        yield offset, host


def on_one_device(tensors: list[Any]) -> list[Any]:
    device = tensors[0].device
    return [t if t.device == device else t.to(device, non_blocking=True) for t in tensors]


class LateIntegers:
    """Some integer scalars, which are read once the GPU has come that far by itself."""

    def __init__(self, scalars: list[Any]) -> None:
        torch = sys.modules["torch"]
        self._host = torch.stack(on_one_device(scalars))
        self._done = None
        if self._host.is_cuda:
            self._host, self._done = _copy_later(self._host)

    def read(self) -> list[int] | None:
        """Returns None for as long as they are on their way."""
        return self._host.tolist() if self._done is None or self._done.query() else None


class HostClock:
    """Marks moments in a step that runs on the CPU."""

    gap = 0.02  # seconds from the start of one timed step to the next, at least
    mark: Callable[[], Any] = time.perf_counter

    def since_first(self, marks: list[Any]) -> list[float] | None:
        return marks


class GpuClock(HostClock):
    """Marks moments in the GPU's own work, since the host runs ahead of it.

    Any method may raise RuntimeError: after a CUDA error, or during the capture of a graph.
    """

    gap = 0.1

    def __init__(self, gpu: Any) -> None:
        self._cuda = sys.modules["torch"].cuda
        self._stream = self._cuda.current_stream(gpu)
        self.mark = self._record

    def _record(self) -> Any:
        _refuse_capture()
        event = _safe_in_forks(self._cuda.Event(enable_timing=True))
        event.record(self._stream)
        return event

    def since_first(self, marks: list[Any]) -> list[float] | None:
        """Returns None until the GPU has passed the last of them."""
        _refuse_capture()
        if not marks[-1].query():
            return None
        return [0.0, *(marks[0].elapsed_time(mark) / 1000 for mark in marks[1:])]


def _refuse_capture() -> None:
    if is_capturing():
        raise RuntimeError("a CUDA graph is being captured")


def clock_for(loss: Any) -> HostClock | None:
    """Returns None on a device whose work cannot be timed."""
    return GpuClock(loss.device) if loss.is_cuda else HostClock() if loss.is_cpu else None
