"""A follower applies the leader's decision, by its own policy."""

import pytest

from mendrun.policy.ladders import Choice
from mendrun.recovery.types import LeaderDecision
from mendrun.remedies.types import Machine
from recovery.failures import Run, failure
from remedies.specimens import job

REJECTED = failure("user_error", "bad_argument", trained=False)


@pytest.mark.parametrize(
    "results",
    [
        [failure("nonfinite")] * 3,
        [failure("gpu_oom")] * 4,
        [failure("gpu_oom"), REJECTED, failure("hang")],
        [failure("crash", drilled=True), failure("preempted")],
    ],
)
def test_a_follower_comes_to_the_leaders_decisions(results):
    leader, follower = Run(), Run()
    for result in results:
        decision = leader.answer(result)
        assert follower.answer(result, leader=LeaderDecision.of(decision)) == decision


def test_the_leaders_decision_beats_what_the_follower_would_choose():
    leader = LeaderDecision(choice=Choice("fp16-overflow", 1))
    assert Run().answer(failure("nonfinite"), leader=leader).job.remedies.precision == "fp32"


@pytest.mark.parametrize(
    ("choice", "why"),
    [
        (Choice("other", 0), "no such remedy"),
        (Choice("gpu-oom", 9), "no such remedy"),
        (Choice("prefer-bf16", 0), "no such remedy"),
        (Choice("gpu-oom", 1), "no setting"),
    ],
)
def test_a_leaders_decision_that_does_not_fit_this_node_stops_the_run(choice, why):
    run = Run(job=job("t.py"), machine=Machine(bf16=True, name="node 1"))
    stop = run.answer(failure("gpu_oom"), leader=LeaderDecision(choice=choice))
    assert stop.code == 93 and "does not fit node 1" in stop.explanation and why in stop.explanation
