"""A snapshot of the first format still opens, and one that is not whole is refused."""

import json
import shutil
from pathlib import Path

import pytest

from mendrun.checkpoints.formats import folder
from mendrun.checkpoints.formats.listing import list_folder
from mendrun.checkpoints.formats.reading import Meter
from mendrun.checkpoints.verdict import State
from mendrun.probe.protocol import Orders, ResumeOrder, SnapshotRefused

FROZEN = Path(__file__).parents[1] / "fixtures/snapshot"
SCRIPT = (FROZEN / "train.py").read_text()


@pytest.fixture
def snapshot(tmp_path):
    return Path(shutil.copytree(FROZEN / "version-1", tmp_path / "snapshot"))


def edit(snapshot, **fields):
    file = snapshot / "rank-0.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **fields}))


def resuming(snapshot):
    resume = ResumeOrder(str(snapshot), in_process=False, is_snapshot=True, is_forced=True)
    return Orders(resume=resume, rescue_signals=(), snapshots=True)


@pytest.mark.trains
def test_a_job_goes_on_from_the_frozen_one(probe, snapshot):
    steps, [weights] = json.loads(probe.run(SCRIPT).stdout)
    resumed = probe.run(SCRIPT, resuming(snapshot))
    assert len(resumed.steps) == 6
    assert json.loads(resumed.stdout) == [steps, [pytest.approx(weights, abs=1e-5)]]


@pytest.mark.trains
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"version": 2}, "another release"),
        ({"world_size": 2}, "of 2 ranks"),
        ({"nodes": 3}, "damaged"),
    ],
)
def test_a_refusal_names_its_cause_and_the_job_makes_no_step(probe, snapshot, fields, reason):
    edit(snapshot, **fields)
    refused = probe.run(SCRIPT, resuming(snapshot), status=1)
    assert reason in refused.one(SnapshotRefused).reason and refused.steps == []


def test_the_verifier_misses_a_rank_s_part(snapshot):
    def verdict():
        return folder.verify(list_folder(snapshot), Meter(0, lambda *_: None), partial=False)

    whole = verdict()
    assert (whole.state, whole.has_weights, whole.has_optimizer) == (State.SOUND, True, True)
    edit(snapshot, world_size=2)
    assert (verdict().state, verdict().missing) == (State.BROKEN, "rank-1.json")
