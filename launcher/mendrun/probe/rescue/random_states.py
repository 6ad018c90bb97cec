"""Keeps a rank's random state in a file, so that it outlives the rank.

The file has a slot for each of the last few steps, and two for the start of an epoch.
"""

from __future__ import annotations

import _random
import ctypes
import marshal
import os
import random
import struct
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from .. import device, protocol
from .loop import AT_FIRST_BATCH, AT_ITERATOR

_STEP_SLOTS = AT_ITERATOR  # the ranks are never further apart than this
_SLOT_BYTES = 2**14
_HEAD = struct.Struct("<q4I")  # the step, and the size of each of the four states
_TAIL = struct.Struct("<q")  # the step again, since a kill can cut a write short
_MT19937_BYTES = 2500


class RandomState(NamedTuple):
    """Python's, numpy's and torch's generators, as plain values."""

    python: Any
    numpy: Any
    cpu: bytes
    cuda: bytes  # of this rank's GPU; empty without one

    def as_text(self) -> tuple[Any, ...]:
        """`torch.load` refuses bytes, unless it is told to trust the file."""
        kind, key, *rest = self.numpy
        return self.python, (kind, key.hex(), *rest), self.cpu.hex(), self.cuda.hex()

    @classmethod
    def from_text(cls, text: tuple[Any, ...]) -> RandomState:
        python, (kind, key, *rest), cpu, cuda = text
        return cls(python, (kind, bytes.fromhex(key), *rest), *map(bytes.fromhex, (cpu, cuda)))

    def numpy_state(self) -> tuple[Any, ...]:
        kind, key, *rest = self.numpy
        return (kind, sys.modules["numpy"].frombuffer(key, "uint32").copy(), *rest)

    def tensors(self) -> tuple[Any, Any]:
        """The CPU's, and the GPU's or None."""
        return _as_tensor(self.cpu), _as_tensor(self.cuda) if self.cuda else None

    def restore(self) -> None:
        cpu, cuda = self.tensors()
        random.setstate(self.python)
        sys.modules["numpy"].random.set_state(self.numpy_state())
        sys.modules["torch"].set_rng_state(cpu)
        if cuda is not None:
            device.set_random_state(cuda)


Slots = dict[int, RandomState]  # slot 0 has the state at the step that is saved
RankStates = list[Slots]


def _as_tensor(state: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()


def _as_bytes(state: Any) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


class RandomStateFile:
    """This rank's file. Python's and numpy's states are slow to read, and seldom change."""

    def __init__(self, folder: str, rank: int, gpu: Any) -> None:
        import numpy

        self.path, self._gpu = protocol.random_file(folder, rank), gpu
        self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._numpy: Any = numpy.random
        self._generator = sys.modules["torch"].default_generator
        # The generators' own memory, which shows at next to no cost whether they have been used.
        start, self._bits = object.__basicsize__, self._numpy.mtrand._rand._bit_generator
        self._python_memory = _memory(
            id(random.random.__self__) + start,  # type: ignore[attr-defined]
            _random.Random.__basicsize__ - start,
        )
        self._numpy_memory = _memory(self._bits.ctypes.state_address, _MT19937_BYTES)
        self._python_seen = self._numpy_seen = self._python_state = self._numpy_state = b""
        self._written: tuple[Any, ...] = ()

    def keep(self, step: int, slot: int | None = None) -> None:
        if (memory := self._python_memory.raw) != self._python_seen:
            self._read_python(memory)
        if (memory := self._numpy_memory.raw) != self._numpy_seen:
            self._read_numpy(memory)
        python, numpy = self._python_state, self._numpy_state
        cpu = _as_bytes(self._generator.get_state())
        cuda = b"" if self._gpu is None else _as_bytes(device.random_state(self._gpu))
        if (kept := (step, slot, python, numpy, cpu, cuda)) == self._written:
            return  # as at most steps' ends: an update draws no random number
        head = _HEAD.pack(step, len(python), len(numpy), len(cpu), len(cuda))
        offset = _SLOT_BYTES * (step % _STEP_SLOTS if slot is None else slot)
        try:
            os.pwritev(self._file, (head, python, numpy, cpu, cuda, _TAIL.pack(step)), offset)
            self._written = kept
        except OSError:
            pass  # the resume will be inexact, and said to be

    # A cached normal number is used up without a change to that memory.

    def _read_python(self, memory: bytes) -> None:
        state = random.getstate()
        self._python_state = marshal.dumps(state)
        self._python_seen = memory if state[2] is None else b""

    def _read_numpy(self, memory: bytes) -> None:
        kind, key, position, has_cached, cached = self._numpy.get_state()
        self._numpy_state = marshal.dumps((kind, key.tobytes(), position, has_cached, cached))
        self._numpy_seen = b"" if has_cached else memory

    def __del__(self) -> None:
        with suppress(AttributeError, OSError, TypeError):
            os.close(self._file)


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def read_slots(path: str, step: int) -> Slots:
    """Empty if the file has no state for that step."""
    slots: Slots = {}
    with suppress(OSError), open(path, "rb") as file:
        for slot in (step % _STEP_SLOTS, AT_ITERATOR, AT_FIRST_BATCH):
            file.seek(slot * _SLOT_BYTES)
            found = _parse(file.read(_SLOT_BYTES).ljust(_SLOT_BYTES, b"\0"))
            if found and (slot >= _STEP_SLOTS or found[0] == step):
                slots[slot if slot >= _STEP_SLOTS else 0] = found[1]
    return slots if 0 in slots else {}


def _parse(data: bytes) -> tuple[int, RandomState] | None:
    step, *sizes = _HEAD.unpack_from(data)
    parts, start = [], _HEAD.size
    for size in sizes:
        parts.append(data[start : start + size])
        start += size
    if not sizes[0] or data[start : start + _TAIL.size] != _TAIL.pack(step):
        return None
    return step, RandomState(marshal.loads(parts[0]), marshal.loads(parts[1]), *parts[2:])
