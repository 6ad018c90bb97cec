"""Writes tensors to a file in memory as `torch.save` would, with the shortest pause for the job.

torch lays the file out, and the tensors' bytes are then copied into its gaps. They get no checksum
until the file goes to a disk. What a file already holds is written over, which needs no new pages.
"""

from __future__ import annotations

import os
import struct
import sys
import zipfile
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from ... import device
from ...device import ByteSource
from .state.tensors import memory_of
from .state.values import CannotSnapshot, is_tensor

_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a zip member's name and extra field
_WORD_BYTES = 8
_READ_BYTES = 2**21
FEWEST_PENDING_BYTES = 2**24  # fewer are copied in a few milliseconds


class PendingCopy:
    """Has the gaps that are still to be filled, by any thread, while the job goes on.

    It sums each tensor's bits now. So it can tell afterwards whether the job changed one meanwhile.
    """

    def __init__(
        self, file: BinaryIO, by_offset: dict[int, Any], copies: device.PinnedCopies
    ) -> None:
        words = (each.view(sys.modules["torch"].int64) for each in by_offset.values())
        self._sums = device.read([each.sum() for each in words], "int64")
        self._gaps = [(offset, len(each)) for offset, each in by_offset.items()]
        self._sources = []
        for offset, tensor in by_offset.items():
            if tensor.is_cuda:
                copies.record_stream(tensor)
            get = _weakly(tensor) if tensor.is_cuda else _strongly(tensor)
            self._sources.append(ByteSource(offset, len(tensor), get))
        self._copies = copies
        self._file = os.dup(file.fileno())

    def copy(self) -> None:
        sources = self._sources
        self._sources = []
        _fill(self._file, sources, self._copies)

    def is_intact(self) -> bool:
        """Tells whether the file has the bits that the tensors had when this was made."""
        return self._sums == [_sum_in_file(self._file, *gap) for gap in self._gaps]

    def close(self) -> None:
        os.close(self._file)


def is_possible() -> bool:
    return hasattr(sys.modules["torch"].serialization, "skip_data")  # from torch 2.5


def save(saved: dict[str, Any], path: str, can_wait: Iterable[Any] = ()) -> PendingCopy | None:
    """Leaves the tensors in `can_wait` to the PendingCopy, if they are large enough together."""
    # torch numbers the storages in the order in which it meets them.
    contents = {_key(each): _bytes_of(each.untyped_storage()) for each in _tensors_in(saved)}
    later = set(map(_key, can_wait))
    if sum(len(contents[key]) for key in later) < FEWEST_PENDING_BYTES:
        later = set()
    copies = device.PinnedCopies(device.gpus_of(list(contents.values())))
    with open(path, "r+b") as file:
        offsets = _lay_out(saved, file, contents.values())
        now = []
        pending = {}
        for offset, (key, tensor) in zip(offsets, contents.items()):  # noqa: B905
            size = tensor.numel()
            waiting = size - size % _WORD_BYTES if key in later else 0  # only words are summed
            if waiting:
                pending[offset] = tensor[:waiting]
            if waiting < size:
                now.append(
                    ByteSource(offset + waiting, size - waiting, _strongly(tensor[waiting:]))
                )
        _fill(file.fileno(), now, copies)
        return PendingCopy(file, pending, copies) if pending else None


def _tensors_in(saved: dict[str, Any]) -> Iterable[Any]:
    for value in saved.values():
        if isinstance(value, dict):
            yield from _tensors_in(value)
        elif is_tensor(value):
            yield value


def _key(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _bytes_of(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _strongly(tensor: Any) -> Callable[[], Any]:
    return lambda: tensor


def _weakly(tensor: Any) -> Callable[[], Any]:
    """A job that offloads its state needs that memory of the GPU's at once."""
    from torch.multiprocessing.reductions import StorageWeakRef

    weak = StorageWeakRef(tensor.untyped_storage())
    return lambda: _bytes_of(sys.modules["torch"].UntypedStorage._new_with_weak_ptr(weak.cdata))


def _lay_out(saved: dict[str, Any], file: BinaryIO, contents: Iterable[Any]) -> list[int]:
    """Writes all but the storages, and returns the offset of each one's gap."""
    torch = sys.modules["torch"]
    with torch.serialization.skip_data():
        torch.save(saved, file)
    file.truncate()
    with zipfile.ZipFile(file) as archive:
        members = [each for each in archive.infolist() if "/data/" in each.filename]
    if [member.file_size for member in members] != list(map(len, contents)):
        raise CannotSnapshot("torch has laid out its file in an unknown way")
    offsets = []
    for member in members:
        header = os.pread(file.fileno(), _LOCAL_HEADER.size, member.header_offset)
        offsets.append(member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header)))
    return offsets


def _fill(file: int, sources: list[ByteSource], copies: device.PinnedCopies) -> None:
    """Only the kernel reads the memory, so one that was freed meanwhile cannot crash the job."""
    for offset, piece in copies.pieces(sources):
        data = memoryview(memory_of(piece)).cast("B")
        while data:
            written = os.pwrite(file, data, offset)
            data = data[written:]
            offset += written


def _sum_in_file(file: int, offset: int, size: int) -> int:
    """Sums with numpy, since torch would start a second pool of threads."""
    numpy = sys.modules["numpy"]
    starts = range(offset, offset + size, _READ_BYTES)
    pieces = (os.pread(file, min(_READ_BYTES, offset + size - at), at) for at in starts)
    sums = [numpy.frombuffer(piece, "int64").sum() for piece in pieces]
    return int(numpy.array(sums, "int64").sum())
