"""The budget of restarts, and the progress that refills it."""

import pytest

from mendrun.policy.ladders import Choice
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Restart, Stop
from recovery.failures import Run, failure, saved


def test_the_budget_ends_failures_that_bring_no_new_checkpoint():
    run = Run("restarts.max=2")
    *restarts, stop = (run.answer(failure("crash", step=step)) for step in (25, 26, 27))
    assert [restart.state.history.restarts for restart in restarts] == [1, 2]
    assert (stop.outcome, stop.code) == ("exhausted", 94)


def test_a_rules_own_stop_says_more_than_a_spent_budget():
    assert Run("restarts.max=0").answer(failure("user_error")).code == 93


def test_a_job_that_makes_progress_may_fail_any_number_of_times():
    run = Run("restarts.max=1")
    for step in range(20, 400, 20):
        assert run.answer(failure("crash", step=step + 5), saved(step)).choice.position == 0


@pytest.mark.parametrize(
    ("checkpoints", "kind"),
    [(saved(25), Stop), (saved(26), Restart), (saved(30, is_progress=False), Stop)],
)
def test_progress_is_a_checkpoint_of_this_run_from_the_failed_step_on(checkpoints, kind):
    run = Run("restarts.max=1")
    run.answer(failure("crash", step=25))
    assert isinstance(run.answer(failure("crash", step=35), checkpoints), kind)


def test_the_checkpoint_that_a_restart_began_with_is_no_progress():
    """A later fold, or a job that has not loaded yet, fails at a step below the checkpoint's."""
    run, early = Run(), failure("crash", step=0, trained=False)
    run.answer(early)
    assert isinstance(run.answer(early), Stop)


def test_a_remedy_stays_tried_and_in_force_after_progress():
    run = Run()
    run.answer(failure("nonfinite"))
    state = run.state.after_save(run.policy, (0, 40))
    assert (state.history.restarts, state.failed_step, state.numbers_failed) == (0, None, False)
    later = run.answer(failure("nonfinite", step=45), saved(40))
    assert later.choice == Choice("fp16-overflow", 3) and later.job.remedies.precision == "bf16"


def test_only_a_save_past_the_failed_model_s_step_is_progress():
    state = RunState().after_rung(Choice("crash-or-hang", 0), failed=(1, 25), resumed=(0, 100))
    saves = [(0, 100), (0, 200), (1, 20), (1, 30), (2, 10)]
    assert [state.is_progress(save) for save in saves] == [False, False, False, True, True]


def test_a_save_that_bad_numbers_undid_is_progress_only_once():
    run = Run()
    for _ in range(10):
        decision = run.answer(failure("nonfinite", step=16), saved(15))
        if isinstance(decision, Stop):
            break
        run.state = run.state.after_save(run.policy, (0, 20))
    assert isinstance(decision, Stop)


def test_a_later_stage_need_not_reach_the_steps_of_the_one_before():
    run = Run()
    run.answer(failure("crash", step=900), saved(800))
    run.state = run.state.after_save(run.policy, (0, 1000)).in_next_stage()
    run.answer(failure("nonfinite", step=25), saved(20))
    assert run.state.is_progress((0, 30))
