"""Which files keep a run that has ended from being verified."""

import math
import pickle

import numpy as np
import pytest

from checkpoints.simulation import WEIGHTS, tensors
from checkpoints.test_side_files import saved, write
from mendrun.checkpoints.choose import close_saves
from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.last_check import unusable_files
from mendrun.checkpoints.verifying.verify import verify

CONTENT = {"weights": np.ones(300), "name": "a.b"}
FORMATS = {"torch": saved({"step": 1}), "safetensors": tensors(1), "pickle": pickle.dumps(CONTENT)}


def unusable(run):
    run.poll()
    close_saves(run.manager, run.wait)
    return sorted(str(path.relative_to(run.out)) for path in unusable_files(run.manager, run.wait))


@pytest.mark.parametrize("data", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("name", ["model.pt", "final", "best.pth"])
@pytest.mark.parametrize("background", [False, True])
def test_a_file_that_is_cut_short_is_named_whoever_wrote_it(run, data, name, background):
    run.job.train(10)
    run.job.background = background
    run.job.write(name, data[:-9])
    assert unusable(run) == [name]
    run.job.write(name, data)
    assert not unusable(run)


@pytest.mark.parametrize(
    ("name", "data", "is_named"),
    [
        ("shadow.pt", tensors(1)[:-4], True),
        ("shadow.pt", b"", True),
        ("model.pkl", b"", True),
        ("final.pt.tmp", tensors(1), True),
        ("swa.pt", tensors(math.nan, [WEIGHTS]), True),
        ("last.pt.lock", b"", False),
        ("DONE", b"", False),
        ("own.pt", b"a format of the job's own", False),
        ("notes.txt", b"PK is a name", False),
        ("history.pkl", pickle.dumps(1) + b"and more", False),
    ],
)
def test_a_file_beside_a_whole_save(run, name, data, is_named):
    write(run, 10, {"last.pt": tensors(10), name: data})
    assert unusable(run) == [name] * is_named


def test_a_bad_best_counts_however_old_it_is_but_another_save_does_not(run):
    write(run, 5, {"best.pt": tensors(math.nan)})
    write(run, 10, {"ckpt_10.pt": tensors(10)[:-4]})
    write(run, 20, {"ckpt_20.pt": tensors(20)})
    assert unusable(run) == ["best.pt"]


def test_a_side_file_of_any_name_that_was_left_torn_counts(run):
    write(run, 10, {"last.pt": tensors(10), "shadow.pt": tensors(10, [WEIGHTS])})
    write(run, 15, {"shadow.pt": tensors(15, [WEIGHTS])[:-4]})
    write(run, 20, {"last.pt": tensors(20)})
    assert unusable(run) == ["shadow.pt"]


def test_a_call_that_left_no_file_counts_unless_the_job_dealt_with_it(run):
    job = run.job
    job.train(10)
    job._record("saving", run.out / "model.safetensors")
    assert unusable(run) == ["model.safetensors"]
    job._record("remove", run.out / "model.safetensors")
    assert unusable(run) == ["model.safetensors"]
    for action in ("saving", "saved"):
        job._record(action, run.out / "elsewhere.safetensors")
    assert not unusable(run)


def test_a_cache_that_a_loader_was_still_filling_is_no_save(run):
    run.job.train(10)
    run.job.background = True
    for number in range(30):
        run.job.write(f"{number}.pt", tensors(1)[: -4 if number == 29 else None])
    assert not unusable(run)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_is_broken_wherever_it_is_cut(tmp_path, protocol):
    data = pickle.dumps({**CONTENT, "weights": np.ones(3)}, protocol)
    for size in range(2, len(data) + 1):
        (path := tmp_path / "model").write_bytes(data[:size])
        assert verify(path).state is (State.UNKNOWN if size == len(data) else State.BROKEN)
