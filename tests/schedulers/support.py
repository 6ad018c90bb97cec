"""What the tests on real daemons share."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness import free_port

REPOSITORY = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
TOOLS = REPOSITORY / ".system-tools/bin"


def tool(name):
    if not (TOOLS / name).exists():
        pytest.skip(f"needs {name}; .ci/install-system installs it")
    return TOOLS / name


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}; .ci/install-system installs them")


def plain_environment():
    """Without the variables of any scheduler that runs the tests themselves."""
    foreign = ("SLURM_", "SBATCH_", "SRUN_", "PET_", "MENDRUN_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return env | {"PATH": PATH, "OMP_NUM_THREADS": "1"}


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return result


def wait_while_it_writes(process, log, describe, silence=120):
    """Returns its exit code. A busy machine only makes a job slow; a stall makes it silent."""
    size, grew_at = 0, time.monotonic()
    while process.poll() is None:
        if (now := log.stat().st_size) != size:
            size, grew_at = now, time.monotonic()
        if time.monotonic() > grew_at + silence:
            pytest.fail(f"silent for {silence} s after:\n{text_of(log)}\n{describe()}")
        time.sleep(0.1)
    return process.returncode


def describe_process(pid):
    """Its command, and what each of its threads is doing."""
    with suppress(psutil.NoSuchProcess, OSError):
        lines = [f"{pid} {' '.join(psutil.Process(pid).cmdline())[:200]}"]
        for thread in Path(f"/proc/{pid}/task").iterdir():
            name, waits_in = (text_of(thread / file).strip() for file in ("comm", "wchan"))
            lines.append(f"{name}: {psutil.Process(int(thread.name)).status()} {waits_in}")
        return "\n    ".join(lines)
    return f"{pid} has ended"


def free_ports(count):
    first = free_port(count)
    return list(range(first, first + count))


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.wait()


def text_of(path):
    return path.read_text() if path.exists() else ""
