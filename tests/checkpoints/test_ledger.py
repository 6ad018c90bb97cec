"""Whose a path is, and what a rerun knows after `kill -9`."""

import math
import os
import shutil

import pytest

from checkpoints.simulation import OPTIMIZER, WEIGHTS, put, tensors
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.save import stamp_of_file


def ledger_of(run):
    """As a new mendrun would read it."""
    ledger = Ledger(run.ledger)
    list(ledger.new_entries())
    return ledger


def test_a_file_is_ours_only_if_its_write_was_seen(run):
    ours, theirs = run.job.write("ckpt_1.pt", b"1"), put(run.out / "ckpt_2.pt", b"2")
    assert ledger_of(run).owns(ours) and not ledger_of(run).owns(theirs)


def test_a_sealed_file_that_changes_with_no_entry_is_a_strangers(run):
    path, ledger = run.job.write("last.pt", b"1"), run.manager.ledger
    run.poll()
    ledger.seal(path, stamp_of_file(path))
    put(path, b"2")
    assert not ledger.owns(path)
    run.job.rename("last.pt", "old.pt")
    run.poll()
    assert not ledger.owns(run.out / "old.pt")
    run.job.write("old.pt", b"3")
    run.poll()
    assert ledger.owns(run.out / "old.pt")


def test_a_renamed_folder_takes_only_our_files_along(run):
    run.job.mkdir("tmp")
    run.job.mkdir("tmp/inner")
    run.job.write("tmp/inner/model.pt", b"1")
    put(run.out / "tmp/notes.txt", b"2")
    run.job.rename("tmp", "final")
    ledger, final = ledger_of(run), run.out / "final"
    assert ledger.files_in(final, nested=True) == [final / "inner/model.pt"]
    assert ledger.folder(final).created and ledger.folder(run.out / "tmp") is None
    assert ledger.former_name(final) == run.out / "tmp"


def test_renaming_a_strangers_file_over_ours_does_not_make_it_ours(run):
    path = run.job.write("last.pt", b"1")
    run.job.rename(put(run.out / "theirs.pt", b"2"), path)
    assert not ledger_of(run).owns(path)


def test_a_removed_path_is_free_for_a_stranger(run):
    run.job.mkdir("step_1")
    path = run.job.write("step_1/model.pt", b"1")
    run.job.remove("step_1")
    put(path, b"2")
    assert ledger_of(run).was_removed_by_job(path) and not ledger_of(run).owns(path)
    run.job.mkdir("step_1")
    run.job.write(path, b"3")
    assert not any(map(ledger_of(run).was_removed_by_job, (path, path.parent)))


def test_a_folder_that_the_user_deleted_is_new_when_the_job_makes_it_again(run):
    shutil.rmtree(run.job.save(10).parent)
    run.rerun()
    assert run.roll_back() is None
    run.job.save(10)
    assert run.fail().main.path == run.out / "step_10"


@pytest.mark.parametrize("junk", [b'\n["tensors",100,0,1.0,0,"/a', b"\n\0\0\xff", b"\n7\n[]"])
def test_a_torn_line_spoils_no_other(run, junk):
    first = run.job.write("a.pt", b"1")
    run.ledger.write_bytes(run.ledger.read_bytes() + junk)
    second = run.job.write("b.pt", b"2")
    assert ledger_of(run).files_in(run.out) == [first, second]


def test_a_line_is_read_only_once_it_is_complete(run):
    path, ledger = run.job.write("a.pt", b"1"), Ledger(run.ledger)
    text = run.ledger.read_bytes()
    run.ledger.write_bytes(text[:-9])
    assert not list(ledger.new_entries())
    run.ledger.write_bytes(text)
    assert [entry.path for entry in ledger.new_entries()] == [str(path)]


def test_entries_are_not_lost_between_chunks(run, monkeypatch):
    monkeypatch.setattr("mendrun.checkpoints.ledger._CHUNK_BYTES", 100)
    paths = [run.job.write(f"{'é' * length}\n.pt", b"1") for length in range(40)]
    assert ledger_of(run).files_in(run.out) == paths


