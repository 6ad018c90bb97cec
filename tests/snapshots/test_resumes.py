"""Loops with no code to resume end as their undisturbed runs do."""

import pytest

from harness import ONE_PROCESS, TWO_RANKS
from rescues import starts
from snapshots.loops import ALONE, ON_RANKS, OPTIONS, script, steps_run, struck

pytestmark = pytest.mark.trains


@pytest.mark.parametrize("kind", ALONE)
def test_exceptions_and_a_signal_cost_no_step(trial, kind):
    trial.write("train.py", script(ALONE[kind]))
    faults = {"FAULTS": "raise:14,term:24,raise:31"}
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env=faults)
    assert struck(trial) == 3
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")
    assert steps_run(trial) <= 43, trial.stderr
    assert all(each["exact"] is not False for each in summary["attempts"])
    assert summary["warnings"] == [] and summary["verified"]


def undisturbed_ranks(trial):
    trial.run(f"{TWO_RANKS} train.py", launcher=["torchrun"])
    results = [trial.read(f"result-{rank}.json") for rank in (0, 1)]
    for name in ("result-0.json", "result-1.json", "steps.txt"):
        (trial.dir / name).unlink()
    return results


def test_a_survivor_writes_a_dead_rank_s_part_with_its_own_variables(trial):
    trial.write("train.py", script(ON_RANKS["ddp"]))
    wanted = undisturbed_ranks(trial)
    faults = {"FAULTS": "kill:14:0,kill:21:1,raise:35:1"}
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env=faults)
    assert starts(summary) == [13, 20, 34]
    assert [each["exact"] for each in summary["attempts"][1:]] == [True] * 3
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.long
@pytest.mark.parametrize(
    "engine", ["fsdp", pytest.param("zero", marks=pytest.mark.needs("deepspeed"))]
)
def test_a_dead_rank_s_shard_comes_from_a_timed_snapshot(trial, engine):
    trial.write("train.py", script(ON_RANKS[engine]))
    wanted = undisturbed_ranks(trial)
    faults = {"FAULTS": "kill:35:1", "PAUSE": "0.1"}
    summary = trial.run(f"{OPTIONS} --mend-set rescue.every=200ms {TWO_RANKS} train.py", env=faults)
    assert starts(summary)[0] > 0 and summary["attempts"][1]["exact"]
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted
