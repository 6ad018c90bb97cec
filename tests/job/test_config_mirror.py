"""Relative paths resolve from a copy, and the user's files are never written to."""

import os
from pathlib import Path

import pytest

from mendrun.job.configs.files import copy_path, read_config, write_copy

FILES = {
    "my conf/exp/run.yaml": "_base_: ../base.yaml\ninclude: [parts/a.yaml]\nout: new\nx: 1\n",
    "my conf/exp/parts/a.yaml": "x: 2\n",
    "my conf/exp/parts/b.yaml": "x: 3\n",
    "my conf/exp/unrelated.txt": "",
    "my conf/base.yaml": "_base_: ../root.yaml\nx: 4\n",
    "root.yaml": f"loop: my conf/base.yaml\nprompt: {'word ' * 100}\n",
    "hydra/config.yaml": "defaults: [shared, {model: small}]\nx: 5\n",
    "hydra/shared.yaml": "",
    "hydra/model/small.yaml": "",
    "hydra/experiment/long/a.yaml": "",
    "here.yaml": "root: .\nruns: .mendrun\nx: 6\n",
}
FOLDER = Path(".mendrun/run/configs")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    yield
    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != ".mendrun"]
    assert {str(path): path.read_text() for path in files} == FILES


def copy(name, value=0):
    return write_copy(Path(name), {("x",): value}, FOLDER)


def test_the_copy_keeps_its_name_and_mode():
    Path("hydra/config.yaml").chmod(0o400)
    planned = copy_path(Path("hydra/config.yaml"), FOLDER)
    assert not FOLDER.exists()
    assert copy("hydra/config.yaml", 1) == copy("hydra/../hydra/config.yaml", 2) == planned
    assert planned.name == "config.yaml"
    assert planned.is_relative_to(FOLDER.absolute())
    assert planned.stat().st_mode & 0o777 == 0o400
    assert read_config(planned)[("x",)] == 2


def test_references_resolve_and_so_do_theirs():
    folder = copy("my conf/exp/run.yaml").parent
    for reference in ("../base.yaml", "parts/a.yaml", "../../root.yaml"):
        assert (folder / reference).samefile(Path("my conf/exp", reference))
    assert sorted(os.listdir(folder)) == ["parts", "run.yaml"]


def test_hydra_groups_resolve():
    folder = copy("hydra/config.yaml").parent
    for reference in ("shared.yaml", "model/small.yaml", "experiment/long/a.yaml"):
        assert (folder / reference).samefile(Path("hydra", reference))


@pytest.mark.parametrize("step", [1, -1])
def test_a_linked_config_can_be_copied_too(step):
    for name in ["my conf/exp/run.yaml", "my conf/base.yaml", "my conf/exp/parts/a.yaml"][::step]:
        copy(name)
    folder = copy_path(Path("my conf/exp/run.yaml"), FOLDER).parent
    assert read_config(folder / "../base.yaml")[("x",)] == 0
    assert read_config(folder / "parts/a.yaml")[("x",)] == 0
    if step == 1:
        assert read_config(folder / "parts/b.yaml")[("x",)] == 3


def test_a_reference_to_its_own_folder_makes_no_loop():
    folder = copy("here.yaml").parent
    assert (folder / "root.yaml").samefile("root.yaml")
    assert not (folder / ".mendrun").exists()
