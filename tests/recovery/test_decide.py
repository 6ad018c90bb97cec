"""The answer to one failure, and to the same one again."""

import signal
from dataclasses import replace

import pytest

from mendrun.policy.ladders import Choice
from mendrun.recovery.decide import failed_step, failure_name
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Restart, ResumeOptions
from mendrun.remedies.types import Machine
from recovery.failures import JOB, Run, failure
from remedies.specimens import job

MINE = "rules.mine={when: {log: stale shard}, try: [{wait: 5s}, {stop: It is still stale.}]}"


def test_an_overflow_gets_bf16_then_an_investigation_then_a_stop():
    run, nan = Run(), failure("nonfinite", step=45, first_bad_step=25)
    first, second, third = (run.answer(nan) for _ in range(3))
    assert first.job.changes == ("--precision fp16 -> bf16",)
    assert first.reason == "rule fp16-overflow, for nonfinite" and first.state.numbers_failed
    assert (first.job.resume.path, first.job.resume.told) == ("/out/ckpt_20.pt", True)
    assert second.job.investigation.steps == (22, 55)
    assert second.job.remedies == first.job.with_live(drops_nonfinite=True).remedies
    assert (third.outcome, third.code) == ("stopped", 93)
    assert third.explanation == "It failed.\nPrecision is not the cause.\nCure: Mend it."


def test_without_bf16_it_gets_fp32():
    decision = Run(machine=Machine(bf16=False)).answer(failure("nonfinite"))
    assert decision.job.remedies.precision == "fp32"


def test_a_climb_after_an_overflow_goes_on_up_the_same_ladder():
    run = Run()
    run.answer(failure("nonfinite"))
    assert run.answer(failure("diverged")).choice == Choice("fp16-overflow", 3)


def test_a_rung_that_does_not_fit_is_passed_over_with_a_note():
    stop = Run(job=job("t.py --batch_size 1 --grad_accum 8")).answer(failure("gpu_oom"))
    (note,) = stop.notes
    assert note.rule == "gpu-oom" and "already 1" in note.text and note.text in stop.explanation


def test_a_rung_may_wait_or_clear_a_lock():
    assert Run().answer(failure("remote_service")).wait == 10
    assert Run().answer(failure("hang", "stale_lock")).clear_lock


def test_a_crash_is_retried_again_only_at_another_step():
    run = Run()
    decisions = [run.answer(failure("crash", step=step)) for step in (25, 27, 27)]
    assert [isinstance(decision, Restart) for decision in decisions] == [True, True, False]


@pytest.mark.parametrize(("status", "code"), [(3, 3), (-9, 137), (0, 1), (None, 1)])
def test_an_unknown_failure_keeps_the_jobs_own_exit_code(status, code):
    run, unknown = Run(), failure("unknown", exit_status=status)
    run.answer(unknown)
    assert run.answer(unknown).code == code


def test_a_faulty_gpu_asks_for_other_nodes():
    stop = Run().answer(failure("gpu_hardware", faulty_nodes=("n1",)))
    assert (stop.code, stop.faulty_nodes) == (75, ("n1",))


def test_a_signal_beats_the_failure_that_it_causes():
    stop = Run().answer(failure("crash", signal=signal.SIGTERM))
    assert (stop.outcome, stop.code) == ("interrupted", 143)


def test_the_end_of_an_investigation_is_a_free_restart():
    decision = Run("restarts.max=0").answer(AttemptResult(relaunch=True))
    assert (decision.choice, decision.state, decision.job.resume.step) == (None, RunState(), 20)


def test_only_a_failure_of_the_numbers_is_dated_from_its_first_bad_step():
    assert failed_step(failure("nonfinite", step=45, first_bad_step=25)) == 25
    assert failed_step(failure("crash", step=45, first_bad_step=25)) == 46


def test_the_drill_is_free_and_happens_once():
    run = Run("restarts.max=0", drill=True)
    decision = run.answer(failure("crash", drilled=True))
    assert (decision.reason, decision.choice) == ("the drill", None)
    assert decision.job.resume.drill and not decision.state.drill
    assert run.answer(failure("crash")).code == 94


def test_a_real_failure_before_the_drill_leaves_it_to_be_done():
    decision = Run(drill=True).answer(failure("crash"))
    assert decision.state.drill and decision.choice and not decision.job.resume.drill


def test_a_drill_with_no_checkpoint_starts_again():
    assert Run(drill=True).answer(failure("crash", drilled=True), ResumeOptions()).job == JOB


@pytest.mark.parametrize(
    ("cause", "patterns", "name"),
    [
        ("unknown", {"stale shard"}, "mine"),
        ("unknown", set(), "unknown"),
        ("crash", {"stale shard"}, "crash"),
    ],
)
def test_a_users_log_rule_names_a_failure_that_nothing_else_knows(cause, patterns, name):
    assert failure_name(Run(MINE).policy, failure(cause).diagnosis, frozenset(patterns)) == name


def test_that_rule_answers_it_too():
    run, stale = Run(MINE), replace(failure("unknown"), patterns=frozenset({"stale shard"}))
    assert run.answer(stale).reason == "rule mine"
    assert "It is still stale." in run.answer(stale).explanation
