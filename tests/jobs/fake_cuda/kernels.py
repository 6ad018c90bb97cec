"""Knows which tensors are on the stand-in, and runs or queues each operation on them."""

import math
import os
import sys
import threading
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import nccl, stream
from .stream import gpu, thread

aten = torch.ops.aten
ASSERTS = {
    aten.embedding: "Indexing.cu:1553: indexSelectSmallIndex: {} `srcIndex < srcSelectDimSize`",
    aten.index: 'IndexKernel.cu:113: operator(): {} `-sizes[i] <= index && "index out of bounds"`',
    aten._assert_async: "TensorCompare.cu:112: _assert_async_cuda_kernel: {} `input[0] != 0`",
}
_loaded = set()  # the kernels that have been launched


def is_on_gpu(tensor):
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and hasattr(tensor.untyped_storage(), "is_on_gpu")


def put_on_gpu(tensor):
    if tensor.layout is torch.strided:
        tensor.untyped_storage().is_on_gpu = True
    return tensor


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in(args, kwargs)
        is_for_gpu = any(map(is_on_gpu, inputs))
        if operator.namespace == "c10d":
            return nccl.launch(operator, args, kwargs, is_for_gpu)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or not is_for_gpu:
            return operator(*args, **kwargs)
        stream.check()
        if getattr(thread, "to_host", False) and kwargs.get("non_blocking"):
            host = torch.full_like(args[0], -12345)
            stream.copy_later(host, args[0])
            return host
        if operator is aten.copy_.default and args[2:] == (True,) and not is_on_gpu(args[0]):
            stream.copy_later(args[0].fill_(123), args[1].detach())
            return args[0]
        if _is_read_by_host(operator, args):
            if not all(each.is_contiguous() for each in inputs):  # a kernel has to gather it
                stream.drain()
            stream.synchronize()
            while gpu.fault == "copies":
                time.sleep(1)
            return operator(*args, **kwargs)
        _load_kernel(operator, inputs)
        is_queued = gpu.graph is not None or (stream.queue and not stream.is_on_side_stream())
        result = (_enqueue if is_queued else _run)(operator, args, kwargs)
        for each in tensors_in(result, _written(operator, args, kwargs)):
            put_on_gpu(each)
        return result


def _is_read_by_host(operator, args):
    # Any other target may be one that compiled code has made for the GPU.
    is_storage_copy = operator is aten.copy_.default and (
        args[0].dtype == torch.uint8 or hasattr(args[0].untyped_storage(), "is_on_host")
    )
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    has_unknown_output = (
        not tags.isdisjoint(operator.tags) and operator.overloadpacket != aten.index
    )
    is_copy = getattr(thread, "to_host", False) or (is_storage_copy and not is_on_gpu(args[0]))
    return is_copy or has_unknown_output


def _load_kernel(operator, inputs):
    """A first launch waits for all that is queued, and so does a side stream's allocation."""
    kernel = (operator, inputs[0].dtype)
    is_plain_copy = operator is aten.copy_.default and inputs[0].dtype == inputs[1].dtype
    if is_plain_copy and all(each.is_contiguous() for each in inputs):
        return
    allocates = stream.is_on_side_stream() and not operator._schema.is_mutable
    if kernel not in _loaded or allocates:
        stream.drain()
    _loaded.add(kernel)


def _written(operator, args, kwargs):
    arguments = operator._schema.arguments
    given = {**{each.name: value for each, value in zip(arguments, args, strict=False)}, **kwargs}
    return [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]


def _run(operator, args, kwargs):
    try:
        return operator(*args, **kwargs)
    except (IndexError, RuntimeError):
        if operator.overloadpacket not in ASSERTS:
            raise
    text = ASSERTS[operator.overloadpacket].format("block: [0,0,0], thread: [0,0,0] Assertion")
    print(f"/pytorch/aten/src/ATen/native/cuda/{text} failed.", file=sys.stderr, flush=True)
    stream.fail("assert")
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        stream.check()
    is_check = operator.overloadpacket is aten._assert_async
    return None if is_check else operator(*tree_map_only(torch.Tensor, torch.zeros_like, args))


def _enqueue(operator, args, kwargs):
    """A run on copies gives the results' shapes. The real one comes when the queue gets to it."""
    if operator.__name__.startswith(("empty", "new_empty")):
        return operator(*args, **kwargs)
    originals, written = {}, tensors_in(_written(operator, args, kwargs))

    def copy_of(tensor):
        copy = tensor.clone()
        originals[id(copy)] = (copy, tensor)
        return copy

    def as_launched(tensor):
        stays = is_on_gpu(tensor) or any(tensor is each for each in written)
        return tensor.detach() if stays else tensor.clone()

    copied_args, copied_kwargs = tree_map_only(torch.Tensor, copy_of, (args, kwargs))
    early = operator(*copied_args, **copied_kwargs)
    fresh = [each for each in tensors_in(early) if id(each) not in originals]
    if torch.Tag.nondeterministic_seeded in operator.tags:  # the host's generator has moved now
        drawn = [pair for pair in originals.values() if any(pair[1] is each for each in written)]
        _add(lambda: [tensor.copy_(copy) for copy, tensor in drawn])
    else:
        later = tree_map_only(torch.Tensor, as_launched, (args, kwargs))
        targets = [each.detach() for each in fresh]
        for each in filter(torch.is_floating_point, targets):
            each.fill_(math.nan)
        _add(lambda: _run_into(targets, operator, *later))
    return tree_map_only(torch.Tensor, lambda t: originals.get(id(t), (t, t))[1], early)


def _add(job):
    (stream.submit if gpu.graph is None else gpu.graph.append)(job)


def _run_into(targets, operator, args, kwargs):
    given = set(map(id, tensors_in(args, kwargs)))
    results = [each for each in tensors_in(operator(*args, **kwargs)) if id(each) not in given]
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


def install():
    """A dispatch mode holds for one thread only."""
    run = threading.Thread.run

    def run_with_kernels(self):
        with Kernels():
            run(self)

    threading.Thread.run = run_with_kernels
    Kernels().__enter__()
