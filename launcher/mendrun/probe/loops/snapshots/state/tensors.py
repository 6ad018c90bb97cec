"""Reads, compares and rebuilds tensors and arrays, whatever their device or sharding."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import time
import weakref
from binascii import crc32
from typing import Any

from .... import device
from .values import CannotSnapshot, as_text, dtype_named, from_text, is_array

_MOST_KEPT_BYTES = 2**20
_SAMPLED = 4096
_FIRST_BYTES = 64
_WORD_BYTES = 8
_numbers = itertools.count(time.time_ns())  # a resumed job keeps some of the names before it


def local(tensor: Any) -> Any:
    """Returns this rank's part as a plain tensor, or None for one with no values to read."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor) or is_stale_view(tensor):
        return None
    part = getattr(tensor, "_local_tensor", tensor).detach()
    is_dense = part.layout is torch.strided and not (part.is_nested or part.is_quantized)
    if not (is_dense and type(part) is torch.Tensor) or part.is_meta:
        return None
    try:  # a sharding library frees a weight's memory between its uses
        return part if part.untyped_storage().nbytes() or not part.numel() else None
    except RuntimeError:
        return None


def is_stale_view(tensor: Any) -> bool:
    """Tells whether it is a view of a weight that has been updated since, as FSDP leaves them."""
    try:
        _ = tensor.is_leaf
    except RuntimeError:
        return True
    return False


def size_of(value: Any) -> int:
    if is_array(value):
        return int(value.nbytes)
    part = getattr(value, "_local_tensor", value)
    return int(part.numel() * part.element_size())


def identity_of(value: Any) -> tuple[int, int]:
    """Tells one from another that has come to have its id."""
    return id(value), address_of(value)


def address_of(value: Any) -> int:
    return int(value.ctypes.data if is_array(value) else local(value).data_ptr())


def checksums(values: list[Any], in_full: list[bool]) -> list[str]:
    """Gives a text for each that changes with its values. It waits for a GPU once.

    One on the host is only sampled, unless it is wanted `in_full`.
    """
    sums = [_checksum(value, is_whole) for value, is_whole in zip(values, in_full)]  # noqa: B905
    read = iter(device.read([each for each in sums if type(each) is not int], "int64"))
    numbers = [each if type(each) is int else next(read) for each in sums]
    parts = (getattr(value, "_local_tensor", value) for value in values)
    return [f"{tuple(v.shape)} {v.dtype} {n}" for v, n in zip(parts, numbers)]  # noqa: B905


