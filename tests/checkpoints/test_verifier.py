"""The helper process."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.checkpoints.verifying.verify import verify
from mendrun.process.helper import Helper


def zeros(path, size):
    header = {"weight": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + size)
    return path


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def small(tmp_path):
    return zeros(tmp_path / "small\n.safetensors", 64)


@pytest.fixture
def endless(tmp_path):
    """A sparse file, which takes minutes to read and no room on the disk."""
    return zeros(tmp_path / "endless.safetensors", 1 << 40)


@pytest.fixture
def verifier():
    with closing(Verifier(Helper)) as verifier:
        yield verifier


def test_only_the_named_files_belong_to_a_checkpoint(verifier, tmp_path):
    (tmp_path / "checkpoint-4").mkdir()
    zeros(tmp_path / "model.safetensors", 64)
    (tmp_path / "checkpoint-4/optimizer.pt").touch()
    (tmp_path / "theirs.pt").touch()

    def state(*only):
        return verifier.submit(tmp_path, only).result().state

    assert verifier.submit(tmp_path).result().reason == "theirs.pt is empty"
    assert state("model.safetensors") is state("./model.safetensors", "gone.tmp") is State.SOUND
    assert state("model.safetensors", "checkpoint-4/optimizer.pt") is State.BROKEN
    assert state() is state(f"../{tmp_path.name}/model.safetensors") is State.UNKNOWN


def test_other_files_in_the_folder_are_not_even_listed(tmp_path, monkeypatch):
    zeros(tmp_path / "model.safetensors", 64)
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        patch.delattr(os, "listdir")
        found = verify(tmp_path, only=["model.safetensors"])
    assert found.state is State.SOUND


def test_a_shard_that_is_not_named_is_missing_or_on_another_node(verifier, tmp_path):
    first, second = (zeros(tmp_path / f"m-0000{n}-of-00002.safetensors", 64) for n in (1, 2))
    whole = verifier.submit(tmp_path, [first.name]).result()
    assert (whole.state, whole.missing, whole.lacks) == (State.BROKEN, second.name, "")
    with closing(Verifier(Helper, partial=True)) as partial:
        share = partial.submit(tmp_path, [first.name]).result()
        assert (share.state, share.has_weights, share.lacks) == (State.SOUND, True, second.name)
        assert partial.submit(tmp_path).result().lacks == ""
        os.truncate(first, 100)
        torn = partial.submit(tmp_path, [first.name]).result()
        assert (torn.state, torn.lacks) == (State.BROKEN, "")


def test_one_quiet_helper_starts_when_needed(verifier, small):
    assert verifier.pid is None
    assert verifier.submit(small).result() == verify(small)
    helper = psutil.Process(verifier.pid)
    assert verifier.submit(small.with_name("absent")).result().state is State.UNKNOWN
    assert verifier.pid == helper.pid == os.getsid(helper.pid)
    assert helper.nice() == min(os.nice(0) + 10, 19)
    verifier.close()
    assert not helper.is_running()


def test_a_killed_helper_is_replaced_and_cancelled_work_is_skipped(verifier, small, endless):
    first, cancelled, last = map(verifier.submit, (endless, endless, small))
    assert cancelled.cancel()
    wait_until(lambda: verifier.progress[0] > 0)
    assert verifier.progress[1] == endless.stat().st_size
    assert not last.done()
    os.kill(verifier.pid, signal.SIGKILL)
    assert first.result(30).state is State.UNKNOWN
    assert last.result(30).state is State.SOUND


def test_a_helper_that_died_while_idle_costs_no_verdict(verifier, small):
    verifier.submit(small).result()
    helper = psutil.Process(verifier.pid)
    helper.kill()
    os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOWAIT)
    assert verifier.submit(small).result().state is State.SOUND


def test_closing_answers_everything(verifier, small, endless):
    futures = [verifier.submit(endless), verifier.submit(small)]
    wait_until(lambda: verifier.progress[0] > 0)
    verifier.close()
    futures.append(verifier.submit(small))
    assert [future.result(30).state for future in futures] == [State.UNKNOWN] * 3
    assert verifier.pid is None


def test_modules_in_the_working_directory_are_ignored(verifier, small, monkeypatch):
    for name in ("numpy", "json", "launcher", "mendrun"):
        small.with_name(f"{name}.py").write_text("raise SystemExit")
    monkeypatch.chdir(small.parent)
    monkeypatch.setattr(sys, "path", ["", str(small.parent), *sys.path])
    assert verifier.submit(Path(small.name)).result().state is State.SOUND


PARENT = """
import pathlib, sys, time
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.process.helper import Helper
verifier = Verifier(Helper)
verifier.submit(pathlib.Path(sys.argv[1]))
while not verifier.progress[0]:
    time.sleep(0.01)
print(verifier.pid, "numpy" in sys.modules, flush=True)
time.sleep(60)
"""


def test_the_helper_dies_with_its_parent_which_never_loads_numpy(endless):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, endless], stdout=subprocess.PIPE
    ) as parent:
        pid, has_numpy = parent.stdout.readline().split()
        helper = psutil.Process(int(pid))
        parent.kill()

    def ended():
        try:
            return helper.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(ended)
    assert has_numpy == b"False"
