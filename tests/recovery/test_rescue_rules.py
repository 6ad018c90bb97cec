"""The interval of timed saves, and the steps that `skip_steps` names."""

import pytest

from mendrun.errors import UsageError
from mendrun.policy.load import load_policy
from mendrun.rescue.schedule import SHORTEST_SECONDS, best_interval
from mendrun.text import number_ranges

HOUR = 3600


def test_the_interval_grows_with_a_save_s_cost_and_shrinks_with_failures():
    assert best_interval(50, 3 * HOUR, failures=3) == pytest.approx(600)
    assert best_interval(200, 3 * HOUR, failures=3) == pytest.approx(1200)
    assert best_interval(50, 3 * HOUR, failures=15) == pytest.approx(300)
    assert best_interval(0, 0, failures=0) == SHORTEST_SECONDS


def test_steps_are_shown_as_ranges():
    assert number_ranges([9, 3, 7, 8, 12]) == "3, 7 to 9, 12"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("rescue: {every: 30}", "with a unit"),
        ("rescue: {every: 0s}", "longer than 0"),
        ("rescue: {every: often}", "auto or a duration"),
        ("numerics: {max_skipped: -1}", "max_skipped"),
        ("rules: {a: {when: {cause: diverged}, try: [{skip_steps: 0}]}}", "a number of steps"),
        ("rules: {a: {when: {cause: diverged}, try: [{skip_steps: yes}]}}", "a number of steps"),
    ],
)
def test_a_bad_value_is_refused_with_its_line(tmp_path, text, complaint):
    (tmp_path / "mine.yaml").write_text(f"# mine\n{text}\n")
    with pytest.raises(UsageError, match=f"mine.yaml:2.*{complaint}"):
        load_policy([tmp_path / "mine.yaml"])