def sample_digests(values: list[Any]) -> list[str]:
    """Does as `checksums`, from a few values that are spread over each."""
    parts = (each if is_array(each) else local(each) for each in values)
    flat = (each.reshape(-1) for each in parts)
    return checksums([each[:: len(each) // 256 | 1] for each in flat], [True] * len(values))


def _checksum(value: Any, is_whole: bool) -> Any:
    if is_array(value):
        return crc32(value.copy() if is_whole else value.flat[:: value.size // _SAMPLED | 1])
    part = local(value)
    if part.is_cpu and not is_whole:
        flat = part.reshape(-1) if part.is_contiguous() else part[0].reshape(-1)
        return crc32(as_bytes(flat[:: len(flat) // _SAMPLED | 1])) + part._version
    if part.is_cpu:
        return crc32(memory_of(part := in_one_piece(part)))
    torch = sys.modules["torch"]
    data = in_one_piece(part).view(-1).view(torch.uint8)
    # A sum of narrower integers would first make a copy, of up to eight times the size.
    start = min(len(data), -data.storage_offset() % _WORD_BYTES)
    end = len(data) - (len(data) - start) % _WORD_BYTES
    ends = [each.sum() for each in (data[:start], data[end:]) if len(each)]
    words = data[start:end].view(torch.int64) if start < end else data[:0].long()
    return sum(ends, words.sum() + 31 * words[::7].sum())


def in_one_piece(part: Any) -> Any:
    return part.resolve_conj().resolve_neg().contiguous()


def memory_of(part: Any) -> Any:
    size = part.numel() * part.element_size()
    return (ctypes.c_char * size).from_address(part.data_ptr()) if size else b""


def as_bytes(part: Any) -> bytes:
    return bytes(memory_of(part := in_one_piece(part)))


def first_values(value: Any) -> Any:
    """Copies a few of its values without waiting for a GPU. `are_equal` compares two of these."""
    view = view_of_first_values(value)
    return copy_of_first_values(value) if view is None else view.raw


def copy_of_first_values(value: Any) -> Any:
    """Is for one that has no `view_of_first_values`."""
    if is_array(value):
        return value.flat[:8].tobytes()
    part = getattr(value, "_local_tensor", value)
    if part.is_contiguous():  # it is on a GPU, and each operation takes several microseconds
        count = min(_FIRST_BYTES // part.element_size(), part.numel())
        return part.detach().as_strided((count,), (1,)).clone()
    return sys.modules["torch"].atleast_1d(part.detach())[(0,) * (part.dim() - 1)][:16].clone()


def view_of_first_values(value: Any) -> Any:
    """Gives their memory, for a tensor that is on the host and in one piece."""
    part = getattr(value, "_local_tensor", value)
    if is_array(value) or not (part.is_cpu and part.is_contiguous()):
        return None
    return _view_of(part.data_ptr(), min(_FIRST_BYTES, part.nbytes))


@functools.lru_cache(maxsize=64)
def _view_of(address: int, size: int) -> Any:
    """Making one raises an audit event, which is slow. It is read only while a tensor is there."""
    return (ctypes.c_char * size).from_address(address)


def are_equal(one: Any, other: Any) -> bool:
    first, second = (each if type(each) is bytes else as_bytes(each.cpu()) for each in (one, other))
    return first == second


def description(value: Any) -> dict[str, Any]:
    """Says what `rebuilt` needs besides the values."""
    if is_array(value):
        dtype = value.dtype.descr if value.dtype.names else value.dtype.str
        return {"array": dtype, "shape": list(value.shape)}
    found: dict[str, Any] = {}
    if value.requires_grad and value.is_leaf:
        found["trained"] = True
    if isinstance(value, sys.modules["torch"].nn.Parameter):
        found["parameter"] = True
    if not value.is_cpu:
        found["device"] = "cuda" if value.is_cuda else value.device.type
    if hasattr(value, "_local_tensor"):
        found["sharding"] = sharding_of(value)
    return found


def sharding_of(tensor: Any) -> str:
    return f"{tuple(tensor.shape)} {tensor.placements} {tuple(tensor.device_mesh.shape)}"


def inline(value: Any) -> dict[str, Any]:
    """Describes a small one on the host together with its values."""
    if is_array(value):
        return {**description(value), "bytes": as_text(value.tobytes())}
    part = getattr(value, "_local_tensor", value)
    layout = [str(part.dtype)[6:], list(part.shape)]
    return {**description(value), "bytes": as_text(as_bytes(part)), "layout": layout}


class WeakTensor:
    """Refers to a tensor's memory, and keeps it alive only if it is small.

    A weak reference to a weight itself would make torch refuse to swap its contents.
    """

    def __init__(self, value: Any, in_model: bool, is_summed: bool) -> None:
        from torch.multiprocessing.reductions import StorageWeakRef

        size = size_of(value)
        self.is_summed = is_summed
        part = value if is_array(value) else local(value)
        self._kept = part if size <= _MOST_KEPT_BYTES and not in_model else None
        self._array = weakref.ref(value) if is_array(value) else None
        if not self._array:
            self._storage = StorageWeakRef(part.untyped_storage())
            self._dtype = part.dtype
            self._layout = (part.storage_offset(), part.shape, part.stride())

    def get(self) -> Any:
        if self._kept is not None or self._array:
            return self._array() if self._array else self._kept
        torch = sys.modules["torch"]
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        if storage is None:
            return None
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._layout)


class TensorTable:
    """Holds the tensors of encoded values, by names that no other table of this process has."""

    def __init__(self, tensors: dict[str, Any] | None = None, copies: bool = False) -> None:
        self.tensors = tensors or {}
        self._copies = copies

    def put(self, value: Any) -> dict[str, Any]:
        part = value if is_array(value) else local(value)
        if part is None:
            raise CannotSnapshot(f"it holds a {type(value).__name__} that cannot be read")
        name = str(next(_numbers))
        if self._copies:
            part = part.copy() if is_array(part) else part.clone()
        self.tensors[name] = part
        return {**description(value), "name": name}

    def get(self, described: dict[str, Any]) -> Any:
        """Returns an array, or a plain tensor on the host."""
        torch = sys.modules["torch"]
        if "array" in described:
            name = described.get("name")
            data = as_bytes(self.tensors[name]) if name else from_text(described["bytes"])
            numpy = sys.modules["numpy"]
            array = numpy.frombuffer(data, numpy.lib.format.descr_to_dtype(described["array"]))
            return array.reshape(described["shape"]).copy()
        if "name" in described:
            return self.tensors[described["name"]]
        dtype, shape = described["layout"]
        tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
        if tensor.numel():
            memory_of(tensor).raw = from_text(described["bytes"])
        return tensor


def for_file(value: Any) -> Any:
    """Gives a tensor that `torch.save` can take. It would save all that a view is a part of."""
    torch = sys.modules["torch"]
    if is_array(value):
        data = bytearray(value.tobytes())
        return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, device="cpu")
    is_part = value.untyped_storage().nbytes() != value.numel() * value.element_size()
    return value.to("cpu", copy=True).contiguous() if is_part else value
