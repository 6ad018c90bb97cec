"""A dropped update is confirmed only if it is known to be dropped for the whole model."""

import pytest

from mendrun.probe.protocol import Peers, SkippedUpdate
from monitor.history import training

DROP = SkippedUpdate(0, 31, is_nonfinite=True)


@pytest.mark.parametrize(
    "messages", [[Peers(), DROP], [Peers(is_stage=True), SkippedUpdate(0, 31, False)]]
)
def test_a_whole_drop_or_a_named_step_is_confirmed(messages):
    run, worker = training()
    run.say(worker, *messages)
    assert "changed no weight" in run.confirmed[0] and not run.warnings


@pytest.mark.parametrize(("is_stage", "is_partial"), [(True, False), (False, True)])
def test_a_drop_of_one_part_is_a_warning(is_stage, is_partial):
    run, worker = training()
    run.say(worker, Peers(is_stage=is_stage), *[DROP._replace(is_partial=is_partial)] * 2)
    assert not run.confirmed and run.warnings.count("may have been updated") == 1
