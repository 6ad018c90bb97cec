"""Importing this makes `torch.cuda` list the fake NVML's GPUs, by torch's own rules of visibility.

It is not part of the stand-in by default, since a framework would then try to use them.
"""

from itertools import takewhile
from types import SimpleNamespace

import pynvml
import torch


def _properties(index):
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return SimpleNamespace(
        uuid=pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-"),
        name=pynvml.nvmlDeviceGetName(handle),
        major=major,
        minor=minor,
        total_memory=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
    )


def _visible():
    gpus = [_properties(index) for index in range(pynvml.nvmlDeviceGetCount())]
    entries = torch.cuda._parse_visible_devices()
    if entries and isinstance(entries[0], str):
        entries = torch.cuda._transform_uuid_to_ordinals(entries, [f"GPU-{g.uuid}" for g in gpus])
    return [gpus[index] for index in takewhile(lambda index: index < len(gpus), entries)]


vars(torch.cuda).update(
    is_available=lambda: bool(_visible()),
    device_count=lambda: len(_visible()),
    get_device_properties=lambda index: _visible()[index],
)
