"""`mendrun status`, the chart of the ranks and the metrics, on made-up run folders."""

import json
import math
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.text import Text

from mendrun.cli import status as command
from mendrun.cli.main import main
from mendrun.notify.metrics import FolderMetrics
from mendrun.record.folder import RunFolder, open_run_folder
from mendrun.record.live import Checkpoint, LiveStatus, RankRow, Slow, to_json
from mendrun.report.losses import loss_curve

RELEASED = Path(__file__).parents[1] / "fixtures/runs"
USUAL, SLOW = (0.001, 0.05, 0.15), (0.15, 0.05, 0.001)


def rows(ranks, slow=1):
    times = {rank: SLOW if rank == slow else USUAL for rank in ranks}
    return tuple(RankRow(rank, rank // 8, 60, times[rank], times[rank]) for rank in ranks)


def write_live(path="run", **fields):
    known = dict(step=60, last_step_at=time.time(), loss=0.03, steps_per_second=5.0)
    known |= dict(checkpoint=Checkpoint("out/50.pt", 50), seconds_at_risk=12.5, hosts={0: "a"})
    known |= dict(remedies=("--precision bf16",), slow=Slow(1, "data", 0.75), ranks=rows([0, 1]))
    live = RunFolder(Path(path)).live
    live.parent.mkdir(parents=True, exist_ok=True)
    live.write_text(to_json(replace(LiveStatus(time.time(), 2, **known), **fields)))


@pytest.fixture
def running(recorded, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    monkeypatch.delenv("MENDRUN_DIR", raising=False)
    journal = recorded(outcome="running")
    write_live()
    return journal


@pytest.fixture
def status(capsys):
    def run(*words, code=0):
        assert main(["status", *words]) == code
        shown = capsys.readouterr()
        strict = {"parse_constant": pytest.fail}
        return json.loads(shown.out, **strict) if "--json" in words else shown.out + shown.err

    return run


def test_the_json_has_what_is_promised(running, status):
    found = status("run", "--json")
    promised = dict(outcome="running", attempt=2, step=60, loss=0.03, seconds_at_risk=12.5)
    assert found.items() >= promised.items()
    assert found["slow"].items() >= dict(rank=1, phase="data", node=0).items()
    assert found["ranks"][0] == dict(
        rank=0, node=0, host="a", step=60, data=0.001, compute=0.05, wait=0.15
    )
    assert found["checkpoint"] == {"path": "out/50.pt", "step": 50}


def test_a_nan_loss_is_valid_json(running, status):
    write_live(loss=math.nan)
    found = status("run", "--json")
    assert (found["loss"], found["loss_is_finite"]) == (None, False)


def test_the_newest_run_is_the_default(recorded, status, monkeypatch):
    monkeypatch.delenv("MENDRUN_DIR", raising=False)
    recorded(".mendrun/one")
    assert status("--json")["outcome"] == "succeeded"


def test_a_supervisor_that_is_gone(running, status):
    running.folder.lock.close()
    assert status("run", "--json")["outcome"] == "killed"
    assert "Supervisor  gone" in status("run")


def test_from_a_login_node_a_supervisor_is_there_for_as_long_as_it_writes(running, status):
    running.summary.host = "gpu-07"
    running.save()
    running.folder.lock.close()  # the login node cannot see it
    assert status("run", "--json")["outcome"] == "running"
    write_live(time=time.time() - 90)
    lease = running.folder.private / "lease"
    lease.write_text("another kernel")
    assert "Stale       mendrun wrote this 1m3" in status("run")
    assert status("run", "--json")["outcome"] == "running"
    os.utime(lease, (0, time.time() - 90))
    assert status("run", "--json")["outcome"] == "killed"


def test_a_thousand_ranks_fit_one_screen_with_their_outliers(running, status, monkeypatch):
    running.summary.warnings = ["A long warning. " * 50] * 3
    running.save()
    for node in range(125):
        ranks = rows(range(8 * node, 8 * node + 8), slow=777)
        ranks = tuple(row._replace(step=40) if row.rank == 123 else row for row in ranks)
        own = dict(leads=not node, ranks=ranks, hosts={node: "a"}, slow=Slow(777, "data", 0.7))
        write_live(f"run/node-{node}" if node else "run", **own)
    assert len(status("run", "--json")["ranks"]) == 1000
    assert status("run").split().count("long") == 50  # nothing is cut from a pipe
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then writes as to a terminal
    lines = Text.from_ansi(status("run")).plain.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    head = next(n for n, line in enumerate(lines) if "compute" in line)
    assert [line.split()[0] for line in lines[head + 1 : head + 3]] == ["777", "123"]
    assert "1,000 ranks on 125 nodes" in lines[0] and "more" in lines[-1]


def test_the_leader_need_not_write_at_the_top(running, recorded, status):
    write_live(leads=False, slow=None, loss=None, checkpoint=None, seconds_at_risk=99.0)
    leader = recorded("run/node-1", outcome="running", warnings=["the leader's"])
    write_live(leader.folder.path, ranks=rows([8]))
    found = status("run", "--json")
    assert (found["loss"], found["seconds_at_risk"], found["slow"]["rank"]) == (0.03, 12.5, 1)
    assert found["warnings"] == ["the leader's"] and len(found["ranks"]) == 3


@pytest.mark.parametrize("fields", [dict(time=1000.0), dict(attempt=1)])
def test_a_node_that_has_left_is_not_shown(running, status, fields):
    write_live("run/node-1", leads=False, ranks=rows([8]), **fields)
    assert len(status("run", "--json")["ranks"]) == 2


def test_a_new_run_does_not_show_the_last_one_s_status(running):
    running.folder.lock.close()
    assert not open_run_folder(Path("run"), "another job", None)[0].live.exists()


@pytest.mark.parametrize(
    "text", ["", "[]", "\0\xff", '{"time": NaN, "attempt": 2}', "[" * 100_000], ids=range(5)
)
def test_a_damaged_live_file_leaves_what_the_summary_says(running, status, text):
    running.folder.live.write_text(text)
    found = status("run", "--json")
    assert (found["step"], found["ranks"], found["seconds_at_risk"]) == (60, [], None)
    assert found["loss"] == pytest.approx(1 + 10 / 60, abs=1e-4)
    assert "out/20.pt" in status("run")


@pytest.mark.parametrize(
    ("name", "outcome"),
    [("finished", "succeeded"), ("killed", "killed"), ("two_nodes", None), ("terminated", None)],
)
def test_a_released_version_s_folder_opens(tmp_path, status, name, outcome):
    run = str(shutil.copytree(RELEASED / name / "run", tmp_path / "run"))
    found = status(run, "--json")
    assert outcome in (None, found["outcome"]) and found["attempt"] == 2 and found["step"]
    assert "attempt 2" in status(run, "--watch")


def test_bad_folders_are_named(running, status):
    assert "missing: no such folder" in status("missing", code=2)
    assert "mendrun status RUN_DIR" in status(code=2)
    Path("empty").mkdir()
    assert "empty: not a run folder" in status("empty", code=2)
    running.folder.summary.write_text("{")
    assert "summary.json: not JSON" in status("run", code=2)


def test_the_user_s_text_stays_text(running, status):
    text = "[bold]:smile:\x1b]0;title\x07\x1b[2J"
    running.summary.warnings = [text]
    running.save()
    write_live(remedies=(text,), checkpoint=Checkpoint(text, 5))
    shown = status("run")
    assert shown.count("[bold]:smile:") == 3 and "\x1b" not in shown


def test_watching_draws_the_curve_until_the_run_ends(running, status, monkeypatch):
    def finish(_):
        running.summary.outcome = "succeeded"
        running.save()

    monkeypatch.setattr(command.time, "sleep", finish)
    first, last = status("run", "--watch").split("Finished")
    assert first.startswith("Running") and "step 1 " in first and "At risk" not in last
    assert len(first.splitlines()) <= 24 and max(map(len, first.splitlines())) <= 80


def test_the_curve_of_a_long_run_is_sampled_and_leaves_out_what_was_redone(running):
    running.folder.losses(2).write_text("".join(f"{n},1.0,{n}\n" for n in range(21, 100_001)) + "1")
    curve = loss_curve(running.folder, 2)
    steps = [step for step, _ in curve]
    assert steps[:21] == list(range(1, 22)) and steps[-1] == 100_000 and len(steps) < 500
    assert all(step == loss for step, loss in curve[20:])


def test_the_page_charts_the_ranks(running):
    write_live(ranks=rows(range(100), slow=1), slow=Slow(1, "<data>", 0.7))
    assert main(["report", "run", "--html", "page.html"]) == 0
    html = Path("page.html").read_text()
    assert '<span class="slow">Rank 1 ' in html and "84 more" in html
    assert "Waiting for other ranks <b>74%</b>" in html and "in &lt;data&gt;" in html


def test_the_run_folder_has_metrics_that_prometheus_can_read(running):
    running.listeners.append(FolderMetrics(running, {"run": 'a"\n'}))
    running.summary.outcome = "succeeded"
    running.save()
    families = text_string_to_metric_families(Path("run/metrics.prom").read_text())
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("run") for sample in samples} == {'a"\n'}
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["mendrun_restarts_total", "nonfinite"] == 1
    assert values["mendrun_useful_seconds",] == 60
    assert values["mendrun_rank_phase_seconds", "0", "data", "1"] == 0.15
    assert values["mendrun_slow_rank", "data", "1"] == 0.75


@pytest.mark.parametrize("is_first", [True, False])
def test_the_job_s_own_metrics_file_is_left_alone(recorded, is_first):
    theirs = Path("run/metrics.prom")
    if is_first:
        theirs.parent.mkdir()
        theirs.write_text("mine 1\n")
    journal = recorded()
    journal.listeners.append(FolderMetrics(journal, {}))
    journal.save()
    theirs.write_text("mine 1\n")
    journal.save()
    journal.folder.archive()
    assert theirs.read_text() == "mine 1\n" and list(Path("run").glob("earlier-*/metrics.prom"))
