"""How much a job may still write: the disk's free space, or what is left of its quota."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_QUOTACTL_FD = 443  # on every architecture, since Linux 5.14
_GET_QUOTA = 0x800007
_USER = 0
_GROUP = 1
_BLOCK_BYTES = 1024


class _Quota(ctypes.Structure):
    """The kernel's `if_dqblk`."""

    _fields_ = (
        ("hard_blocks", ctypes.c_uint64),
        ("soft_blocks", ctypes.c_uint64),
        ("used_bytes", ctypes.c_uint64),
        ("rest", ctypes.c_uint64 * 6),
    )


def free_bytes(path: Path) -> int | None:
    """Return the free space, if the filesystem tells. A project's quota shows as its size."""
    disk = shutil.disk_usage(path)
    return min([*_left_of_quotas(path), *([disk.free] if disk.total else [])], default=None)


def _left_of_quotas(path: Path) -> Iterator[int]:
    """It asks, since taking the room to try could make the job's own write fail."""
    syscall = ctypes.CDLL(None).syscall
    descriptor = os.open(path, os.O_PATH)
    try:
        for kind, owner in ((_USER, os.geteuid()), (_GROUP, os.fstat(descriptor).st_gid)):
            quota = _Quota()
            command = ctypes.c_uint(_GET_QUOTA << 8 | kind)
            is_known = not syscall(_QUOTACTL_FD, descriptor, command, owner, ctypes.byref(quota))
            if is_known and quota.hard_blocks:
                yield max(0, quota.hard_blocks * _BLOCK_BYTES - quota.used_bytes)
    finally:
        os.close(descriptor)
