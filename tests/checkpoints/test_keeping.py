"""Holding, choosing and putting back, on real files and with the real verifier."""

import errno
import math
import os
import shutil
from collections import namedtuple

import pytest

from checkpoints.simulation import OPTIMIZER, WEIGHTS, Run, contents, put, tensors
from harness import wait_for
from mendrun.checkpoints.restore import NotChanged
from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.process.helper import Helper


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path, verifier=lambda: Verifier(Helper))
    yield run
    run.manager.close()


def leave_free(monkeypatch, size):
    usage = namedtuple("Usage", "total free")(2**40, size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def begin(job, step):
    job.train(step)
    job.take_state()


def save_as_trainer(job, step, then=lambda folder: None):
    begin(job, step)
    job.mkdir(folder := job.run.out / f"checkpoint-{step}")
    job.write(folder / "config.json", b"{}")
    job.write(folder / "model.safetensors", tensors(step, [WEIGHTS]))
    job.write(folder / "optimizer.pt", tensors(step, [OPTIMIZER]))
    job.write(folder / "trainer_state.json", b"{}")
    then(folder)
    job.train(step + 1)
    job.run.catch_up()


def test_only_the_last_good_save_is_held(run):
    for step in (10, 20, 30):
        run.job.save(step)
    run.job.save(40, value=math.nan)
    assert list(run.stored("held")) == ["step_30"]


def test_a_rotated_save_comes_back(run):
    run.job.save(10)
    run.job.save(20, value=math.nan)
    run.job.remove("step_10")
    assert run.fail().step == 10 and run.names() == ["step_10"]
    assert (run.out / "step_10/model.safetensors").read_bytes() == tensors(10)
    assert list(run.stored("set-aside")) == ["step_20"]


@pytest.mark.parametrize(("before", "step"), [(15, 10), (None, 30)])
def test_only_a_failure_of_the_numbers_goes_back_past_a_climb(run, before, step):
    run.job.save(10, "last.pt")
    run.job.trouble_since = 15
    for later in (20, 30):
        run.job.save(later, "last.pt")
    assert run.fail(before).step == step
    assert (run.out / "last.pt").read_bytes() == tensors(step)


def test_what_cannot_be_verified_stays_where_it_is(run):
    run.job.save(10, "ckpt_10.safetensors")
    begin(run.job, 20)
    path = run.job.write("ckpt_20.safetensors", b"a format of the job's own")
    assert run.fail().step == 10 and path.exists()


def test_a_held_copy_that_somebody_changed_is_neither_trusted_nor_moved(run):
    run.job.save(10)
    os.truncate(path := run.job.save(20), 80)
    assert run.fail().step == 10 and path.stat().st_size == 80


def test_a_save_that_no_hook_saw_is_a_strangers(run):
    run.job.save(10)
    put(run.out / "step_20/model.safetensors", tensors(20))
    put(run.out / "step_30/model.safetensors", tensors(30)[:-4])
    assert run.fail().step == 10 and run.names() == ["step_10", "step_20", "step_30"]


def test_a_save_that_was_put_back_is_ours_only_until_somebody_replaces_it(run):
    run.job.save(10, "last.pt")
    path = run.job.save(20, "last.pt", math.nan)
    assert run.fail().step == 10
    path.unlink()
    put(path, tensors(7))
    assert run.fail() is None and path.read_bytes() == tensors(7)


def test_a_save_that_the_user_renamed_is_not_reached_through_the_one_put_back(run):
    mine = run.job.save(10, "last.pt").rename(run.out / "mine.pt")
    assert run.fail().step == 10
    run.manager.release_all()
    run.job.save(20, "last.pt")
    assert mine.read_bytes() == tensors(10) and list(run.stored("held")) == ["last.pt"]


def test_a_save_comes_back_over_what_is_left_of_a_later_one(run):
    run.job.save(10, "last/model.pt")
    run.job.save(20, "last/model.pt", math.nan)
    run.job.pause = lambda: pytest.fail("killed")
    with pytest.raises(pytest.fail.Exception):
        run.job.remove("last")
    assert run.fail().step == 10 and (run.out / "last/model.pt").read_bytes() == tensors(10)


def test_a_strangers_file_in_a_bad_save_stays_with_its_folder(run):
    run.job.save(10)
    notes = put(run.job.save(20, value=math.nan).with_name("notes.txt"), b"mine")
    assert run.fail().step == 10 and contents(notes.parent) == {notes: b"mine"}


@pytest.mark.parametrize("name", ["scores.pt", "merged/model.safetensors"])
def test_a_strangers_torn_file_does_not_condemn_a_save(run, name):
    save_as_trainer(run.job, 10, lambda folder: put(folder / name, tensors(7)[:-4]))
    assert run.fail().step == 10 and not run.moves


def test_a_formats_own_file_is_verified_even_if_no_hook_saw_it(run):
    torn = tensors(7)[:-4]
    save_as_trainer(run.job, 10)
    save_as_trainer(run.job, 20, lambda folder: put(folder / "model-00002.safetensors", torn))
    assert run.fail().step == 10 and os.listdir(run.out / "checkpoint-20")


def test_an_earlier_runs_files_do_not_complete_a_save(run):
    put(run.out / "checkpoint-20/optimizer.pt", tensors(7, [OPTIMIZER]))
    put(run.out / "checkpoint-20/trainer_state.json", b"{}")
    save_as_trainer(run.job, 10)
    begin(run.job, 20)
    run.job.mkdir("checkpoint-20")
    run.job.write("checkpoint-20/training_args.bin", tensors(0, []))
    run.job.write("checkpoint-20/model.safetensors", tensors(20, [WEIGHTS]))
    assert run.fail().step == 10
    assert sorted(os.listdir(run.out / "checkpoint-20")) == ["optimizer.pt", "trainer_state.json"]


@pytest.mark.parametrize("files", [[], ["config.json"]])
def test_the_folder_of_a_save_that_never_got_its_tensors_goes(run, files):
    save_as_trainer(run.job, 10)
    run.job.train(20)
    run.job.mkdir("checkpoint-20")
    for name in files:
        run.job.write(f"checkpoint-20/{name}", b"{}")
    assert run.fail().step == 10 and run.names() == ["checkpoint-10"]


def test_a_later_folder_of_samples_stays(run):
    run.job.save(10)
    run.job.train(15)
    run.job.mkdir("step_15")
    run.job.write("step_15/sample.png", b"picture")
    assert run.fail().step == 10 and not run.moves


def test_a_save_that_never_got_its_name_is_not_chosen(run):
    run.job.save(10, "last.pt.tmp", then=lambda: run.job.rename("last.pt.tmp", "last.pt"))
    begin(run.job, 20)
    run.job.write("last.pt.tmp", tensors(20))
    assert run.fail().step == 10 and run.names() == ["last.pt"]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_companion_goes_back_with_the_weights_unless_it_is_a_strangers(run, is_replaced):
    run.job.save(10, "model.pt", then=lambda: run.job.write("epoch.json", b"[1]"))
    run.job.save(20, "model.pt", math.nan, then=lambda: run.job.write("epoch.json", b"[2]"))
    if is_replaced:
        put(run.out / "epoch.json", b"[7]")
    assert run.fail().step == 10
    assert (run.out / "epoch.json").read_bytes() == (b"[7]" if is_replaced else b"[1]")


def test_a_save_that_is_written_in_the_background_is_held_once_it_is_whole(run):
    run.job.save(10, "ckpt_10.pt")
    begin(run.job, 20)
    run.job.train(22)
    run.job.background = True
    path = run.job.write("ckpt_20.pt", tensors(20)[:-4])
    run.catch_up()
    assert list(run.stored("held")) == ["ckpt_10.pt"]
    put(path, tensors(20))
    run.manager.recheck()
    run.catch_up()
    assert list(run.stored("held")) == ["ckpt_20.pt"] and run.fail().step == 20


@pytest.mark.parametrize("name", ["last.pt", "step_10/model.pt", "last/model.pt"])
@pytest.mark.parametrize("is_one_mount", [True, False])
def test_nothing_is_made_outside_the_folders_that_were_given(
    tmp_path, monkeypatch, name, is_one_mount
):
    monkeypatch.setattr("mendrun.checkpoints.hold._is_one_mount", lambda *_: is_one_mount)
    run = Run(tmp_path, "out/run")
    run.job.save(10, name)
    home = run.folder if is_one_mount else run.out / ".mendrun-kept/run"
    assert len(list(home.glob("held/*/*"))) == 1
    run.job.save(20, name.replace("10", "20"), math.nan)
    assert run.fail().step == 10 and list(home.glob("set-aside/*/*"))
    for is_shared in (False, True):
        run.manager.store.rescue_folder(run.out, "ab", is_shared)
    assert os.listdir(tmp_path) == ["out"]


def test_an_output_folder_that_is_a_checkpoint_keeps_its_copies_inside(tmp_path, monkeypatch):
    monkeypatch.setattr("mendrun.checkpoints.hold._is_one_mount", lambda *_: False)
    run = Run(tmp_path)
    run.manager.layout.output_folders.clear()
    run.job.save(10, "adapter_model.safetensors", then=lambda: write_config(run.job))
    assert run.manager.saves.own[-1].main.path == run.out
    assert sorted(os.listdir(tmp_path)) == ["out", "run"] and ".mendrun-kept" in run.names()
    run.manager.release_all()
    assert ".mendrun-kept" not in run.names()


def write_config(job):
    job.write("adapter_config.json", b"{}")


def test_without_hard_links_it_says_what_is_lost_and_still_resumes(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    run.job.save(10)
    assert "cannot bring it back" in run.warnings[0] and run.fail().step == 10


def test_a_link_that_may_not_reach_the_run_folder_is_made_in_the_output(run, monkeypatch):
    def link(source, target, real=os.link):
        if run.folder in target.parents:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    monkeypatch.setattr(os, "link", link)
    run.job.save(10)
    assert not run.warnings and list(run.out.glob(".mendrun-kept/run/held/*/*"))


def test_a_bad_save_that_cannot_be_moved_is_reported_and_passed_over(run, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    run.job.save(10)
    run.job.save(20, value=math.nan)
    monkeypatch.setattr(shutil, "move", refuse)
    assert run.fail().step == 10
    assert run.moves == [NotChanged("set the save of step 20 aside", "Function not implemented")]


def test_reading_keeps_to_its_rate_until_it_is_hurried(tmp_path):
    put(tmp_path / "ckpt.pt", tensors(1.0))
    verifier = Verifier(Helper, rate=1)
    try:
        verdict = verifier.submit(tmp_path / "ckpt.pt")
        wait_for(lambda: verifier.progress[1])
        assert not verdict.done()
        verifier.hurry()
        assert verdict.result(60).state is State.SOUND
    finally:
        verifier.close()


def test_an_urgent_checkpoint_is_read_at_full_speed(tmp_path):
    put(tmp_path / "ckpt.pt", tensors(1.0))
    verifier = Verifier(Helper, rate=1)
    try:
        assert verifier.submit(tmp_path / "ckpt.pt", is_urgent=True).result(60).state is State.SOUND
    finally:
        verifier.close()


def test_a_nearly_full_disk_is_left_to_the_job(run, monkeypatch):
    run.job.save(10)
    leave_free(monkeypatch, 10)
    run.job.save(20)
    assert "nearly full" in run.warnings[0] and not run.stored("held")
    assert run.fail().step == 20


def test_a_held_save_is_let_go_when_the_disk_fills_between_saves(run, monkeypatch):
    run.job.save(10)
    leave_free(monkeypatch, len(tensors(10)))
    run.poll()
    assert not run.stored("held") and not os.listdir(run.manager.store.markers)
    monkeypatch.undo()
    run.job.save(20)
    assert list(run.stored("held")) == ["step_20"]


# Files that a relaunched job may overwrite.


def relaunch_with_best_and_log(run):
    run.job.write("train.log", b"first attempt")
    run.job.save(10, then=lambda: run.job.write("best.pt", tensors(10)))
    run.fail()


@pytest.mark.parametrize("most_copied", [2**20, 1], ids=["copied", "linked"])
def test_what_the_relaunched_job_overwrites_is_kept(run, monkeypatch, most_copied):
    monkeypatch.setattr("mendrun.checkpoints.keep._MOST_COPIED_BYTES", most_copied)
    relaunch_with_best_and_log(run)
    run.job.write("train.log", b"second attempt")
    run.job.save(20, then=lambda: run.job.write("best.pt", tensors(20)))
    kept = {path.name: copy.read_bytes() for path, copy in run.job_died().items()}
    assert kept == {"train.log": b"first attempt", "best.pt": tensors(10)}


@pytest.mark.parametrize("most_copied", [2**20, 1], ids=["copied", "linked"])
def test_copies_that_were_not_needed_are_dropped(run, monkeypatch, most_copied):
    monkeypatch.setattr("mendrun.checkpoints.keep._MOST_COPIED_BYTES", most_copied)
    relaunch_with_best_and_log(run)
    assert sorted(run.stored("set-aside")) == ["best.pt", "train.log"]
    assert not run.job_died() and not run.stored("set-aside")


def test_a_strangers_best_is_not_kept(run):
    put(run.out / "best.pt", tensors(7))
    run.job.save(10)
    assert run.fail().step == 10 and not run.stored("set-aside")


def test_nothing_is_kept_on_a_full_disk(run, monkeypatch):
    leave_free(monkeypatch, 10)
    relaunch_with_best_and_log(run)
    assert not run.stored("set-aside")


def test_a_job_that_starts_over_does_not_destroy_its_saves(run):
    path = run.job.save(10, "last.pt")
    run.job_died()
    run.manager.start_over()
    run.launch()
    run.job.save(5, "last.pt")
    assert run.job_died()[path].read_bytes() == tensors(10)
