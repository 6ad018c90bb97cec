"""Slow ranks, drifting replicas and mismatched collectives, in real jobs."""

import json
import re
import subprocess
from textwrap import dedent

import pytest

from cluster.nodes import finish
from cluster.test_tasks import tasks
from harness import MENDRUN, NO_SNAPSHOTS, TWO_RANKS, wait_for

pytestmark = pytest.mark.trains

COLD = f"--mend-set standby=false {TWO_RANKS}"
SLOW_LAYER = """
    class Slow(nn.Linear):
        def forward(self, x):
            time.sleep(0.1 * rank)
            return super().forward(x)
    model = Slow(8, 1)
"""


def status(trial, run="run"):
    command = [*MENDRUN, "status", "--json", run]
    return json.loads(subprocess.check_output(command, cwd=trial.dir))


def line_after(trial, name, text):
    lines = (trial.dir / name).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 2) if text in line)


@pytest.mark.long
def test_a_slow_loader_is_shown_while_the_job_runs_until_its_supervisor_is_gone(trial):
    trial.copy("quiet_faults.py")
    process = trial.start(f"{COLD} quiet_faults.py --fault slow_data --steps 9999 --output_dir out")
    wait_for(lambda: trial.events("slow_rank") or process.poll() is not None)
    found = wait_for(lambda: (now := status(trial))["slow"] and now["checkpoint"] and now)
    assert found["outcome"] == "running" and found["step"] >= found["checkpoint"]["step"] > 0
    assert (found["slow"]["rank"], found["slow"]["phase"]) == (1, "data")
    fast, slow = found["ranks"]
    assert slow["data"] >= 0.15 > fast["data"] and fast["wait"] > slow["wait"]
    assert found["seconds_at_risk"] < found["step"] / found["steps_per_second"]
    assert trial.stderr.count("is slow") == 1 and "getting its data" in trial.stderr
    wait_for(lambda: 'phase="wait",rank="0"' in (trial.dir / "run/metrics.prom").read_text())
    process.kill()
    process.wait()
    wait_for(lambda: status(trial)["outcome"] == "killed")


@pytest.mark.long
@pytest.mark.parametrize("job", ["pipeline", "no_loader --uneven always", "fsdp --logging"])
def test_ranks_that_differ_by_design_are_timed_and_left_alone(trial, job):
    trial.copy("paced.py")
    assert trial.run(f"{COLD} paced.py {job} --steps 45", 0, [None])["warnings"] == []
    work = sorted(rank["data"] + rank["compute"] for rank in status(trial)["ranks"])
    assert work[1] > work[0] + 0.005


@pytest.mark.long
def test_only_replicas_that_should_be_equal_are_reported(trial):
    trial.copy("replicas.py")
    warnings = trial.run(f"{COLD} replicas.py", 0, [None])["warnings"]
    named = [re.search(r"first that differs is (\S+);", text) for text in warnings]
    assert sorted(match[1] for match in named if match) == [
        "bypassed.0.weight",
        "flipped.2.weight",
        "missed.0.weight",
    ]


@pytest.mark.long
def test_a_mismatch_between_nodes_that_comes_back_stops_the_run(trial):
    trial.copy("quiet_faults.py")
    job = (
        "exec --mend-set hang.timeout=18s python quiet_faults.py --fault mismatch --output_dir out"
    )
    line = line_after(trial, "quiet_faults.py", 'fault == "mismatch"')
    for summary in finish(tasks(trial, job), 93, ["hang", "hang"]):
        assert (
            f"rank 1 entered barrier at {trial.dir}/quiet_faults.py:{line},"
            in summary["explanation"]
        )
        assert "mistake in the program" in summary["explanation"]
        assert summary["attempts"][0]["node"].startswith("task 1")


@pytest.mark.long
def test_nodes_compare_their_ranks_and_a_rule_can_leave_a_slow_one(trial):
    """On the stand-in for a GPU, which the probe must not wait for."""
    trial.copy("fake_cuda")
    before = "if step == 5 and rank: model.bias.data += 1"
    model = f"import fake_cuda\n{dedent(SLOW_LAYER)}\nmodel.cuda()"
    trial.script(model=model, before=before, save="")
    trial.write("mendrun.yaml", "rules: {slow: {when: {cause: slow_rank}, try: [{leave: Slow.}]}}")
    for summary in finish(
        tasks(trial, f"exec {NO_SNAPSHOTS} python train.py --steps 9999"), 75, ["slow_rank"]
    ):
        assert "Rank 1, on node 1" in summary["explanation"]
        assert any("first that differs is bias" in text for text in summary["warnings"])
    assert [rank["node"] for rank in status(trial, "run-0")["ranks"]] == [0, 1]
    waits = (trial.dir / "waits.log").read_text().splitlines()
    assert {line.split()[0] for line in waits} == {"0", "1"}
