"""All that the probe does with an accelerator. Nothing here waits for it on every step."""

from __future__ import annotations

import functools
import math
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .cuda_pool import PinnedBytes, RecordedEvent

# Copying in batches keeps the cost for each step small when steps are short.
BATCH_SECONDS = 0.1
EXIT_SECONDS = 60.0  # no GPU has this much work queued, unless it is stuck
PINNED_BYTES = 2**25

Deliver = Callable[[Any, "list[float]"], None]
Item = tuple[Any, list[Any], Any]  # a label, its values, and a snapshot of those on the GPU


def weak_reference(value: Any) -> weakref.ref[Any] | None:
    """Refers to any object of the job's, if that is possible and safe.

    In torch 2.11, one to a CUDA event or stream outlives it, and then crashes the process.
    """
    kind = type(value)
    torch = sys.modules["torch"]
    unsafe = (torch.cuda.Event, torch.cuda.Stream)
    return weakref.ref(value) if kind.__weakrefoffset__ and not issubclass(kind, unsafe) else None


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
    return [RecordedEvent(cuda.current_stream(gpu)) for gpu in gpus]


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
    is_untyped = type(error) is RuntimeError and str(error).startswith("CUDA error")  # before 2.8
    return is_untyped or not kinds.isdisjoint(("AcceleratorError", "CudaError", "DistBackendError"))


def is_lost_peer(error: BaseException | None) -> bool:
    """Tells whether NCCL has refused to launch a collective, and has not aborted those it had."""
    is_nccls = type(error).__name__ == "DistBackendError"
    return is_nccls and "remote process exited" in str(error) and "abort" not in str(error)


def has_failed() -> bool:
    """Tells whether CUDA has an error that every call will raise from now on."""
    try:
        sys.modules["torch"].cuda.current_stream().query()
    except RuntimeError:
        return True
    return False


def main_gpu() -> Any:
    """Finds the GPU on which this process holds the most memory, once it has started CUDA.

    That need not be the current one, since a script may never call `set_device`.
    """
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    if gpu_count() == 1:
        return torch.device("cuda", 0)
    candidates = (torch.cuda.current_device(), *range(gpu_count()))
    return torch.device("cuda", max(candidates, key=torch.cuda.memory_allocated))


def random_state(gpu: Any) -> Any:
    """Reads the GPU's generator, which is kept on the host and so waits for nothing."""
    return sys.modules["torch"].cuda.default_generators[gpu.index or 0].get_state()


def as_bytes(state: Any) -> bytes:
    """Returns the bytes of a generator's state, which is a tensor on the host."""
    import ctypes

    return ctypes.string_at(state.data_ptr(), state.numel())


def set_random_state(state: Any) -> None:
    if (gpu := main_gpu()) is not None:
        sys.modules["torch"].cuda.set_rng_state(state, gpu)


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
        self.copying: deque[tuple[LateCopy | None, list[Item]]] = deque()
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
        for copy, _ in self.copying:
            if copy is not None:
                copy.wait()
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
        copy = LateCopy(torch.cat(on_one_device(snapshots)).float()) if snapshots else None
        self.copying.append((copy, items))

    def collect(self) -> None:
        while self.copying and (self.copying[0][0] is None or self.copying[0][0].has_arrived()):
            copy, items = self.copying.popleft()
            numbers = iter([] if copy is None else copy.host.tolist())
            for label, values, _ in items:
                self.deliver(label, [v if isinstance(v, float) else next(numbers) for v in values])


class LateCopy:
    """Copies a flat tensor to the host, once its GPU has come that far by itself.

    `host` can be read when it has arrived, and for as long as this object lives.
    """

    def __init__(self, tensor: Any) -> None:
        stream = sys.modules["torch"].cuda.current_stream(tensor.device)
        self._memory = PinnedBytes(stream, tensor.nbytes)
        self.host = self._memory.fill(tensor)
        self._event = RecordedEvent(stream)

    def has_arrived(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._event.synchronize()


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
        self._streams = {gpu: _side_stream(gpu) for gpu in gpus}
        first = next(iter(self._streams.values()), None)
        self._buffers = [PinnedBytes(first, PINNED_BYTES) for _ in range(2 * bool(gpus))]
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
            return self._buffers[0].fill(piece), RecordedEvent(stream)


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
        self._values = torch.stack(on_one_device(scalars))
        self._copy = LateCopy(self._values) if self._values.is_cuda else None

    def read(self) -> list[int] | None:
        """Returns None for as long as they are on their way."""
        if self._copy is None:
            return list(self._values.tolist())
        return self._copy.host.tolist() if self._copy.has_arrived() else None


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
        self._stream = sys.modules["torch"].cuda.current_stream(gpu)
        self.mark = self._record

    def _record(self) -> Any:
        _refuse_capture()
        return RecordedEvent(self._stream, is_timed=True)

    def since_first(self, marks: list[Any]) -> list[float] | None:
        """Returns None until the GPU has passed the last of them."""
        _refuse_capture()
        if not marks[-1].query():
            return None
        return [0.0, *map(marks[0].seconds_to, marks[1:])]


def _refuse_capture() -> None:
    if is_capturing():
        raise RuntimeError("a CUDA graph is being captured")


def clock_for(loss: Any) -> HostClock | None:
    """Returns None on a device whose work cannot be timed."""
    return GpuClock(loss.device) if loss.is_cuda else HostClock() if loss.is_cpu else None
