"""When NaN, skipped updates or a climb fail a job that trains one model."""

import pytest

from mendrun.probe.protocol import FinalWeights, NonfiniteWeights, Step
from monitor.history import NAN, History, training


def test_a_healthy_run_gets_nothing_but_its_reply():
    run, worker = training()
    run.tick()
    run.finish(worker)
    run.exit()
    assert len(run.actions) == len(run.replies) == 1 and run.monitor.numerics.doubt is None


def test_a_run_of_nans_fails_when_patience_ends_and_is_dated_from_its_start():
    run, worker = training()
    run.train(worker, [NAN] * 19)
    assert run.alarm is None
    run.train(worker, [NAN])
    assert run.alarm.cause == "nonfinite" and "since step 31" in run.alarm.explanation
    assert run.monitor.numerics.trouble_since == 31


def test_nans_that_pass_leave_no_trace():
    run, _ = training(losses=([1.0] * 5 + [NAN] * 10) * 5 + [1.0])
    run.exit()
    assert (run.alarm, run.monitor.numerics.trouble_since) == (None, None)


@pytest.mark.parametrize(("nans", "fails"), [(1, False), (5, True)])
def test_a_run_that_ends_on_nan_is_never_sound(nans, fails):
    run, worker = training(losses=[1.0, NAN] + [1.0] * 30 + [NAN] * nans)
    run.finish(worker)
    run.exit()
    assert bool(run.alarm) == fails and "NaN" in run.monitor.numerics.doubt


def test_a_nan_auxiliary_loss_only_warns():
    run, worker = training()
    run.train(worker, [NAN] * 100, learns=True)
    run.exit()
    assert run.alarm is None and "gradients and weights are not" in run.warnings
    assert run.monitor.numerics.doubt


def test_nan_weights_fail_at_once():
    run, worker = training()
    run.say(worker, NonfiniteWeights(0, 28))
    assert "weights are NaN" in run.alarm.explanation and "step 28" in run.alarm.explanation


@pytest.mark.parametrize("finite", [True, False])
def test_the_final_weights_count_whatever_the_loss_was(finite):
    run, worker = training()
    run.say(worker, FinalWeights(0, 30, finite))
    run.exit()
    assert (run.alarm is None) == finite


def test_the_rank_whose_nans_began_first_is_blamed():
    run = History()
    first, second = run.begin(run.start(0)), run.begin(run.start(1))
    run.train(first, [1.0] * 6 + [NAN] * 2)
    run.train(second, [1.0] * 5 + [NAN] * 3)
    run.say(first, NonfiniteWeights(0, 8))
    assert (run.alarm.rank, run.monitor.numerics.first_bad_step) == (1, 6)


def test_a_step_counts_only_once_its_numbers_are_read():
    run, worker = training()
    run.train(worker, [NAN] * 20, is_read=False)
    assert run.alarm is None and run.workers.position == (0, 50)
    run.say(worker, *(Step(number, run.now, NAN) for number in range(31, 51)))
    assert "since step 31" in run.alarm.explanation


def test_updates_that_are_all_skipped_are_a_collapse():
    run, worker = training()
    run.train(worker, [1.0] * 20, skipped=True, scale=1.0)
    assert run.alarm.cause == "loss_scale_collapse" and "scale at 1" in run.alarm.explanation


def climbing(*settings, **options):
    return training(*settings, losses=[1.0] * 50 + [50.0] * 30, **options)[0]


def test_a_climb_only_warns_but_the_run_is_not_sound():
    run = climbing()
    run.tick()
    assert run.alarm is None and "since step 50" in run.warnings
    assert "far above" in run.monitor.numerics.doubt


def test_a_climb_fails_where_a_rule_asks_for_that():
    run = climbing("rules.mine={when: {cause: diverged}, try: [{scale_lr: 0.5}]}")
    run.tick()
    assert run.alarm.cause == "diverged"


@pytest.mark.parametrize("progress", [False, True])
def test_after_a_nan_a_climb_fails_until_there_is_progress(progress):
    run = climbing(numbers_failed=True)
    if progress:
        run.monitor.on_progress()
    run.tick()
    assert (run.alarm is None) == progress


@pytest.mark.parametrize(
    ("steps", "seconds", "fails"), [(9, 1, False), (9, 30, True), (20, 1, True)]
)
def test_a_script_gets_some_time_to_roll_back_by_itself(steps, seconds, fails):
    run, worker = training()
    run.train(worker, [NAN] * 3)
    run.say(worker, NonfiniteWeights(0, 33, at_save=False))
    run.train(worker, [NAN] * steps, seconds=seconds)
    run.train(worker, [1.0] * 100, seconds=seconds)
    run.exit()
    assert bool(run.alarm) == fails
