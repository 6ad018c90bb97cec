"""Saves the random state of cuDNN's LSTM, GRU and RNN, which `get_rng_state` leaves out.

torch keeps it in a tensor that Python has no name for, and makes a new one after the GPU's
generator has been set. It shows itself only as an argument of `_cudnn_rnn`.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from ... import device
from .state.capture import StateNode
from .state.tensors import TensorTable

_KIND = "cudnn dropout"
_PATH = ("torch", _KIND)


class _FoundState(Exception):
    """Ends the call before it draws."""


def gpu_with_rnn_dropout(model: Any) -> Any:
    rnn = sys.modules["torch"].nn.RNNBase
    layers = [each for each in model.modules() if isinstance(each, rnn) and each.dropout]
    gpus = device.gpus_of([weight for layer in layers for weight in layer.parameters()])
    return next(iter(gpus), None)


def rnn_dropout_nodes(gpu: Any, table: TensorTable) -> list[StateNode]:
    state = None if gpu is None else _state(gpu, is_training=False)
    return [] if state is None else [StateNode(_PATH, _KIND, "new", table.put(state.clone()))]


def restore_rnn_dropout(nodes: list[StateNode], table: TensorTable) -> None:
    """Is called once the generator has been set. It leaves that where it is."""
    saved = next((table.get(node.data) for node in nodes if node.kind == _KIND), None)
    if saved is None or (gpu := device.main_gpu()) is None:
        return
    generator = sys.modules["torch"].cuda.default_generators[gpu.index]
    offset = generator.get_offset()
    _state(gpu, is_training=True)  # it draws the new state's seed
    drawn = generator.get_offset() - offset
    generator.set_offset(offset - drawn if drawn <= offset else offset)
    # Otherwise the job had just set a seed, and so makes a new state itself.
    state = _state(gpu, is_training=True) if drawn <= offset else None
    if state is not None and state.shape == saved.shape:
        state.copy_(saved)


def _state(gpu: Any, is_training: bool) -> Any:
    torch = sys.modules["torch"]
    layer, inputs, hidden = _tiny_rnn(gpu)
    try:
        with torch.no_grad(), _spy():
            layer.train(is_training).forward(inputs, hidden)
    except _FoundState as found:
        return found.args[0]
    return None  # cuDNN is turned off


@functools.cache
def _tiny_rnn(gpu: Any) -> tuple[Any, Any, Any]:
    torch = sys.modules["torch"]
    # On a real device, its weights would draw from the job's generator.
    layer = torch.nn.RNN(1, 1, 2, dropout=0.5, device="meta", dtype=torch.float32)
    zeros = torch.zeros(2, 1, 1, device=gpu, dtype=torch.float32)
    return layer.to_empty(device=gpu), zeros, zeros


@functools.cache
def _spy() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Spy(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(_, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.overloadpacket is sys.modules["torch"].ops.aten._cudnn_rnn:
                raise _FoundState(args[-1])
            return op(*args, **(kwargs or {}))

    return Spy()
