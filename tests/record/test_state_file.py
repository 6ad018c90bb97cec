"""state.json is a format that users' run folders have, so no key may go or change its meaning."""

import dataclasses
import json
import math
import re
from pathlib import Path

import pytest

from mendrun.checkpoints.collect import Timeline
from mendrun.checkpoints.manager import StoredCheckpoints
from mendrun.checkpoints.save import Baseline, Part, Save
from mendrun.checkpoints.trainings import Trainings
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.job.job import InProcessChanges, Observed, Remedies
from mendrun.job.program import Option
from mendrun.job.settings import Setting
from mendrun.policy.ladders import Choice, History
from mendrun.probe.protocol import Fingerprint
from mendrun.recovery.state import RunState
from mendrun.supervisor.state_file import KEYS, StoredJob, read_state, state_text

RUNS = Path(__file__).parents[1] / "fixtures" / "runs"
RELEASED = sorted(RUNS.glob("*/run/**/state.json"))
LEFT_OUT = {RunState: {"bf16", "drill", "last_accepted"}, Trainings: {"interrupted_by"}}
MIGRATED = {"samples", "shared"}
UNUSED = {"first_rates", "next_rates", "call"}  # the replay and a training's identity replace them

CHOICE = Choice("fp16-overflow", 0, "nonfinite")
JOB = StoredJob(
    Remedies(
        "train.py",
        (Setting("config", ("a", "b"), "bf16", "c.yaml"), Setting("flag", ("--bs",), 4)),
        InProcessChanges(("fp16", "bf16"), "right", 0, 0.5, True),
        micro_batch=(4, 1),
    ),
    Observed(precision="fp16", batch_sizes=(8,)),
    options=(Option(("--amp",), "switch", False), Option(("--mode",), "value", "nan", ("nan",))),
)
STATE = RunState(History(("fp16-overflow",), (CHOICE,), (), 1), (CHOICE,), 25, True, 2, 1.5)
SAVE = Save(
    20,
    [Path("/out/ckpt_20.pt")],
    parts=[Part(Path("/out/ckpt_20.pt"), {".": (9, 2**62)}, Path("/held"), Verdict(State.SOUND))],
    fingerprints={1: [Fingerprint(0, "s", "fp32", "c", (0.1, math.nan), (-math.inf,), True, 20)]},
    counters={"step": 20},
    baseline=Baseline(rate=math.nan, is_known=True),
)
TRACKED = StoredCheckpoints([SAVE], 512, Timeline({1: 20}, 1.5, 2.0, [7]), {"/out/last.pt": None})


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "state.json").write_text(text)
        return read_state(tmp_path / "state.json")

    return read


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def leaves(value, path=()):
    if not (value and isinstance(value, dict | list)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in leaves(item, (*path, key)).items()}


def test_the_released_files_are_found():
    assert len(RELEASED) >= 5


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: str(path.parent.relative_to(RUNS)))
def test_every_key_of_a_released_file_is_written_again_or_migrated(path, read):
    text = re.sub(r'"@(\d+) LINES@"', r"\1", path.read_text())
    old, new = json.loads(text), strict(state_text(*read(text)))
    kept = {at: leaf for at, leaf in leaves(old).items() if (MIGRATED | UNUSED).isdisjoint(at)}
    assert {at: leaves(new).get(at, "gone") for at in kept} == kept
    for before, after in zip(old["saves"], new["saves"], strict=True):
        migrated = {rank: found[0]["leading"] for rank, found in after["fingerprints"].items()}
        assert migrated == before.get("samples", migrated)


def test_what_others_wrote_in_a_shared_folder_becomes_unseen(read):
    part = {"path": "/out/5", "stamp": {"mine": [1, 1], "theirs": [1, 1]}, "shared": True}
    text = json.dumps({"saves": [{"step": 5, "files": ["/out/5/mine"], "parts": [part]}]})
    assert read(text)[2].saves[0].parts[0].unseen == ("theirs",)


@pytest.mark.parametrize("kind", KEYS, ids=lambda kind: kind.__name__)
def test_every_field_is_stored_or_left_out_on_purpose(kind):
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    assert sorted(KEYS[kind].split()) == sorted(set(names) - LEFT_OUT.get(kind, set()))


def test_the_parts_that_share_the_top_level_share_no_key():
    keys = [key for kind in (StoredJob, RunState, StoredCheckpoints) for key in KEYS[kind].split()]
    assert len({"format", *keys}) == len(keys) + 1


def test_a_round_trip_keeps_every_value_and_type_with_inf_and_nan(read):
    text = state_text(JOB, STATE, TRACKED)
    assert strict(text)["format"] == 1
    assert repr(read(text)) == repr((JOB, STATE, TRACKED))  # NaN is not equal to itself


def test_only_recent_and_held_saves_are_stored(read):
    tracked = StoredCheckpoints([SAVE, *(Save(step) for step in range(21, 41))])
    saves = read(state_text(JOB, STATE, tracked))[2].saves
    assert [save.step for save in saves] == [20, *range(33, 41)]


@pytest.mark.parametrize("text", ["", '{"format": 1, "sav', '{"history": 5}'])
def test_a_damaged_file_is_a_value_error(read, text):
    with pytest.raises(ValueError):
        read(text)
