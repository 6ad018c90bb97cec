"""What this machine lacks: GPUs, a free port, disk space or shared memory."""

import errno
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from mendrun.hardware.types import Hardware
from mendrun.job.job import Job
from mendrun.job.settings import matching
from mendrun.preflight.files import named_paths
from mendrun.preflight.finding import Finding

_MIB = 2**20
SHARED_MEMORY = "/dev/shm"
LEAST_SHARED_MEMORY = 256 * _MIB
_LEAST_DISK = 100 * _MIB
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def too_many_ranks(job: Job, hardware: Hardware) -> Iterator[Finding]:
    """Never certain: ranks may share a GPU, or use none."""
    ranks, gpus = job.launch.local_ranks or 0, len(hardware.gpus)
    if hardware.known and 0 < gpus < ranks and not _avoids_gpus(job):
        text = f"{ranks} ranks will start on this node, which has {gpus} GPU{'s' * (gpus > 1)}."
        yield Finding("user_error", f"{text} NCCL needs one for each rank.", is_often_harmless=True)


def _avoids_gpus(job: Job) -> bool:
    return bool(job.launch.option("cpu")) or any(
        (setting.word == "gloo" and "backend" in setting.name)
        or (
            setting.word == "cpu"
            and setting.name in ("device", "accelerator", "trainer.accelerator")
        )
        or (setting.is_on and setting.name in ("cpu", "use_cpu", "no_cuda"))
        for setting in job.settings
    )


def busy_port(job: Job) -> Iterator[Finding]:
    launch = job.launch
    # Other nodes join the port, and several jobs or nodes can share one c10d store.
    binds = launch.node_rank == 0 and launch.option("rdzv_backend") in (None, "static")
    port = job.remedies.port or (launch.endpoint and launch.endpoint[1])
    if binds and launch.endpoint and port and _is_busy(port):
        # torchrun binds it itself. Under other launchers the script may choose another.
        certain = launch.launcher.binds_port and launch.nnodes[1] == 1
        yield Finding("port_in_use", f"Port {port}, where the workers meet, is in use.", certain)


def _is_busy(port: int) -> bool:
    """Binds as torch's store does, so connections that are only closing do not count."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def little_disk(job: Job) -> Iterator[Finding]:
    for output in named_paths(job, job.spellings.output)[:1]:
        free = _free_bytes(
            next(p for p in (output, *output.absolute().parents) if os.path.isdir(p))
        )
        weights = sum(map(_weight_bytes, named_paths(job, job.spellings.model)[:1]))
        if free is not None and free < max(_LEAST_DISK, weights):
            need = (
                f", and the model's weights take {weights // _MIB:,} MiB" if weights > free else ""
            )
            yield Finding("disk_full", f"Only {free // _MIB:,} MiB are free for {output}{need}.")


def _weight_bytes(model: Path) -> int:
    """A model's folder may hold the same weights in several formats."""
    names = os.listdir(model) if os.path.isdir(model) and os.access(model, os.R_OK) else []
    files = [model / name for name in names if os.path.isfile(model / name)]
    return max(sum(f.stat().st_size for f in files if f.suffix == s) for s in _WEIGHT_SUFFIXES)


def little_shared_memory(job: Job, hardware: Hardware) -> Iterator[Finding]:
    free = _free_bytes(Path(SHARED_MEMORY))
    if free is None or free >= LEAST_SHARED_MEMORY:
        return
    has_workers = any(p.number for p in matching(job.settings, job.spellings.loader_workers))
    if has_workers or (len(hardware.gpus) > 1 and job.launch.local_ranks != 1):
        yield Finding(
            "shm_exhausted",
            f"Only {free // _MIB} MiB are free in {SHARED_MEMORY}, which loader workers and NCCL"
            " use. In Docker, raise --shm-size.",
        )


def _free_bytes(folder: Path) -> int | None:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None  # some network mounts report no size
