"""Failures that pass, exit codes that a rule names, and the commands that a policy runs."""

import json
import subprocess

import pytest

from harness import JOBS, NO_SNAPSHOTS, ONE_PROCESS, TWO_RANKS, wait_for
from rescues import COLD, starts

pytestmark = [pytest.mark.trains, pytest.mark.long]

STALE = "raise OSError(116, 'Stale file handle', 'data/shard-1.tar')"


def undisturbed_weights(trial):
    trial.script()
    trial.run("train.py", launcher=["python"])
    for file in (trial.dir / "out").iterdir():
        file.unlink()
    return trial.result["weights"]


def test_unknown_errors_are_retried_until_one_comes_back_at_its_step(trial):
    odd = "raise RuntimeError('the shard server closed the stream')"
    trial.script(before=f"if (step in (6, 7, 8) and once(str(step))) or step == 9: {odd}")
    summary = trial.run(f"{NO_SNAPSHOTS} {ONE_PROCESS}", 1, ["unknown"] * 5)
    assert starts(summary) == [5] * 4


def test_the_ladder_goes_on_until_a_command_has_brought_the_checkpoints_back(trial):
    """The folder is away as an unmounted one would be. Only the fourth rung's command mends it."""
    wanted = undisturbed_weights(trial)
    trial.script(
        before=f"if step == 18 and once('struck'): pause(); os.rename('out', 'away'); {STALE}"
    )
    trial.write(
        "mendrun.yaml",
        """
        checkpoints: {hold: false}
        rules:
          remount:
            when: {cause: storage}
            try:
              - {run: [sh, -c, 'echo "mount: <b>no server</b>"; exit 32'], repeat: true}
              - {run: [sh, -c, 'setsid sleep 600 & sleep 600'], timeout: 0.3s}
              - {wait: 0.1s}
              - {run: [sh, -c, 'cat > failure.json; mv away out; sleep 600 &', '$(touch shell)']}
        """,
    )
    process = trial.start_and_pause(f"{NO_SNAPSHOTS} {ONE_PROCESS}")
    wait_for(lambda: len(trial.events("checkpoint")) == 3)
    trial.go_on()
    summary = trial.finish(process, 0, ["storage", None])
    assert starts(summary) == [15] and trial.result["weights"] == wanted
    failure = trial.read("failure.json")
    assert (failure["cause"], failure["step"], failure["exit_code"]) == ("storage", 18, 1)
    assert "Stale file handle" in failure["evidence"][0] and not trial.has("shell")
    report = " ".join(trial.command("report run").stdout.split())
    for words in ("exited with 32", "<b>no server</b>", "took more than", "is out of reach"):
        assert words in report


@pytest.mark.cold
@pytest.mark.parametrize("step", [16, 19])
def test_the_storage_may_fail_for_mendrun_too(trial, tmp_path_factory, step):
    """The run folder and the checkpoints are on that mount. Step 15's may still be being read."""
    wanted = undisturbed_weights(trial)
    outside = tmp_path_factory.mktemp("outside")
    library, flag = outside / "failing_mount.so", outside / "down"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, JOBS / "failing_mount.c"], check=True)
    outage = f"open({str(flag)!r}, 'w'); time.sleep(1); open('data')"
    trial.script(before=f"if step == {step} and once(): {outage}")
    env = {"LD_PRELOAD": str(library), "MOUNT": str(trial.dir), "MOUNT_IS_DOWN": str(flag)}
    rule = f"rules.storage.try=[{{wait: 0.1s}}, {{run: [rm, {flag}]}}]"
    command = f"--mend-set '{rule}' {ONE_PROCESS}"
    summary = trial.run(command, 0, ["storage", None], env=env, launcher=["mendrun"])
    assert starts(summary)[0] >= 15 and trial.result["weights"] == wanted


def test_an_observer_runs_no_command_and_no_check(trial):
    trial.script(before=f"if step == 3: {STALE}")
    rule = "rules.remount={when: {cause: storage}, try: [{run: [touch, ran]}]}"
    options = f"--mend-observe --mend-set '{rule}' --mend-set 'cluster.check=[touch, ran]'"
    trial.run(f"{options} {ONE_PROCESS}", 1, ["storage"])
    assert not trial.has("ran")


def test_a_rule_knows_the_exit_code_of_the_rank_that_failed_first(trial):
    trial.script(before="if step == 12 and rank == 1: sys.exit(42)")
    rule = "rules.fatal={when: {exit_code: [42, 43]}, try: [{stop: The data is bad.}]}"
    summary = trial.run(f"{COLD} --mend-set '{rule}' {TWO_RANKS} train.py", 93, ["unknown"])
    assert "The data is bad." in summary["explanation"]


def test_a_rank_whose_slow_exit_the_launcher_cuts_short_was_not_preempted(trial):
    trial.write("job.py", """
        import os, sys, time
        class Slow:
            def __del__(self, mark=os.mkdir, sleep=time.sleep):
                mark("is-exiting")
                sleep(600)
        slow = Slow() if os.environ["RANK"] == "1" else None
        while not (slow or os.path.exists("is-exiting")):
            time.sleep(0.05)
        sys.exit(42)
    """)  # fmt: skip
    rule = "rules.fatal={when: {exit_code: [42]}, try: [{stop: The data is bad.}]}"
    summary = trial.run(f"{COLD} --mend-set '{rule}' {TWO_RANKS} job.py", 93, ["unknown"])
    assert "The data is bad." in summary["explanation"]


def test_a_check_keeps_a_node_from_starting_and_blames_it_after_a_failure(trial):
    trial.script(before="if step == 12 and once('broken'): die()")
    check = """--mend-set 'cluster.check=[sh, -c, "echo GPU 3: FAIL; test ! -e broken"]'"""
    summary = trial.run(f"{check} {ONE_PROCESS}", 75, ["gpu_hardware"])
    assert "cluster.check exited with 1 (GPU 3: FAIL)" in summary["explanation"]
    assert "Not launched" in trial.run(f"{check} {ONE_PROCESS}", 75)["explanation"]
    (trial.dir / "broken").unlink()
    trial.script()
    trial.run(f"{check} {ONE_PROCESS}", 0, ["gpu_hardware", None])


def test_a_warning_is_sent_as_it_comes(trial):
    trial.script(save="torch.save(model.state_dict(), out / 'weights.pt')", end="pause()")
    notify = "notify={events: [warning], command: [sh, -c, cat >> notices]}"
    process = trial.start_and_pause(f"--mend-set '{notify}' {ONE_PROCESS}")
    wait_for(lambda: trial.has("notices") and (trial.dir / "notices").read_text().endswith("\n"))
    trial.go_on()
    summary = trial.finish(process)
    (notice,) = map(json.loads, (trial.dir / "notices").read_text().splitlines())
    assert (notice["event"], [notice["explanation"]]) == ("warning", summary["warnings"])
