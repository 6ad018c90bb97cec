"""mendrun's wrong guesses about a script's arguments are undone, at no cost to the budget."""

import pytest

from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.recovery.blame import with_own_blame
from mendrun.recovery.types import ResumeOptions, Stop
from recovery.failures import Run, failure
from remedies.specimens import job, point


def rejected(flag):
    text = f"train.py: error: unrecognized arguments: {flag}"
    return failure("user_error", "bad_argument", step=20, text=text, trained=False)


def values(edits):
    return {edit.key[0]: edit.value for edit in edits}


def test_a_rejected_edit_is_reverted_and_the_in_process_remedy_stays():
    run = Run()
    run.answer(failure("nonfinite"))
    decision = run.answer(rejected("--precision"))
    assert (decision.choice, decision.state.history.restarts) == (None, 1)
    assert decision.job.changes == ("reverted --precision",) and decision.job.resume.edits
    assert (decision.job.remedies.edits, decision.job.remedies.live.precision[1]) == ((), "bf16")


def test_an_edit_goes_back_to_the_last_value_that_the_script_took():
    run = Run()
    accepted = run.answer(failure("gpu_oom")).job.remedies
    run.answer(failure("gpu_oom"))
    reverted = run.answer(rejected("--batch_size")).job.remedies
    assert values(reverted.edits) == {"--batch_size": 4, "--grad_accum": 2}
    assert reverted.micro_batch == accepted.micro_batch


def test_a_rejected_resume_setting_is_dropped_and_the_remedy_stays():
    run = Run()
    remedies = run.answer(failure("nonfinite")).job.remedies
    mended = run.answer(rejected("--resume")).job
    assert (mended.resume.edits, mended.resume.told, mended.remedies) == ((), False, remedies)


def test_the_users_own_bad_argument_stops_the_run():
    assert Run().answer(rejected("--stpes")).code == 93


def test_an_argument_error_after_training_is_not_mendruns():
    run = Run()
    run.answer(failure("nonfinite"))
    assert isinstance(run.answer(failure("user_error", "bad_argument")), Stop)


@pytest.mark.parametrize(
    "result",
    [
        failure("user_error", "not_resumed", step=20, trained=False),
        failure("user_error", text="NotADirectoryError: /out/ckpt_20.pt", step=20, trained=False),
    ],
)
def test_each_form_of_the_resume_path_is_tried_once(result):
    run = Run()
    run.answer(failure("crash"))
    decision = run.answer(result)
    assert (values(decision.job.resume.edits), decision.choice) == ({"--resume": "/out"}, None)
    assert isinstance(run.answer(result), Stop)


def test_an_unrelated_error_is_not_blamed_on_the_path():
    run = Run()
    run.answer(failure("crash"))
    assert isinstance(run.answer(failure("user_error", step=20, trained=False)), Stop)


def test_another_form_that_cannot_be_written_ends_the_run_cleanly():
    run = Run(job=job("t.py", {"--resume": None}))
    run.answer(failure("crash"))
    ignored = failure("user_error", "not_resumed", step=20, trained=False)
    assert isinstance(run.answer(ignored, ResumeOptions(point(ambiguous=True))), Stop)


@pytest.mark.parametrize("trained", [False, True])
def test_an_error_about_the_resume_point_is_not_called_the_user_s_mistake(trained):
    resumed = Run().answer(failure("crash")).job
    line = f"ValueError: no index in {resumed.resume.path}"
    raised = Diagnosis("user_error", "It raised.", "Fix the mistake.", (line,))
    cure = with_own_blame(raised, resumed, trained).cure
    assert cure.startswith("Fix the mistake" if trained else "mendrun told the job to resume")
