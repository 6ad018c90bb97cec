"""Rules that act before a launch, and failures that are sure to come."""

import pytest

from mendrun.policy.ladders import Choice
from mendrun.recovery.launch_rules import (
    Forecast,
    decide_at_launch,
    has_launch_rule,
    with_missed_rungs,
)
from mendrun.recovery.types import Restart
from monitor.history import policy
from recovery.failures import JOB, MACHINE
from remedies.specimens import job

PREFER, NONE, FIRST = policy("rules.prefer-bf16.enabled=true"), Forecast(), Restart(JOB)


def test_the_built_in_policy_leaves_a_launch_alone():
    assert not has_launch_rule(policy(), JOB, bf16=True)
    assert decide_at_launch(policy(), FIRST, NONE, MACHINE) == FIRST


def test_a_launch_rule_acts_once_and_spends_no_budget():
    assert has_launch_rule(PREFER, JOB, bf16=True) and not has_launch_rule(PREFER, JOB, bf16=False)
    launch = decide_at_launch(PREFER, FIRST, NONE, MACHINE)
    assert launch.job.changes == ("--precision fp16 -> bf16",)
    assert (launch.state.applied, launch.state.history.restarts) == ((Choice("prefer-bf16", 0),), 0)
    assert decide_at_launch(PREFER, launch, NONE, MACHINE) == launch


def test_a_launch_rule_that_does_not_fit_only_leaves_a_note():
    unprobed = job("t.py", precision="fp16", probed=False)
    launch = decide_at_launch(PREFER, Restart(unprobed), NONE, MACHINE)
    assert launch.job == unprobed and [note.event for note in launch.notes] == ["cannot_apply"]


def test_a_forecast_failure_gets_its_remedy_before_it_happens():
    launch = decide_at_launch(policy(), FIRST, Forecast("port_in_use", "Busy."), MACHINE)
    assert launch.job.remedies.port == MACHINE.free_port


@pytest.mark.parametrize(
    ("cause", "code"), [("user_error", 2), ("disk_full", 93), ("gpu_hardware", 75)]
)
def test_a_forecast_failure_with_no_remedy_is_not_launched(cause, code):
    stop = decide_at_launch(policy(), FIRST, Forecast(cause, "It would fail."), MACHINE)
    assert (stop.code, stop.cause, stop.explanation) == (
        code,
        cause,
        "Not launched. It would fail.",
    )


@pytest.mark.parametrize("forecast", [NONE, Forecast("disk_full", "Full.")])
def test_observing_only_says_what_would_happen(forecast):
    launch = decide_at_launch(PREFER, FIRST, forecast, MACHINE, observe=True)
    assert launch.job == JOB and [note.event for note in launch.notes] == ["would_change"]


def test_a_returning_node_takes_the_remedies_that_it_missed():
    missed = [("fp16-overflow", 0), ("fp16-overflow", 3), ("other", 0), ("shared-memory", 0)]
    mended = with_missed_rungs(policy(), JOB, tuple(Choice(*each) for each in missed), MACHINE)
    assert (mended.remedies.precision, mended.investigation) == ("bf16", None)
