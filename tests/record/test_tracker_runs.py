"""Which run in a tracker a restarted process goes on with."""

from types import SimpleNamespace

import pytest

from mendrun.probe.patches.experiment_trackers import Runs
from mendrun.probe.protocol import Orders, TrackerRun
from mendrun.supervisor.launch.tracker_runs import TrackerRuns, runs_to_continue
from monitor.history import History, policy


@pytest.fixture
def attempt(recorded, monkeypatch):
    """Runs one process, which starts runs of these names. Returns their ids."""
    journal, made = recorded(), iter(range(100))

    def run(*names, rank=0, settings=()):
        monkeypatch.setenv("RANK", str(rank))
        earlier = runs_to_continue(journal, policy(*settings))
        record, worker, ids = TrackerRuns(journal, earlier), History().start(rank), []
        link = SimpleNamespace(send=lambda message: record.see(worker, message))
        probe = SimpleNamespace(orders=Orders(tracker_runs=earlier), link=link, rejoin=list)
        runs = Runs(probe, "wandb")
        for name in names:
            ids.append(runs.earlier(name) or str(next(made)))
            runs.note(ids[-1], name)
        return "".join(ids)

    return run


def test_the_only_run_is_continued_whatever_its_name(attempt):
    assert [attempt("at 10:00"), attempt("at 10:05"), attempt(None, None)] == ["0", "0", "01"]


def test_each_rank_keeps_its_own(attempt):
    assert [attempt(None, rank=rank) for rank in (0, 1, 1, 0)] == ["0", "1", "1", "0"]


def test_several_runs_are_known_by_their_names(attempt):
    assert [attempt("a", "b", "c"), attempt("c", "d"), attempt("a", "d")] == ["012", "23", "43"]


@pytest.mark.parametrize("name", [None, "same"])
def test_several_that_no_name_tells_apart_start_anew(attempt, name):
    assert [attempt(name, name), attempt(name, name)] == ["01", "23"]


@pytest.mark.parametrize("setting", ["trackers.same_run=false", "wandb.group=true"])
def test_a_policy_can_ask_for_new_runs(attempt, setting):
    assert [attempt(None), attempt(None, settings=[setting])] == ["0", "1"]


def test_runs_of_finished_stages_and_of_twin_processes_are_not_offered(recorded):
    journal, run = recorded(), History()
    record, (first, second, third) = TrackerRuns(journal, ()), (run.start() for _ in range(3))
    record.see(first, TrackerRun("wandb", "train.py", "", "a"))
    assert len(runs_to_continue(journal, policy())) == 1
    record.forget([first])
    assert not runs_to_continue(journal, policy())
    record.see(second, TrackerRun("wandb", "train.py", "", "b"))
    record.see(third, TrackerRun("wandb", "train.py", "", "c"))
    assert not runs_to_continue(journal, policy())
