"""Which rescues are kept, and where one goes when its run ends."""

import pytest

from mendrun.checkpoints.hold import HoldStore
from mendrun.checkpoints.layout import part_at
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.rescue_folders import Rescues, move_home
from mendrun.checkpoints.save import Part, RescueDetails, Save
from mendrun.checkpoints.verdict import State, Verdict

SOUND = Verdict(State.SOUND, has_weights=True, has_optimizer=True)


@pytest.fixture
def rescues(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "run").mkdir()
    return Rescues()


def rescue(rescues, root, step):
    folder = HoldStore(root / "run").rescue_folder(root / "out", f"{step:x}", False)
    (folder / f"checkpoint-{step}").mkdir()
    (folder / f"checkpoint-{step}/weights.pt").write_text("rescued")
    part = part_at(folder / f"checkpoint-{step}")
    part.verdict, home = SOUND, root / f"out/checkpoint-{step}"
    save = Save(
        step, [part.path / "weights.pt"], parts=[part], rescue=RescueDetails(str(home), "", "")
    )
    rescues.saves.append(save)
    rescues.folders.append(folder)
    return save


def own(step, root):
    return Save(step, parts=[Part(root / f"out/checkpoint-{step}", {}, verdict=SOUND)])


@pytest.mark.parametrize(
    ("own_steps", "trouble_since", "kept"),
    [([], None, [30]), ([30], None, []), ([25], None, [30]), ([5], 25, [20, 30]), ([35], 25, [20])],
)
def test_only_those_that_could_be_resumed_from_stay(
    rescues, tmp_path, own_steps, trouble_since, kept
):
    for step in (10, 20, 30):
        rescue(rescues, tmp_path, step)
    rescues.drop_outdated([own(step, tmp_path) for step in own_steps], trouble_since)
    assert [save.step for save in rescues.saves] == kept
    assert len(list(tmp_path.glob("run/rescue/*"))) == len(kept)


def test_it_goes_where_the_framework_would_have_put_it(rescues, tmp_path):
    save, ledger = rescue(rescues, tmp_path, 7), Ledger(tmp_path / "ledger")
    assert move_home(save, ledger) and save.main.in_place
    rescues.keep_only([])
    assert ledger.owns(tmp_path / "out/checkpoint-7/weights.pt")
    assert not (tmp_path / "run/rescue").exists()


@pytest.mark.parametrize("make", ["mkdir", "touch", "symlink"])
def test_a_name_that_is_taken_is_left_alone(rescues, tmp_path, make):
    save, home = rescue(rescues, tmp_path, 7), tmp_path / "out/checkpoint-7"
    home.symlink_to("nowhere") if make == "symlink" else getattr(home, make)()
    assert not move_home(save, Ledger(tmp_path / "ledger"))
    assert save.main.in_place and not (home / "weights.pt").exists()


def test_nodes_with_their_own_run_folders_choose_one_folder_in_the_output(tmp_path):
    for name in ("out", "run-0", "run-1"):
        (tmp_path / name).mkdir()
    stores = [HoldStore(tmp_path / f"run-{node}") for node in (0, 1)]
    (folder,) = {store.rescue_folder(tmp_path / "out", "ab", True) for store in stores}
    assert folder.is_dir() and folder.is_relative_to(tmp_path / "out/.mendrun-kept")
