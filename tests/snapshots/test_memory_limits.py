"""Timed snapshots under a real cgroup's limit, and beside a full /dev/shm."""

import os
from pathlib import Path

import pytest

from harness import MENDRUN, wait_for
from snapshots.loops import script

pytestmark = [pytest.mark.system, pytest.mark.trains]
MIB = 2**20
# The first timed snapshot comes after 30 s.
JOB = """
    model = nn.Linear(2000, 2000)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader, hoard = DataLoader(ROWS, 4, num_workers=1), []
    while not os.path.exists("end"):
        for x in loader:
            model(x.repeat(1, 500)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if os.path.exists("grow"):
                hoard.append(b"x" * 30 * 2**20)
            time.sleep(0.3)
"""
SMALL_SHM = 'mount -t tmpfs -o size=1m none /dev/shm && echo $$ > "$0/cgroup.procs" && exec "$@"'


@pytest.fixture
def cgroup():
    """Is a child of this process's, so it can only narrow the limits."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().split()]
    own = next((f"memory{path}" for _, kind, path in lines if kind == "memory"), lines[-1][2])
    folder = Path(f"/sys/fs/cgroup/{own}/mendrun-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made: {error}")
    limit = next(
        filter(Path.exists, (folder / "memory.max", folder / "memory.limit_in_bytes")), None
    )
    if limit:
        limit.write_text(str(2000 * MIB))
        yield folder
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()
    if not limit:
        pytest.skip("a child cgroup cannot limit memory here")


@pytest.mark.cold
def test_they_need_no_shared_memory_and_are_given_up_before_the_job_lacks_any(trial, cgroup):
    trial.write("train.py", script(JOB))
    launcher = ["unshare", "--mount", "sh", "-c", SMALL_SHM, str(cgroup), *MENDRUN]
    process = trial.start("exec --mend-set standby=false python train.py", launcher=launcher)
    wait_for(lambda: trial.events("rescued"), seconds=120)
    assert list(trial.dir.glob("run/rescue/*/snapshot/*.pt"))
    (trial.dir / "grow").touch()
    (event,) = wait_for(lambda: trial.events("not_rescued"))
    (trial.dir / "grow").unlink()
    assert "the job needs the memory" in event["text"]
    (trial.dir / "end").touch()
    assert len(trial.finish(process, 0)["attempts"]) == 1
