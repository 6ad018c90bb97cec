"""The table of patches against the installed libraries, the probe's code and the manual."""

import re
import runpy
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from mendrun.preflight.libraries import find_missing
from mendrun.probe import capabilities, patch_table
from mendrun.probe.patch_table import PATCHES

PACKAGES = {package for row in PATCHES for package in row.library.distributions}
TOP_PACKAGES = {package.partition(".")[0] for package in PACKAGES} - {""}
RESOLVE = """
import importlib, importlib.util
from _mendrun_probe.patch_table import PATCHES
from _mendrun_probe.patcher import missing_part
for row in PATCHES:
    for package in row.library.distributions:
        if package and not importlib.util.find_spec(package.partition(".")[0]):
            continue
        try:
            module = importlib.import_module(row.module_in(package))
        except ModuleNotFoundError:
            assert row.is_module_optional, row
            continue
        assert row.optional or not missing_part(module, row), row
        print("resolved in", package)
"""
FIT = """
import lightning, torch
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 2)))
"""


@pytest.mark.trains
def test_every_row_resolves_in_the_installed_libraries(probe):
    resolved = probe.run(RESOLVE).stdout
    for package in ("torch", "transformers", "lightning.pytorch"):
        rows = [row for row in PATCHES if package in row.library.distributions]
        certain = [row for row in rows if not row.is_module_optional]
        assert resolved.count(f"resolved in {package}\n") >= len(certain) > 0


def test_their_source_shows_nothing_missing_either():
    assert list(find_missing(TOP_PACKAGES)) == []


@pytest.mark.trains
@pytest.mark.cold
@pytest.mark.long
def test_a_lightning_that_has_renamed_a_method_loses_only_its_rescue(trial):
    copy = trial.dir / "site-packages" / "lightning"
    shutil.copytree(find_spec("lightning").submodule_search_locations[0], copy)
    for path in (copy / "pytorch" / "loops").glob("*.py"):
        path.write_text(path.read_text().replace("on_advance_end", "after_advance"))
    trial.write("train.py", FIT)
    trial.env["PYTHONPATH"] = str(copy.parent)
    release = ".".join(version("lightning").split(".")[:2])
    line = f"Rescue is off: Lightning {release} has no `on_advance_end`."

    trial.run("check python train.py")
    assert [each for each in trial.stdout.splitlines() if "Rescue" in each] == [line]

    summary = trial.run("exec python train.py", causes=[None])
    assert summary["warnings"] == [line]
    assert trial.stderr.count(line) == 1
    assert summary["attempts"][0]["last_step"] == 4
    assert summary["verified"]


@pytest.mark.trains
def test_steps_are_counted_without_torchs_private_graph_task(probe):
    recording = probe.run("""
        import gc, torch
        from torch.utils.checkpoint import checkpoint
        from _mendrun_probe.training import steps
        gc.unfreeze()
        (counter,) = [each for each in gc.get_referrers(steps.Steps) if type(each) is steps.Steps]
        counter._graph_task = steps._graph_task_by_stack
        layer = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            checkpoint(layer, torch.ones(2, requires_grad=True), use_reentrant=True).backward()
            optimizer.step()
    """)
    assert [(step.number, step.batches) for step in recording.steps] == [(1, 1), (2, 1), (3, 1)]


def test_every_wrapped_row_is_installed_and_every_capability_has_a_row():
    source = "".join(p.read_text() for p in Path(patch_table.__file__).parent.rglob("*.py"))
    named = [getattr(patch_table, name) for name in re.findall(r"\btable\.([A-Z0-9_]+)\b", source)]
    groups = [[*each.values()] if isinstance(each, dict) else [each] for each in named]
    lists = [each if isinstance(each, list) else [each] for group in groups for each in group]
    installed = {id(row) for rows in lists if rows is not PATCHES for row in rows}
    assert [row for row in PATCHES if row.kind == "wrapped" and id(row) not in installed] == []
    declared = [each for each in vars(capabilities).values() if hasattr(each, "needs")]
    assert set(declared) == {row.capability for row in PATCHES}


def test_the_manuals_page_is_current():
    maker = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_patches.py"))
    assert maker["PAGE"].read_text() == maker["page"](), "run `make docs`"