# After `kill -9` of mendrun.


def resumed_step(run):
    run.rerun()
    good = run.roll_back()
    return good and good.step


def test_a_rerun_finds_the_saves_that_only_the_ledger_has(run):
    run.job.save(10)
    stale = (run.folder / "state.json").read_text()
    run.job.save(20)
    run.job.save(30, value=math.nan)
    (run.folder / "state.json").write_text(stale)
    assert resumed_step(run) == 20 and run.names() == ["step_10", "step_20"]


@pytest.mark.parametrize("stored_after", range(5))
def test_a_save_is_whole_wherever_in_it_the_state_was_stored(run, stored_after):
    run.job.train(10)
    actions = [
        lambda: run.job.mkdir("step_10"),
        lambda: run.job.write("step_10/config.json", b"{}"),
        run.job.take_state,
        lambda: run.job.write("step_10/model.pt", tensors(10, [WEIGHTS])),
        lambda: run.job.write("step_10/optimizer.pt", tensors(10, [OPTIMIZER])),
    ]
    for index, action in enumerate(actions):
        action()
        if index == stored_after:
            run.poll()
            run.store()
    run.rerun()
    good = run.roll_back()
    assert good.step == 10 and good.main.is_whole and len(good.main.stamp) == 3


def test_a_rerun_puts_back_what_the_job_rotated_away(run):
    run.job.save(10)
    run.job.save(20, value=math.nan)
    run.job.remove("step_10")
    assert resumed_step(run) == 10 and run.names() == ["step_10"]


def test_a_rerun_puts_back_a_save_whose_folder_the_job_renamed(run):
    run.job.save(10, "last/model.pt")
    run.job.train(20)
    run.job.rename("last", "last.old")
    assert resumed_step(run) == 10 and run.names() == ["last", "last.old"]


def test_a_rerun_puts_back_files_that_unverified_saves_wrote_over(run):
    for step, value in ((10, 1), (20, math.nan)):
        run.job.train(step)
        run.catch_up()
        run.job.take_state()
        run.job.write("model.pt", tensors(value, [WEIGHTS]))
        run.job.write("optimizer.pt", tensors(value, [OPTIMIZER]))
    run.poll()
    run.store()
    run.job.train(30)
    run.job.take_state()
    run.job.write("model.pt", b"")
    assert resumed_step(run) == 10
    assert (run.out / "optimizer.pt").read_bytes() == tensors(1, [OPTIMIZER])


def test_a_rerun_leaves_a_file_that_was_replaced_meanwhile(run):
    run.job.save(10)
    (path := run.job.save(20)).unlink()
    put(path, tensors(math.nan))
    assert resumed_step(run) == 10 and not run.moves


@pytest.mark.parametrize("deleted", ["step_20", "step_20/model.safetensors"])
def test_a_rerun_does_not_bring_back_what_the_user_deleted(run, deleted):
    run.job.save(10)
    run.job.save(20)
    path = run.out / deleted
    (shutil.rmtree if path.is_dir() else os.unlink)(path)
    assert resumed_step(run) == 10 and not path.exists()
    assert list(run.stored("held")) == ["step_10"]


def test_deleting_the_newest_save_does_not_bring_back_a_rotated_one(run):
    run.job.save(10)
    run.job.save(20, value=math.nan)
    run.job.remove("step_10")
    shutil.rmtree(run.out / "step_20")
    assert resumed_step(run) is None and not run.names() and not run.stored("held")


def test_deleting_an_old_save_does_not_cost_the_last_good_one(run):
    for step in (10, 20):
        run.job.save(step, f"ckpt_{step}.pt")
    (run.out / "ckpt_10.pt").unlink()
    assert resumed_step(run) == 20


def test_a_rerun_does_not_make_a_deleted_output_folder_again(run):
    run.job.save(10)
    run.job.remove("step_10")
    shutil.rmtree(run.out)
    assert resumed_step(run) is None and not run.out.exists()
