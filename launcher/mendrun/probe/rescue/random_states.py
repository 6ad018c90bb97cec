"""Keeps a rank's random state in a file, so that it outlives the rank.

The file has a slot for each of the last few steps, and two for the start of an epoch.
"""

from __future__ import annotations

import ctypes
import json
import marshal
import os
import random
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from .. import device, protocol

_STEP_SLOTS = 4  # the ranks are never further apart than this
AT_ITERATOR = _STEP_SLOTS
AT_FIRST_BATCH = _STEP_SLOTS + 1
_SLOT_BYTES = 2**14
_HEAD = struct.Struct("<q4I")  # the step, and the size of each of the four states
_TAIL = struct.Struct("<q")  # the step again, since a kill can cut a write short
_MT19937_BYTES = 2500
_WATCHED_BYTES = 64  # its position, and the words beside that, which each refill or seed changes
# In the state of torch's generator, 624 words of 8 bytes follow the seed and the position.
_TORCH_WORDS = slice(24, 24 + 624 * 8)
_TORCH_SEARCHED_BYTES = 256  # of the generator's own memory, which is ten times as large


class RandomState(NamedTuple):
    """Python's, numpy's and torch's generators, as plain values."""

    python: Any
    numpy: Any  # a tuple for MT19937, and JSON text for any other bit generator
    cpu: bytes
    cuda: bytes  # of this rank's GPU; empty without one

    @classmethod
    def now(cls, gpu: Any) -> RandomState:
        """`gpu` is None until a loss has shown it."""
        import_module("numpy.random")
        gpu = device.main_gpu() if gpu is None else gpu
        cpu = device.as_bytes(sys.modules["torch"].default_generator.get_state())
        cuda = b"" if gpu is None else device.as_bytes(device.random_state(gpu))
        return cls(random.getstate(), _numpy_now(), cpu, cuda)

    def as_text(self) -> tuple[Any, ...]:
        """Encodes it for `torch.load`, which refuses bytes unless it is told to trust the file."""
        return self.python, _with_key(self.numpy, bytes.hex), self.cpu.hex(), self.cuda.hex()

    @classmethod
    def from_text(cls, text: tuple[Any, ...]) -> RandomState:
        python, numpy, cpu, cuda = text
        return cls(python, _with_key(numpy, bytes.fromhex), *map(bytes.fromhex, (cpu, cuda)))

    def numpy_state(self) -> Any:
        """Gives what `numpy.random.set_state` takes, in a form that Trainer agrees to load."""
        if isinstance(self.numpy, str):
            return json.loads(self.numpy)
        frombuffer = sys.modules["numpy"].frombuffer
        return _with_key(self.numpy, lambda key: frombuffer(key, "uint32").copy())

    def tensors(self) -> tuple[Any, Any]:
        """Returns the CPU's state, and the GPU's or None."""
        return _as_tensor(self.cpu), _as_tensor(self.cuda) if self.cuda else None

    def restore(self) -> None:
        cpu, cuda = self.tensors()
        random.setstate(self.python)
        _set_numpy_state(self.numpy_state())
        sys.modules["torch"].set_rng_state(cpu)
        if cuda is not None:
            device.set_random_state(cuda)


Slots = dict[int, RandomState]  # slot 0 has the state at the step that is saved
RankStates = list[Slots]


def _with_key(numpy: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(numpy, str):
        return numpy
    kind, key, *rest = numpy
    return (kind, convert(key), *rest)


def _set_numpy_state(state: Any) -> None:
    """Sets the state, also if the script changed its bit generator in the skipped steps."""
    numpy = sys.modules["numpy"].random
    kind = state["bit_generator"] if isinstance(state, dict) else state[0]
    if numpy.mtrand._rand._bit_generator.state["bit_generator"] != kind:
        numpy.set_bit_generator(getattr(numpy, kind)())
    numpy.set_state(state)


def _numpy_now() -> Any:
    state = sys.modules["numpy"].random.mtrand._rand.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return json.dumps(state, default=lambda array: array.tolist())
    key = state["state"]["key"].tobytes()
    return "MT19937", key, state["state"]["pos"], state["has_gauss"], state["gauss"]


def loadable_numpy_state() -> Any:
    """Reads numpy's state as `RandomState.numpy_state` gives it."""
    return RandomState(python=None, numpy=_numpy_now(), cpu=b"", cuda=b"").numpy_state()


def _as_tensor(state: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()


class RandomStateFile:
    """This rank's file. The host's states are slow to read, and seldom change in a job on a GPU."""

    def __init__(self, folder: str, rank: int | str, gpu: Any) -> None:
        import numpy

        self.path = protocol.random_file(folder, rank)
        self._gpu = gpu
        self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._numpy: Any = numpy.random
        self._numpy_global = self._numpy.mtrand._rand
        self._generator = sys.modules["torch"].default_generator
        # The generators' own memory, which shows at next to no cost whether they have been used.
        self._python_memory = _memory(
            id(random.random.__self__) + object.__basicsize__,  # type: ignore[attr-defined]
            _WATCHED_BYTES,
        )
        self._bits: Any = None  # numpy's bit generator, which the script may replace at any time
        self._numpy_memory: Any = None
        self._torch_memory = _torch_memory(self._generator)
        # A bytearray compares with such memory without a copy.
        self._python_seen = self._numpy_seen = self._torch_seen = bytearray()
        self._python_state = self._numpy_state = self._torch_state = b""
        self._written: tuple[Any, ...] = ()
        self._unwritten: tuple[Any, ...] = ()
        self.waits = False  # for `flush`, since no other rank could use the file

    def keep(self, step: int, slot: int | None = None) -> None:
        if self._python_seen != self._python_memory:
            self._read_python()
        if (bits := self._numpy_global._bit_generator) is not self._bits:
            self._follow_numpy(bits)
        if not self._numpy_seen or self._numpy_seen != self._numpy_memory:
            self._read_numpy()
        if self._torch_seen != self._torch_memory:
            self._read_torch()
        cuda = None if self._gpu is None else device.random_state(self._gpu)
        self._unwritten = step, slot, self._python_state, self._numpy_state, self._torch_state, cuda
        if not self.waits:
            self.flush()

    def flush(self) -> None:
        if not self._unwritten:
            return
        step, slot, python, numpy, cpu, cuda = self._unwritten
        cuda = b"" if cuda is None else device.as_bytes(cuda)
        if (kept := (step, slot, python, numpy, cpu, cuda)) == self._written:
            return  # as at most steps' ends: an update draws no random number
        if _HEAD.size + len(python) + len(numpy) + len(cpu) + len(cuda) + _TAIL.size > _SLOT_BYTES:
            return  # it would spoil the next slot
        head = _HEAD.pack(step, len(python), len(numpy), len(cpu), len(cuda))
        offset = _SLOT_BYTES * (step % _STEP_SLOTS if slot is None else slot)
        try:
            os.pwritev(self._file, (head, python, numpy, cpu, cuda, _TAIL.pack(step)), offset)
            self._written = kept
        except OSError:
            pass  # the resume will be inexact, and said to be

    def keep_at_iterator(self) -> None:
        self.keep(0, AT_ITERATOR)

    def keep_at_first_batch(self) -> None:
        self.keep(0, AT_FIRST_BATCH)

    def _follow_numpy(self, bits: Any) -> None:
        """Watches another bit generator.

        Only MT19937's memory is known. The others have small states, which are always read.
        """
        size = _WATCHED_BYTES if type(bits) is self._numpy.MT19937 else 0
        self._bits = bits
        self._numpy_memory = _memory(bits.ctypes.state_address + _MT19937_BYTES - size, size)
        self._numpy_seen = bytearray()

    # A cached normal number is used up without a change to that memory.

    def _read_python(self) -> None:
        memory = bytearray(self._python_memory)
        state = random.getstate()
        self._python_state = marshal.dumps(state)
        self._python_seen = memory if state[2] is None else bytearray()

    def _read_numpy(self) -> None:
        memory = bytearray(self._numpy_memory)
        state = _numpy_now()
        self._numpy_state = marshal.dumps(state)
        self._numpy_seen = bytearray() if isinstance(state, str) or state[3] else memory

    def _read_torch(self) -> None:
        memory = bytearray(self._torch_memory or b"")
        self._torch_state = state = device.as_bytes(self._generator.get_state())
        self._torch_seen = bytearray() if any(state[_TORCH_WORDS.stop :]) else memory

    def __del__(self) -> None:
        with suppress(AttributeError, OSError, TypeError):
            os.close(self._file)


def _memory(address: int, size: int) -> Any:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B") if size else b""


def _torch_memory(generator: Any) -> Any:
    """Finds its seed, its position and its first words. Returns None in an unknown layout."""
    state = device.as_bytes(generator.get_state())
    first_words = struct.pack("8I", *struct.unpack_from("8Q", state, _TORCH_WORDS.start))
    address = getattr(generator, "_cdata", 0)
    start = bytes(_memory(address, _TORCH_SEARCHED_BYTES)).find(first_words) if address else -1
    return _memory(address, start + len(first_words)) if start > 0 else None


def read_slots(path: str, step: int) -> Slots:
    """Reads the states for a step, or none if the file has none for it."""
    slots: Slots = {}
    for slot in (step % _STEP_SLOTS, AT_ITERATOR, AT_FIRST_BATCH):
        found = read_slot(path, slot)
        if found and (slot >= _STEP_SLOTS or found[0] == step):
            slots[slot if slot >= _STEP_SLOTS else 0] = found[1]
    return slots if 0 in slots else {}


def read_slot(path: str, slot: int) -> tuple[int, RandomState] | None:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(slot * _SLOT_BYTES)
        return _parse(file.read(_SLOT_BYTES).ljust(_SLOT_BYTES, b"\0"))
    return None


def _parse(data: bytes) -> tuple[int, RandomState] | None:
    step, *sizes = _HEAD.unpack_from(data)
    parts = []
    start = _HEAD.size
    for size in sizes:
        parts.append(data[start : start + size])
        start += size
    if not sizes[0] or data[start : start + _TAIL.size] != _TAIL.pack(step):
        return None
    return step, RandomState(marshal.loads(parts[0]), marshal.loads(parts[1]), *parts[2:])
