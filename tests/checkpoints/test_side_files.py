"""Files of weights beside the checkpoint, such as an EMA, and a first save that may lack one."""

import io
import math
import os

import pytest
import torch

from checkpoints.simulation import OPTIMIZER, WEIGHTS, put, tensors
from mendrun.checkpoints.save import Save

NAMES = ["ema.pt", "ema/model.safetensors", "best/model.pt", "shadow.pt", "averaged.safetensors"]


def weights(value):
    return tensors(value, [WEIGHTS])


def saved(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def write(run, step, files, goes_on=True):
    job = run.job
    job.train(step)
    job.take_state()
    for name, data in files.items():
        if "/" in name:
            job.mkdir(os.path.dirname(name))
        job.write(name, data)
    if goes_on:
        job.train(step + 1)
        run.catch_up()


def both(step, name):
    return {"last.pt": tensors(step), name: weights(step)}


def read(run, name):
    path = run.out / name
    return path.read_bytes() if path.exists() else None


def resumed(run, is_rerun=False, before=None):
    if not is_rerun:
        return run.fail(before)
    run.rerun()
    return run.roll_back(before)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("flaw", ["nan", "torn", "missing", "model", "late"])
def test_a_side_file_goes_back_with_its_save(run, name, flaw):
    write(run, 10, both(10, name))
    files = both(20, name)
    files |= {
        "nan": {name: weights(math.nan)},
        "torn": {name: weights(20)[:-4]},
        "model": {"last.pt": tensors(math.nan)},
    }.get(flaw, {})
    if flaw == "missing":
        del files[name]
    run.job.trouble_since = 15 if flaw == "late" else None
    write(run, 20, files, goes_on=flaw != "missing")
    good = run.fail(run.job.trouble_since)
    assert good.step == 10 and good.main.path.name == "last.pt"
    assert (read(run, "last.pt"), read(run, name)) == (tensors(10), weights(10))


@pytest.mark.parametrize("name", ["best.pt", "best/model.pt", "shadow.pt"])
@pytest.mark.parametrize("last", [weights(28), weights(math.nan), weights(28)[:-4]])
@pytest.mark.parametrize("is_rerun", [False, True])
def test_a_file_of_other_steps_gets_its_version_of_the_good_save(run, name, last, is_rerun):
    write(run, 5, {name: weights(5)})
    write(run, 10, {"last.pt": tensors(10)})
    write(run, 15, {name: weights(15)})
    write(run, 20, {"last.pt": tensors(20)})
    write(run, 25, {name: weights(25)})
    write(run, 28, {name: last})
    run.store()
    assert resumed(run, is_rerun).step == 20 and read(run, name) == weights(15)
    write(run, 25, {name: weights(26)})
    assert run.fail().step == 20 and read(run, name) == weights(15)


def test_an_ema_that_was_written_first_goes_back_even_if_the_run_stops(run):
    write(run, 10, {"ema.pt": weights(10), "last.pt": tensors(10)})
    write(run, 20, {"ema.pt": weights(20)}, goes_on=False)
    run.stop()
    assert read(run, "ema.pt") == weights(10)


def test_a_stopped_run_keeps_its_newest_best_until_it_is_run_again(run):
    write(run, 10, both(10, "best.pt"))
    write(run, 15, {"best.pt": weights(15)})
    run.stop()
    assert read(run, "best.pt") == weights(15) and not run.moves
    assert resumed(run, is_rerun=True).step == 10 and read(run, "best.pt") == weights(10)


def test_a_rescue_keeps_the_best_of_its_own_step(run):
    write(run, 10, both(10, "best.pt"))
    write(run, 15, {"best.pt": weights(15)})
    run.job_died()
    run.roll_back(rescue=Save(17))
    assert read(run, "best.pt") == weights(15)


def test_a_rotated_best_comes_back_with_its_link_and_its_score(run):
    def improve(step, old=None):
        write(run, step, {f"best_{step}.pt": weights(step), "best.json": b"[%d]" % step}, False)
        run.job.symlink("top", f"best_{step}.pt")
        if old:
            run.job.remove(f"best_{old}.pt")
        run.job.train(step + 1)
        run.catch_up()

    improve(3)
    improve(5, old=3)
    write(run, 10, {"last.pt": tensors(10)})
    improve(15, old=5)
    assert run.fail().step == 10 and run.names() == ["best.json", "best_5.pt", "last.pt", "top"]
    assert (read(run, "top"), read(run, "best.json")) == (weights(5), b"[5]")


def test_the_ema_in_a_rotated_folder_comes_back_only_with_that_folder(run):
    for step, value in ((10, 1), (20, 2), (30, math.nan)):
        files = {f"step_{step}/model.pt": tensors(step), f"step_{step}/ema.pt": weights(value)}
        write(run, step, files, goes_on=False)
        if step > 10:
            run.job.remove(f"step_{step - 10}")
        run.job.train(step + 1)
        run.catch_up()
    assert run.fail().step == 20 and run.names() == ["step_20"]
    assert read(run, "step_20/ema.pt") == weights(2)
    assert len(list(run.folder.glob("held/*/*"))) == 2


@pytest.mark.parametrize("name", ["ema.pt", "shadow.pt"])
@pytest.mark.parametrize(
    ("shape", "value", "step"), [((3, 4), 1.0, 20), ((3, 4), math.nan, 10), ((9,), math.nan, 20)]
)
def test_a_plain_list_counts_if_it_has_the_models_shapes(run, name, shape, value, step):
    state = saved({"model": {"fc.weight": torch.ones(3, 4)}, "optimizer": {"param_groups": []}})
    lists = {at: saved([torch.full(shape, each)]) for at, each in ((10, 0.5), (20, value))}
    for at, data in lists.items():
        write(run, at, {"last.pt": state, name: data})
    assert run.fail().step == step and read(run, name) == lists[step]


def test_a_best_with_an_infinite_score_and_a_lock_is_good(run):
    best = saved({"model": {"weight": torch.ones(2)}, "best_loss": torch.tensor(math.inf)})
    write(run, 10, {"last.pt": tensors(10), "best.pt": best, "best.pt.lock": b""})
    assert run.fail().step == 10 and not run.moves


@pytest.mark.parametrize("order", [1, -1], ids=["sometimes", "before the checkpoint"])
def test_a_best_that_was_left_out_on_purpose_is_not_missed(run, order):
    for step in (10, 20, 30):
        files = dict(list(both(step, "best.pt").items())[::order])
        write(run, step, {"last.pt": tensors(step)} if (step, order) == (20, 1) else files)
    write(run, 40, {"last.pt": tensors(40)}, goes_on=False)
    assert run.fail().step == 40 and not run.moves


@pytest.mark.parametrize("cut", [None, -4])
def test_a_job_that_only_writes_best_keeps_its_last_whole_one(run, cut):
    write(run, 10, {"best.pt": tensors(10)})
    write(run, 20, {"best.pt": tensors(20)[:cut]}, goes_on=False)
    assert run.fail() is None and read(run, "best.pt") == tensors(10 if cut else 20)


@pytest.mark.parametrize("is_rerun", [False, True])
@pytest.mark.parametrize("theirs", [None, weights(math.nan)], ids=["deleted", "replaced"])
def test_what_the_user_did_to_a_side_file_stays(run, theirs, is_rerun):
    write(run, 10, both(10, "best.pt"))
    write(run, 15, {"best.pt": weights(15)})
    run.store()
    (run.out / "best.pt").unlink()
    if theirs:
        put(run.out / "best.pt", theirs)
    assert resumed(run, is_rerun).step == 10 and read(run, "best.pt") == theirs


def test_a_save_whose_ema_is_lost_is_not_chosen(run):
    run.manager.holding = False
    for step, value in ((10, 10), (20, math.nan)):
        write(run, step, {f"ckpt_{step}.pt": tensors(value), "ema.pt": weights(value)})
    assert run.fail() is None and read(run, "ema.pt") is None


def test_a_later_best_that_cannot_be_taken_back_stays(run):
    run.manager.holding = False
    write(run, 10, both(10, "best.pt"))
    write(run, 15, {"best.pt": weights(15)})
    assert run.fail().step == 10 and read(run, "best.pt") == weights(15)


def test_an_output_folder_may_be_called_ema(run):
    run.manager.layout.output_folders.add(run.out / "ema")
    write(run, 10, {"ema/last.pt": tensors(10)})
    assert run.fail().step == 10


# A first save has no earlier one to be compared with.


@pytest.mark.parametrize("is_rerun", [False, True])
@pytest.mark.parametrize("first", [WEIGHTS, OPTIMIZER])
@pytest.mark.parametrize("folder", ["", "step_10/"])
def test_a_first_save_that_is_cut_between_two_files_is_set_aside(run, first, folder, is_rerun):
    write(run, 10, {f"{folder}first.pt": tensors(10, [first])}, goes_on=False)
    assert resumed(run, is_rerun) is None and not run.names()


@pytest.mark.parametrize("names", [[[WEIGHTS, OPTIMIZER]], [[WEIGHTS], [OPTIMIZER]]])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_whole_first_save_is_resumed_from(run, names, goes_on):
    files = {f"{each[-1].partition('.')[0]}.pt": tensors(10, each) for each in names}
    write(run, 10, files, goes_on)
    good = run.fail()
    assert good.step == 10 and good.may_lack_files is not goes_on
    write(run, 20, files, goes_on=False)
    assert run.fail().may_lack_files is not goes_on


def test_an_earlier_save_vouches_for_weights_alone(run):
    write(run, 10, {"model_10.pt": weights(10)})
    write(run, 20, {"model_20.pt": weights(20)}, goes_on=False)
    assert run.fail().step == 20


def test_final_weights_stay_where_they_are_if_the_run_stops(run):
    write(run, 10, {"model.pt": weights(10)}, goes_on=False)
    run.stop()
    assert run.names() == ["model.pt"] and not run.moves
