"""A large state is copied while the job trains on, and is still that of one head."""

from pathlib import Path

import pytest

from harness import ONE_PROCESS, TWO_RANKS
from mendrun.probe.rescue.background_copy import cost
from rescues import starts
from snapshots.loops import LATE_COPIES, ON_RANKS, OPTIONS, TIMED, WIDE, script, undisturbed_ranks

LOOP = f"""
    {WIDE}
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    for epoch in range(2):
        for x in DataLoader(ROWS, 4, shuffle=True):
            OPENING
            error(model, x).backward()
            fault()
            optimizer.step()
            optimizer.zero_grad()
    finish(model)
"""
needs_deepspeed = pytest.mark.needs("deepspeed")


def run_killed(trial, opening):
    trial.write("train.py", script(LOOP.replace("OPENING", opening)))
    wanted = trial.undisturbed().read("result-0.json")
    trial.write("train.py", LATE_COPIES + script(LOOP.replace("OPENING", opening)))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={**TIMED, "FAULTS": "kill:17"})
    assert starts(summary)[0] > 0 and summary["attempts"][1]["exact"] is not False, trial.stderr
    assert trial.read("result-0.json") == wanted
    assert not trial.events("not_rescued") and summary["warnings"] == []
    return (trial.dir / "late-copies.txt").read_text().split()


@pytest.mark.trains
@pytest.mark.long
def test_the_update_waits_for_a_slow_copy(trial):
    assert len(run_killed(trial, "")) >= len(trial.events("rescued")) > 0


@pytest.mark.trains
@pytest.mark.parametrize(
    "change",
    [
        "model[2].weight.data[900, 7] *= 1.5",
        "calls and optimizer.state[model[2].weight]['exp_avg'].data[900].mul_(0.5)",
    ],
    ids=["a weight", "a moment"],
)
@pytest.mark.long
def test_a_job_that_changes_its_state_before_the_update_is_copied_at_once(trial, change):
    pids = run_killed(trial, change)
    assert len(pids) == len(set(pids))  # each process has tried it once


@pytest.mark.trains
@pytest.mark.long
@pytest.mark.parametrize(
    "engine", ["fsdp", *(pytest.param(f"zero-{n}", marks=needs_deepspeed) for n in (2, 3))]
)
def test_each_rank_copies_its_shard(trial, engine):
    body = ON_RANKS[engine].replace("model = net()", WIDE).replace("0.05", "1e-5")
    trial.write("train.py", LATE_COPIES + script(body))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={**TIMED, "FAULTS": "kill:35:1"})
    assert starts(summary)[0] > 0 and summary["attempts"][1]["exact"] is not False, trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted
    copies = (trial.dir / "late-copies.txt").read_text().split()
    assert len(copies) >= 2 * len(trial.events("rescued"))


@pytest.mark.trains
@pytest.mark.long
def test_a_survivor_saves_to_memory_too_and_that_goes_to_disk_if_the_run_stops(trial):
    body = ON_RANKS["ddp"].replace("model = net()", WIDE).replace("0.05", "1e-5")
    fails = "\n    if os.path.exists('struck-kill:30:0') and 'FAULTS' in os.environ: sys.exit(3)"
    trial.write("train.py", script(fails + body))
    wanted = undisturbed_ranks(trial)
    stop = "--mend-set 'rules.stop={when: {exit_code: [3]}, try: [{stop: It is over.}]}'"
    env = {**TIMED, "FAULTS": "kill:20:1,kill:30:0"}
    summary = trial.run(f"{OPTIONS} {stop} {TWO_RANKS} train.py", 93, env=env)
    second = summary["attempts"][1]
    assert second["first_step"] == 20 and second["exact"], trial.stderr
    last = Path(trial.events("rescued")[-1]["path"])
    assert last.is_relative_to(trial.dir / "run") and not any(map(Path.is_symlink, last.iterdir()))
    summary = trial.run(f"--mend-resume {OPTIONS} {stop} {TWO_RANKS} train.py")
    assert summary["attempts"][-1]["first_step"] == 30 and "repeats its recorded" in trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


def test_a_copy_costs_the_job_its_time_only_where_the_cores_are_busy():
    assert cost(paused=0.25, elapsed=1, computed=1) == 0.25
    assert cost(paused=0.25, elapsed=2, computed=1) == 1.25
    assert cost(paused=0.25, elapsed=5, computed=1) == 1.25
    assert cost(paused=0.25, elapsed=100, computed=100) == 8
