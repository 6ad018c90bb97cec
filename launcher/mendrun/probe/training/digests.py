"""Digests and samples of tensors, which are read from a GPU without waiting for it."""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from .. import device
from .script.variables import digest, is_plain

_MOST_ELEMENTS = 2048  # of one tensor; a larger one is sampled
_MOST_TENSORS = 8
_MOST_OBJECTS = 64


class Queued(NamedTuple):
    """What the GPU is to compute, and another stream may read once the events have passed."""

    value: Any
    events: list[Any]


class LateValues:
    """Collects groups of small tensors by name, and gives their values once they are all there."""

    def __init__(self) -> None:
        self._groups: dict[str, list[Any]] = {}
        self._late: device.LateIntegers | None = None

    def add_digest(self, name: str, tensors: Sequence[Any]) -> None:
        self._groups[name] = [_checksum(tensor).view(1) for tensor in tensors]

    def add_floats(self, name: str, tensor: Any) -> None:
        torch = sys.modules["torch"]
        bits = tensor.detach().reshape(-1).to(torch.float64).clone().view(torch.int64)
        self._groups.setdefault(name, []).append(bits)

    def _on_gpu(self) -> list[Any]:
        return [each for group in self._groups.values() for each in group if each.is_cuda]

    def read(self, wait: bool = False) -> dict[str, list[int]] | None:
        """Returns None while some are on their way."""
        on_gpu = self._on_gpu()
        if wait or not on_gpu:
            copied: list[int] | None = device.read(on_gpu, "int64")
        else:
            self._late = self._late or device.LateIntegers([n for each in on_gpu for n in each])
            copied = self._late.read()
        if copied is None:
            return None
        late = iter(copied)
        return {
            name: [
                value
                for each in group
                for value in (islice(late, len(each)) if each.is_cuda else each.tolist())
            ]
            for name, group in self._groups.items()
        }


def as_digest(values: Sequence[int]) -> str:
    return digest(values) if values else ""


def as_floats(values: Sequence[int]) -> tuple[float, ...]:
    return struct.unpack(f"{len(values)}d", struct.pack(f"{len(values)}q", *values))


def digest_now(tensors: Sequence[Any]) -> str:
    """Digests tensors at once. It waits for the GPU, so it is only for the start of a training."""
    return as_digest(device.read([_checksum(tensor) for tensor in tensors], "int64"))


def spread(items: Sequence[Any], most: int = _MOST_TENSORS) -> list[Any]:
    """Picks the first, the last and evenly between."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def sample(tensor: Any, most: int) -> Any:
    """Takes at most that many elements from all over it, without a copy of the whole."""
    tensor = tensor.detach()
    while tensor.numel() > most and not tensor.is_contiguous() and max(tensor.shape) > 1:
        longest = max(range(tensor.dim()), key=tensor.size)
        every = min(tensor.size(longest), -(-tensor.numel() // most))
        tensor = tensor[(slice(None),) * longest + (slice(None, None, every),)]
    flat = tensor.reshape(-1)
    return flat[:: (len(flat) // most) | 1][:most].contiguous()  # an odd stride meets each column


def mean_size(tensor: Any) -> Any:
    """Gives a number that a GPU's noise hardly moves, unlike a digest."""
    return sample(tensor, _MOST_ELEMENTS).float().abs().mean()


def _checksum(tensor: Any) -> Any:
    """Sums a sample of a tensor's bits.

    A sum of integers is exact in any order, and the factors make their places count.
    """
    torch = sys.modules["torch"]
    values = sample(tensor, _MOST_ELEMENTS)
    bits = values.view(getattr(torch, f"int{8 * values.element_size()}")).to(torch.int64)
    return (bits * torch.arange(1, 2 * len(bits), 2, device=bits.device)).sum()


class Inputs:
    """The tensors of one batch. It only refers to them, which costs next to nothing."""

    def __init__(self, batch: Any) -> None:
        self._tensors = [(each, each._version) for each in islice(tensors_in(batch), _MOST_TENSORS)]

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def unchanged(self) -> dict[str, Any]:
        """Names the tensors by place and dtype, without any that were since changed in place."""
        return {
            f"{place}:{tensor.dtype}": tensor
            for place, (tensor, version) in enumerate(self._tensors)
            if tensor._version == version and is_plain(tensor)
        }

    def samples(self) -> dict[str, Any]:
        """Returns all that the trail's digests read: of each tensor, and of its first sample."""
        found = {}
        for name, tensor in self.unchanged().items():
            found[f"input {name}"] = sample(tensor, _MOST_ELEMENTS)
            found[f"sample {name}"] = sample(tensor[0] if tensor.dim() else tensor, _MOST_ELEMENTS)
        return found


def tensors_in(batch: Any) -> Iterator[Any]:
    tensor = sys.modules["torch"].Tensor
    queue = [batch]
    for each in islice(queue, _MOST_OBJECTS):
        kind = type(each)
        if kind is tensor:
            if each.grad_fn is None and not each.is_inference():
                yield each
        elif issubclass(kind, dict):  # by key, since a collator may take its keys from a set
            items = islice(dict.items(each), _MOST_OBJECTS)
            queue += [value for _, value in sorted(items, key=lambda item: str(item[0]))]
        elif issubclass(kind, (list, tuple)):
            queue += islice(each, _MOST_OBJECTS)
        elif issubclass(kind, Mapping) or hasattr(kind, "__dataclass_fields__"):
            with suppress(TypeError):  # its own methods could load or compute something
                queue.append(vars(each))
