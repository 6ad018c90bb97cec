import json

import pytest

import differential_soak
from soak import JOB_HABITS, STRANGERS, Style, soak


@pytest.mark.trains
@pytest.mark.long
def test_a_short_soak(tmp_path):
    style = Style("numbered", "option", (*JOB_HABITS, *STRANGERS))
    faults = soak(tmp_path, seed=2, count=5, style=style)
    assert len({fault["kind"] for fault in faults}) >= 3


@pytest.mark.trains
@pytest.mark.long
@pytest.mark.parametrize("seed", [12, 13, 20, 22, 23, 80, 126])  # each loop and kind of fault
def test_a_seed_of_the_differential_soak(tmp_path, warm_processes, seed):
    outcome = differential_soak.soak(tmp_path, warm_processes, seed)
    assert outcome.kind != differential_soak.WRONG, str(outcome)


@pytest.mark.parametrize(
    ("status", "weights", "exact", "said", "kind"),
    [
        (0, "right", True, "", "same bits, exact true"),
        (0, "other", False, "The data comes in another order.", "told"),
        (0, "other", False, "", "WRONG"),
        (0, "other", None, "The data comes in another order.", "WRONG"),
        (0, "other", True, "", "WRONG"),
        (0, None, False, "The data comes in another order.", "WRONG"),
        (93, None, False, "The schedule started again.", "stopped"),
        (93, None, None, "", "WRONG"),
    ],
)
def test_the_differential_verdict(status, weights, exact, said, kind):
    attempts = [{}, {"exact": exact}]
    summary = {"exit_code": status, "explanation": said, "warnings": [said], "attempts": attempts}
    result = weights and json.dumps([{"weights": weights}])
    expected = [json.dumps([{"weights": "right"}])]
    assert differential_soak.judge(status, summary, result, expected)[0] == kind
