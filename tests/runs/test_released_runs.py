"""Run folders that version 0.1.0 wrote can still be reported on and continued."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from cluster.nodes import Node, static, two_ports

FIXTURES = Path(__file__).parents[1] / "fixtures/runs"
JOB = "train.py --precision fp16"
INTERRUPTED = ["terminated", "killed", "with_ledger"]


def released_digest(folder, job=JOB):
    """Of the working folder, the script, its arguments and its configs."""
    script, *arguments = job.split()
    text = json.dumps([str(folder), script, arguments, []])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def restore(trial, name, job=JOB):
    """Put a run where mendrun left it, and return its run folder."""
    digest = released_digest(trial.dir, job)
    started = "" if name == "two_nodes" else "20260101-120000-"
    run = trial.dir / ".mendrun" / f"{started}{digest[:8]}"
    for file in (job.split()[0], "mendrun.yaml"):
        trial.write(file, (FIXTURES / file).read_text())
    shutil.copytree(FIXTURES / name / "run", run)
    for file in run.rglob("*.json*"):
        text = file.read_text().replace("@RUN@", str(run)).replace("@FOLDER@", str(trial.dir))
        file.write_text(text.replace("@DIGEST@", digest))
    if name != "finished":
        shutil.copytree(FIXTURES / name / "out", trial.dir / "out")
    for state in run.rglob("state.json"):
        restore_ledger_offset(state)
        state.parent.chmod(0o700)
        state.with_name(".gitignore").write_text("*\n")
        if name != "finished":
            restore_checkpoints(state)
    del trial.env["MENDRUN_DIR"]
    return run


def restore_ledger_offset(state):
    """It counts bytes, so it depends on the length of the folder's path."""
    if found := re.search(r'"@(\d+) LINES@"', state.read_text()):
        lines = (state.parent / ".mendrun-record/ledger.jsonl").read_bytes().splitlines(True)
        offset = sum(map(len, lines[: int(found[1])]))
        state.write_text(state.read_text().replace(found[0], str(offset)))


def restore_checkpoints(state):
    for save in json.loads(state.read_text())["saves"]:
        for part in save["parts"]:
            path = Path(part["path"])
            for name, (_, modified) in part["stamp"].items():
                os.utime(path / name, ns=(modified, modified))
            if part["held"]:
                Path(part["held"]).parent.mkdir(parents=True)
                os.link(path, part["held"])
                markers = state.with_name("held-inodes")
                markers.mkdir(exist_ok=True)
                (markers / f"{path.stat().st_dev}-{path.stat().st_ino}").touch()


def summaries(trial):
    return [json.loads(path.read_text()) for path in trial.dir.glob(".mendrun/**/summary.json")]


def check_continued(trial, summary):
    first, remedied, continued = summary["attempts"]
    assert (first["cause"], remedied["changes"]) == ("nonfinite", ["--precision fp16 -> bf16"])
    assert (continued["resumed_from"], continued["resume"]) == ("out/ckpt_10.pt", "full")
    assert summary["verified"] and summary["numerics_changed"] and continued["exact"] is None
    assert summary["job"] == released_digest(trial.dir)
    assert (trial.result["precision"], trial.result["started_at"]) == ("bf16", 10)


@pytest.mark.parametrize("name", ["finished", *INTERRUPTED, "two_nodes"])
def test_it_is_reported(trial, name):
    run = restore(trial, name)
    trial.run(f"report {run}")
    text = trial.stdout
    trial.run(f"report {run} --html page.html")
    for report in (text, (trial.dir / "page.html").read_text()):
        assert "nonfinite" in report and "bf16" in report and "ckpt_10.pt" in report


@pytest.mark.trains
@pytest.mark.parametrize("name", INTERRUPTED)
def test_it_goes_on_with_its_remedy_from_its_checkpoint(trial, name):
    restore(trial, name)
    trial.run(f"exec python {JOB}")
    (summary,) = summaries(trial)
    check_continued(trial, summary)


@pytest.mark.trains
@pytest.mark.parametrize("name", ["terminated", "killed"])
def test_its_one_restart_stays_spent(trial, name):
    restore(trial, name)
    (trial.dir / "die").touch()
    trial.run(f"exec python {JOB}", 94)
    (summary,) = summaries(trial)
    assert not trial.has("die")
    assert (len(summary["attempts"]), summary["attempts"][-1]["cause"]) == (3, "crash")


def test_a_rescue_is_reported(trial):
    trial.run(f"report {restore(trial, 'rescued', 'trainer.py')}")
    assert "SIGTERM" in trial.stdout and "checkpoint-7" in trial.stdout


@pytest.mark.long
@pytest.mark.trains
def test_a_rescue_goes_on_to_the_undisturbed_weights(trial):
    restore(trial, "rescued", "trainer.py")
    trial.env["MLFLOW_DISABLE_TELEMETRY"] = "true"
    trial.run("exec python trainer.py")
    (summary,) = summaries(trial)
    continued = trial.result
    assert (len(summary["attempts"]), summary["verified"], continued["first_step"]) == (2, True, 8)
    trial.run("trainer.py", launcher=["python"])
    assert trial.result["first_step"] == 1
    # The first seven steps were taken on another processor, which may round differently.
    assert continued["weights"] == pytest.approx(trial.result["weights"], abs=1e-6)


@pytest.mark.long
@pytest.mark.trains
def test_two_nodes_go_on_together(trial):
    restore(trial, "two_nodes")
    port, default_folder = two_ports(), {"MENDRUN_DIR": ""}
    nodes = [Node(trial, n, f"{static(port, n)} {JOB}", env=default_folder) for n in (0, 1)]
    for node in nodes:
        assert node.process.wait(120) == 0, node.output
    assert len(summaries(trial)) == 2
    for summary in summaries(trial):
        check_continued(trial, summary)
