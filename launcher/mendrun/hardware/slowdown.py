"""Looks for what could be slowing a node's GPUs while its job runs."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from mendrun.hardware import nvml
from mendrun.hardware.backend import GpuLibraryError, TimedCaller
from mendrun.hardware.nvidia import NVIDIA
from mendrun.hardware.types import Hardware

_TIMEOUT_SECONDS = 1.0
# From nvml.h. The software power cap is left out: every GPU at full load runs into it.
_THROTTLES = {0x60: "heat", 0x80: "its power supply", 0x08: "its hardware's protection"}


def gpu_slowdowns(hardware: Hardware, own_pids: Collection[int]) -> tuple[str, ...]:
    """Empty where nothing is found, or nothing can be asked."""
    indices = sorted({gpu.index for gpu in hardware.in_use})
    if indices and hardware.vendor == NVIDIA.vendor:
        with suppress(GpuLibraryError):
            return TimedCaller(_TIMEOUT_SECONDS).run(
                lambda: tuple(text for index in indices for text in _examine(index, own_pids))
            )
    return ()


def _examine(index: int, own_pids: Collection[int]) -> Iterator[str]:
    handle = nvml.ask("nvmlDeviceGetHandleByIndex", index)
    if handle is None:
        return
    reasons = nvml.ask("nvmlDeviceGetCurrentClocksEventReasons", handle)
    if reasons is None:
        reasons = nvml.ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle) or 0
    if why := next((text for bits, text in _THROTTLES.items() if reasons & bits), None):
        yield f"GPU {index} is throttled by {why}"
    pids = {each.pid for each in nvml.ask("nvmlDeviceGetComputeRunningProcesses", handle) or ()}
    # In a container the driver gives the host's pids, and the job's own would look foreign.
    if (others := pids.difference(own_pids)) and others != pids:
        yield f"GPU {index} also runs pid {min(others)}, which is not the job's"
