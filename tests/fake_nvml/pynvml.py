"""A stand-in for nvidia-ml-py. The JSON file named in FAKE_NVML describes the machine, and is
read again on every call, so a test or a job can break a GPU at any moment.

    {"fail": {"nvmlInit": "DriverNotLoaded"},
     "gpus": [{"name": "Tesla V100", "capability": [7, 0], "xids": [79], "fail": {"*": "hang"}}]}

`fail` maps a function, or "*", to an error's name or to "hang". Each GPU may have the keys of
DEFAULTS. An Xid appended to `xids` is an event; `[31, 2]` is one in MIG instance 2.
"""

import ctypes
import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

DEFAULTS = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory": 80 * 2**30,
    "used": 2**29,
    "processes": {},  # bytes by pid
    "capability": [9, 0],
    "clock_events": 0,
    "ecc_volatile": 0,
    "ecc_aggregate": 0,
    "remapped_rows": [0, 0, 0, 0],  # corrected, uncorrected, pending, failed
    "retirement_pending": 0,
    "recovery_action": None,  # as with a driver that is too old to give one
    "xids": [],
    "mig": [],  # slices, each with a uuid, name, memory and instance
    "fail": {},
}
CODES = {
    "InvalidArgument": 2,
    "NotSupported": 3,
    "NoPermission": 4,
    "NotFound": 6,
    "DriverNotLoaded": 9,
    "Timeout": 10,
    "LibraryNotFound": 12,
    "FunctionNotFound": 13,
    "GpuIsLost": 15,
    "ResetRequired": 16,
    "LibRmVersionMismatch": 18,
    "Unknown": 999,
}
# As in NVML, a handle is a pointer, and equals no other pointer to the same device.
Handle = ctypes.POINTER(ctypes.c_char)


class NVMLError(Exception):
    def __init__(self, name):
        super().__init__(name)
        self.value = CODES[name]


def _handle(index, slice_number=0):
    return ctypes.cast((index + 1) * 256 + slice_number, Handle)


def _place(handle):
    index, slice_number = divmod(ctypes.cast(handle, ctypes.c_void_p).value, 256)
    return index - 1, slice_number


def _obey(described, function):
    failures = described.get("fail", {})
    failure = failures.get(function, failures.get("*"))
    if failure == "hang":
        threading.Event().wait()
    if failure:
        raise NVMLError(failure)


def _gpus(function):
    machine = json.loads(Path(os.environ["FAKE_NVML"]).read_text())
    _obey(machine, function)
    return [
        {**DEFAULTS, "uuid": f"GPU-{index:02x}abcdef-0000-4000-8000-000000000000", **gpu}
        for index, gpu in enumerate(machine.get("gpus", []))
    ]


def _device(function, handle):
    index, slice_number = _place(handle)
    gpus = _gpus(function)
    if index >= len(gpus):
        raise NVMLError("InvalidArgument")
    _obey(gpus[index], function)
    return gpus[index]["mig"][slice_number - 1] if slice_number else gpus[index]


def nvmlInit():
    _gpus("nvmlInit")


def nvmlDeviceGetCount():
    return len(_gpus("nvmlDeviceGetCount"))


def nvmlDeviceGetHandleByIndex(index):
    _device("nvmlDeviceGetHandleByIndex", _handle(index))
    return _handle(index)


def nvmlDeviceGetHandleByUUID(uuid):
    for index, gpu in enumerate(_gpus("nvmlDeviceGetHandleByUUID")):
        for slice_number, device in enumerate([gpu, *gpu["mig"]]):
            if device["uuid"] == uuid:
                return _handle(index, slice_number)
    raise NVMLError("NotFound")


def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle):
    _device("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle)
    return _handle(_place(handle)[0])


def nvmlDeviceGetGpuInstanceId(handle):
    return _device("nvmlDeviceGetGpuInstanceId", handle)["instance"]


def nvmlDeviceGetName(handle):
    return _device("nvmlDeviceGetName", handle)["name"]


def nvmlDeviceGetUUID(handle):
    return _device("nvmlDeviceGetUUID", handle)["uuid"]


def nvmlDeviceGetMemoryInfo(handle):
    gpu = _device("nvmlDeviceGetMemoryInfo", handle)
    return SimpleNamespace(total=gpu["memory"], used=gpu.get("used", 0))


def nvmlDeviceGetComputeRunningProcesses(handle):
    sizes = _device("nvmlDeviceGetComputeRunningProcesses", handle)["processes"]
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=size) for pid, size in sizes.items()]


def nvmlDeviceGetCurrentClocksEventReasons(handle):
    return _device("nvmlDeviceGetCurrentClocksEventReasons", handle)["clock_events"]


def nvmlDeviceGetTemperature(handle, sensor):
    _device("nvmlDeviceGetTemperature", handle)
    return 40


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(_device("nvmlDeviceGetCudaComputeCapability", handle)["capability"])


def nvmlDeviceGetTotalEccErrors(handle, error_type, counter):
    gpu = _device("nvmlDeviceGetTotalEccErrors", handle)
    return gpu["ecc_aggregate" if counter else "ecc_volatile"] if error_type == 1 else 0


def nvmlDeviceGetRemappedRows(handle):
    return tuple(_device("nvmlDeviceGetRemappedRows", handle)["remapped_rows"])


def nvmlDeviceGetRetiredPagesPendingStatus(handle):
    return _device("nvmlDeviceGetRetiredPagesPendingStatus", handle)["retirement_pending"]


def nvmlDeviceGetFieldValues(handle, fields):
    value = SimpleNamespace(uiVal=_device("nvmlDeviceGetFieldValues", handle)["recovery_action"])
    known = () if value.uiVal is None else (230,)
    return [
        SimpleNamespace(nvmlReturn=0 if field in known else CODES["NotSupported"], value=value)
        for field in fields
    ]


def nvmlEventSetCreate():
    _gpus("nvmlEventSetCreate")
    return {}  # for each registered GPU, how many of its Xids are past


def nvmlDeviceRegisterEvents(handle, event_types, events):
    xids = _device("nvmlDeviceRegisterEvents", handle)["xids"]
    if event_types & 0x8:
        events[_place(handle)[0]] = len(xids)


def nvmlEventSetWait(events, timeout_ms):
    gpus = _gpus("nvmlEventSetWait")
    for index, past in events.items():
        if past < len(gpus[index]["xids"]):
            events[index] += 1
            event = gpus[index]["xids"][past]
            xid, instance = event if isinstance(event, list) else (event, 0xFFFFFFFF)
            return SimpleNamespace(device=_handle(index), eventData=xid, gpuInstanceId=instance)
    raise NVMLError("Timeout")


def nvmlEventSetFree(events):
    events.clear()
