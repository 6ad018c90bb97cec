"""Empty data loaders."""

import pytest

from mendrun.monitor.starts import KnownSaves
from mendrun.probe.protocol import EmptyPass, FileEvent, OptimizerCreated
from monitor.history import History, training

EMPTY = EmptyPass(loader=0, full_batch=64, batches=0)


def test_many_empty_passes_fail_and_name_drop_last():
    run = History()
    worker = run.start(0)
    run.say(worker, *[EMPTY] * 19)
    assert run.alarm is None
    run.say(worker, EMPTY)
    assert run.alarm.cause == "no_data" and "at least 64 samples" in run.alarm.explanation


def test_an_empty_validation_set_is_ordinary():
    run, worker = training()
    run.say(worker, *[EmptyPass(1, None, batches=30)] * 50)
    run.exit()
    assert run.alarm is None


def test_many_loaders_that_are_each_empty_once_are_ordinary():
    run = History()
    run.say(run.start(), OptimizerCreated(), *(EmptyPass(n, None, batches=5) for n in range(50)))
    run.exit()
    assert run.alarm is None


@pytest.mark.parametrize(
    ("trains", "has_loaded", "fails"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_an_end_with_no_batch_fails_only_a_job_that_had_training_to_do(trains, has_loaded, fails):
    reads = []
    run = History(known=KnownSaves(reads=reads))
    worker = run.start()
    reads += [FileEvent("read", worker.os_pid, 0, 0.0, False, "/out/last.pt")] * has_loaded
    run.say(worker, *[OptimizerCreated()] * trains, EMPTY)
    run.exit()
    assert bool(run.alarm) == fails
