"""Which rescues are kept, and where one goes when its run ends."""

import pytest

from mendrun.checkpoints.hold import HoldStore
from mendrun.checkpoints.layout import part_at
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.rescue_store import RescueStore, move_home
from mendrun.checkpoints.save import Part, RescueDetails, Save
from mendrun.checkpoints.save_list import Origin, SaveList
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.rescue.choice import needed_while_running

SOUND = Verdict(State.SOUND, has_weights=True, has_optimizer=True)


@pytest.fixture
def saves():
    return SaveList()


@pytest.fixture
def rescues(tmp_path, saves):
    (tmp_path / "out").mkdir()
    (tmp_path / "run").mkdir()
    return RescueStore(saves)


def rescue(rescues, root, step):
    folder = HoldStore(root / "run").rescue_folder(root / "out", f"{step:x}", False)
    (folder / f"checkpoint-{step}").mkdir()
    (folder / f"checkpoint-{step}/weights.pt").write_text("rescued")
    part = part_at(folder / f"checkpoint-{step}")
    part.verdict, home = SOUND, root / f"out/checkpoint-{step}"
    save = Save(
        step, [part.path / "weights.pt"], parts=[part], rescue=RescueDetails(str(home), "", "")
    )
    rescues.add(save)
    rescues.folders.append(folder)
    return save


def test_when_the_job_needs_the_memory_a_survivors_snapshot_goes_to_disk(rescues, saves, tmp_path):
    for step, is_at_end in ((10, False), (20, True)):
        folder = tmp_path / f"run/{step}"
        rescues.memory.make(folder, ["rank-0.json"])
        (folder / "rank-0.json").write_text("saved")
        details = RescueDetails("", "", "", is_at_end=is_at_end, is_in_memory=True)
        rescues.add(Save(step, parts=[part_at(folder)], rescue=details))
        rescues.folders.append(folder)
    rescues.give_up_memory()
    assert [(save.step, save.is_in_memory) for save in saves.rescues] == [(20, False)]
    assert (tmp_path / "run/20/rank-0.json").read_text() == "saved"
    assert not (tmp_path / "run/10").exists()


def own(step, root):
    return Save(
        step, parts=[Part(root / f"out/checkpoint-{step}", {}, verdict=SOUND)], is_exact=True
    )


@pytest.mark.parametrize(
    ("own_steps", "trouble_since", "kept"),
    [([], None, [30]), ([30], None, []), ([25], None, [30]), ([5], 25, [20, 30]), ([35], 25, [20])],
)
def test_only_those_that_could_be_resumed_from_stay(
    rescues, saves, tmp_path, own_steps, trouble_since, kept
):
    for step in (10, 20, 30):
        rescue(rescues, tmp_path, step)
    owns = [own(step, tmp_path) for step in own_steps]
    rescues.keep_only(needed_while_running(saves.rescues, (), owns, trouble_since))
    assert [save.step for save in saves.rescues] == kept
    assert len(list(tmp_path.glob("run/rescue/*"))) == len(kept)


def test_it_goes_where_the_framework_would_have_put_it(rescues, saves, tmp_path):
    save, ledger = rescue(rescues, tmp_path, 7), Ledger(tmp_path / "ledger")
    assert rescues.keep_as_last(save, ledger) and save.main.in_place
    assert (saves.own, saves.rescues) == ((save,), ())
    assert ledger.owns(tmp_path / "out/checkpoint-7/weights.pt")
    assert not (tmp_path / "run/rescue").exists()


@pytest.mark.parametrize("make", ["mkdir", "touch", "symlink"])
def test_a_name_that_is_taken_is_left_alone(rescues, tmp_path, make):
    save, home = rescue(rescues, tmp_path, 7), tmp_path / "out/checkpoint-7"
    home.symlink_to("nowhere") if make == "symlink" else getattr(home, make)()
    assert not move_home(save, Ledger(tmp_path / "ledger"))
    assert save.main.in_place and not (home / "weights.pt").exists()


def test_a_refused_rescue_stays_on_disk_until_its_user_asks_for_it(rescues, saves, tmp_path):
    older = rescue(rescues, tmp_path, 5)
    refused = rescue(rescues, tmp_path, 7)
    rescues.refuse(refused)
    rescues.clear()
    assert saves.candidates == () and saves.of(Origin.REFUSED_RESCUE) == (refused,)
    assert refused.main.in_place and not older.main.in_place
    newer = rescue(rescues, tmp_path, 9)
    rescues.offer_refused()
    assert saves.rescues == (refused, newer) and saves.of(Origin.REFUSED_RESCUE) == ()


def test_a_change_to_the_job_s_saves_leaves_the_rescues_alone(rescues, saves, tmp_path):
    first = own(1, tmp_path)
    second = own(2, tmp_path)
    saves.add(first)
    rescued = rescue(rescues, tmp_path, 7)
    saves.add(second)
    saves.add(first)
    saves.remove(rescued)
    assert saves.candidates == (second, first, rescued)
    saves.replace(Origin.JOB, [first])
    assert saves.candidates == (first, rescued)


def test_nodes_with_their_own_run_folders_choose_one_folder_in_the_output(tmp_path):
    for name in ("out", "run-0", "run-1"):
        (tmp_path / name).mkdir()
    stores = [HoldStore(tmp_path / f"run-{node}") for node in (0, 1)]
    (folder,) = {store.rescue_folder(tmp_path / "out", "ab", True) for store in stores}
    assert folder.is_dir() and folder.is_relative_to(tmp_path / "out/.mendrun-kept")
