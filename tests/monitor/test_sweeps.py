"""Of several models in one job, only the last can fail it."""

import pytest

from mendrun.monitor.numerics import FIRST_TRIAL_SECONDS
from mendrun.probe.protocol import QuitAtNan
from monitor.history import NAN, History, training

GOOD, BAD = [1.0] * 40, [1.0] * 5 + [NAN] * 35


def in_one_process(trials):
    run = History()
    worker = run.start()
    for model, losses in enumerate(trials):
        run.train(run.begin(worker, model, in_loop=True), losses, model)
    return run


def in_a_process_each(trials):
    run = History()
    for losses in trials:
        worker = run.begin(run.start())
        run.train(worker, losses)
        run.finish(worker)
    return run


@pytest.mark.parametrize(
    ("sweep", "trials"),
    [
        (in_one_process, [BAD, GOOD]),
        (in_one_process, [GOOD, BAD, GOOD]),
        (in_a_process_each, [GOOD, BAD, GOOD]),
    ],
)
def test_a_trial_that_blows_up_only_warns(sweep, trials):
    run = sweep(trials)
    run.exit()
    assert run.alarm is None and "earlier model" in run.warnings


@pytest.mark.parametrize("sweep", [in_one_process, in_a_process_each])
def test_the_last_model_fails_the_job_at_its_end(sweep):
    run = sweep([GOOD, BAD])
    assert run.alarm is None
    run.exit()
    assert run.alarm.cause == "nonfinite"


@pytest.mark.parametrize(("last_rate", "fails"), [(10.0, False), (0.1, True)])
def test_the_script_may_give_up_the_last_trial_of_a_search_for_the_rate(last_rate, fails):
    run = History()
    worker = run.start()
    for model, rate in enumerate([0.1, last_rate]):
        run.train(run.begin(worker, model, in_loop=True), GOOD, model, rate=rate)
    run.say(worker, QuitAtNan(1, worker.step))
    run.exit()
    assert bool(run.alarm) == fails and run.monitor.numerics.doubt


def test_a_search_for_the_rate_may_end_at_nan_if_the_same_model_then_trains():
    run = History()
    worker = run.begin(run.start(), 0, in_loop=True)
    run.train(worker, GOOD, 0)
    run.say(worker, QuitAtNan(0, worker.step))
    run.train(worker, GOOD, 0)
    run.exit()
    assert not (run.alarm or run.monitor.numerics.doubt)


def test_the_first_model_of_a_loop_gets_only_so_long_to_end():
    run = in_one_process([BAD])
    assert run.alarm is None
    run.train(run.workers.lead, [NAN], seconds=FIRST_TRIAL_SECONDS)
    assert run.alarm.cause == "nonfinite"


def test_a_throwaway_model_neither_fails_the_job_nor_hides_its_nans():
    run, worker = training()
    run.train(run.begin(worker, 1, shapes="linear probe", beside_earlier=True), BAD, model=1)
    assert run.alarm is None and run.workers.position == (0, 30)
    run.train(worker, [NAN] * 20)
    assert "since step 31" in run.alarm.explanation
