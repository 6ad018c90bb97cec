"""Checkpoints that the run did not see written."""

import os

import pytest

from checkpoints.simulation import WEIGHTS, contents, put, tensors
from mendrun.checkpoints.inputs import adopt_declared, adopt_failed_resume

TORN = tensors(30)[:-4]


def fail_to_load(run, file, given=()):
    """As supervisor/damaged_file.py does. Returns whether it counts as a checkpoint."""
    part = run.manager.layout.part_around(file)
    part.verdict = run.wait(run.manager.verify(part))
    return adopt_failed_resume(run.manager, part, list(given), run.wait)


@pytest.mark.parametrize("name", ["ckpt_{}.pt", "step_{}/model.pt"])
def test_a_torn_checkpoint_of_an_earlier_run_gives_way_to_its_predecessor(run, name):
    for step in (9, 20, 100):
        put(run.out / name.format(step), tensors(step))
    torn = put(run.out / name.format(30), TORN)
    assert fail_to_load(run, torn)
    assert run.fail().contains(run.out / name.format(20)) and len(run.names()) == 3
    assert not torn.exists() and list(contents(run.folder / "set-aside").values()) == [TORN]


def test_a_torn_shard_of_data_is_an_input(run):
    put(run.out / "shard_1.pt", tensors(1, [WEIGHTS]))
    assert not fail_to_load(run, put(run.out / "shard_2.pt", TORN))
    assert run.fail() is None and not run.moves


@pytest.mark.parametrize("is_given", [False, True])
def test_outside_the_output_folder_it_takes_a_resume_setting(run, tmp_path, is_given):
    good = put(tmp_path / "theirs/ckpt_20.pt", tensors(20))
    torn = put(tmp_path / "theirs/ckpt_30.pt", TORN)
    assert fail_to_load(run, torn, [torn] if is_given else []) is is_given
    chosen = run.fail()
    assert (chosen and chosen.main.path) == (good if is_given else None)
    assert torn.exists() is not is_given


def test_a_given_checkpoint_stays_if_there_is_nothing_better(run):
    torn = put(run.out / "ckpt_30.pt", TORN)
    assert fail_to_load(run, torn, [torn]) and run.fail() is None and torn.exists()


def test_another_seeds_checkpoint_is_no_predecessor(run):
    put(run.out / "seed1_step20.pt", tensors(20))
    assert not fail_to_load(run, put(run.out / "seed2_step30.pt", TORN))


def declare(run, since):
    adopt_declared(run.manager, run.out, since)
    return run.roll_back()


def test_a_declared_folder_has_the_jobs_saves_since_its_launch(run):
    old = put(run.out / "ckpt_90.pt", TORN)
    first = put(run.out / "ckpt_10.pt", tensors(10))
    good = put(run.out / "ckpt_20.pt", tensors(20))
    put(run.out / "best.pt", tensors(20))
    put(run.out / "ckpt_30.pt", TORN)
    assert declare(run, os.path.getmtime(first)).main.path == good
    assert run.names() == ["best.pt", "ckpt_10.pt", "ckpt_20.pt", old.name]


def test_a_declared_folder_with_nothing_new_changes_nothing(run):
    path = put(run.out / "ckpt_10.pt", tensors(10))
    assert declare(run, os.path.getmtime(path) + 1) is None and not run.moves
