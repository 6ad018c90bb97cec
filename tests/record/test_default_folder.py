"""Which folder a job gets when none is given, beside other runs of the same command."""

import os
import threading
import time

import pytest

from mendrun.record import lease
from mendrun.record.folder import open_run_folder
from mendrun.record.journal import Journal
from mendrun.record.summary import AttemptSummary, Summary


@pytest.fixture(autouse=True, params=[None, "77"], ids=["no scheduler", "one Slurm job"])
def allocation(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda *_: "20260101-120000")
    monkeypatch.setenv("SLURM_JOB_ID", request.param or "")
    monkeypatch.setenv("SEED", "0")
    return request.param


class Run:
    def __init__(self, seed="0", job="job"):
        os.environ["SEED"] = seed
        self.folder, self.goes_on = open_run_folder(None, job, None)
        self.path = self.folder.path
        summary = Summary(job=job, command=["train.py"], attempts=[AttemptSummary()])
        self.journal = Journal(self.folder, summary, print)
        self.journal.save()

    def end(self, outcome="interrupted"):
        self.journal.summary.outcome = outcome
        self.journal.summary.resumable = outcome == "interrupted"
        self.journal.save()
        self.folder.lease.release()
        self.folder.lock.close()
        return self


def test_live_jobs_get_a_folder_each(tmp_path):
    runs = [Run(), Run(), Run(), Run(job="other")]
    assert {run.path for run in runs} == set(tmp_path.glob(".mendrun/*"))
    assert len({run.path for run in runs}) == 4 and not any(run.goes_on for run in runs)


def test_so_do_jobs_that_have_recorded_nothing_yet(tmp_path):
    folders = [open_run_folder(None, job, None)[0] for job in ("job", "job", "other")]
    assert len({folder.path for folder in folders}) == 3
    assert {folder.path.parent for folder in folders} == {tmp_path / ".mendrun"}


@pytest.mark.parametrize("order", ["012", "210", "120"])
def test_each_rerun_of_a_sweep_finds_its_own_run(order, monkeypatch):
    runs = {seed: Run(seed) for seed in "012"}
    for run in runs.values():
        run.end()
    monkeypatch.setenv("ANOTHER_TERMINAL", "1")
    again = {seed: Run(seed) for seed in order}
    assert all(again[seed].goes_on and again[seed].path == runs[seed].path for seed in runs)


def test_a_finished_run_neither_hides_nor_takes_an_unfinished_one():
    first, second = Run("1"), Run("2")
    first.end()
    second.end("succeeded")
    assert not Run("2").end("succeeded").goes_on
    again = Run("1")
    assert again.goes_on and again.path == first.path


def test_a_rerun_goes_on_although_its_variables_have_changed():
    Run("2").end("succeeded")
    time.sleep(0.02)  # file times are coarse
    first = Run("1").end()
    again = Run("2")
    assert again.goes_on and again.path == first.path


def test_another_job_leaves_an_unfinished_run_alone():
    first = Run().end()
    assert Run(job="other").end().path != first.path
    assert Run().goes_on


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_run_on_another_machine_is_only_taken_once_it_is_dead(is_alive, allocation, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 40 if is_alive else 0.05)
    first = Run().end()
    held = first.folder.private / "lease"
    held.write_text("another kernel")
    done = threading.Event()

    def renew():
        while is_alive and not done.wait(0.02):
            os.utime(held)

    threading.Thread(target=renew, daemon=True).start()
    second = Run()
    done.set()
    assert (second.path == first.path) == bool(allocation and not is_alive)
