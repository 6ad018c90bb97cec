"""What a job's own search finds of mendrun's copies. The patch is global, so it gets a process."""

import json
import math
import subprocess
import sys

import pytest

from checkpoints.simulation import Run, put, tensors

SEARCH = """
import glob, json, os, pathlib, pickle, shutil, sys
from mendrun.probe.patches.listings import hide_kept_checkpoints
hide_kept_checkpoints()

def walk(folder):
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        yield from walk(path) if os.path.isdir(path) else [os.fsdecode(path)]

searches = [
    glob.glob("**/*.pt", recursive=True),
    pathlib.Path().rglob("*.pt"),
    [os.path.join(folder, name) for folder, _, names in os.walk(".") for name in names],
    walk("."),
    walk(b"."),
]
print(json.dumps([sorted(os.path.normpath(p) for p in s if ".pt" in str(p)) for s in searches]))

assert os.listdir(sys.argv[1]) == ["model.pt"], "a rescue must open by its path"
assert pickle.loads(pickle.dumps(os.listdir)) is os.listdir and os.scandir in os.supports_fd
assert type("Accessor", (), {"listdir": os.listdir})().listdir(".") == os.listdir()
with os.scandir() as entries:
    assert next(entries).name
shutil.rmtree(os.getcwd())
"""


@pytest.mark.parametrize("run_folder", ["out/.mendrun/run", "out/run", "out", "elsewhere"])
def test_a_search_finds_only_the_jobs_own_files(tmp_path, monkeypatch, run_folder):
    is_near = run_folder != "elsewhere"
    monkeypatch.setattr("mendrun.checkpoints.hold._is_one_mount", lambda *_: is_near)
    (tmp_path / run_folder / ".mendrun-record").mkdir(parents=True)
    run = Run(tmp_path, run_folder)
    run.job.save(10, "ckpt_10.pt")
    run.job.save(20, "ckpt_20.pt", math.nan)
    run.fail()
    rescue = run.manager.store.rescue_folder(run.out, "7aa9d357", False)
    put(rescue / "model.pt", tensors(1))
    put(run.out / "data/held/features/0.pt", tensors(1))
    assert len(list(run.out.rglob("*.pt"))) == 5

    command = [sys.executable, "-c", SEARCH, rescue]
    found = json.loads(subprocess.check_output(command, cwd=run.out))
    assert found == [["ckpt_10.pt", "data/held/features/0.pt"]] * 5 and not run.out.exists()
