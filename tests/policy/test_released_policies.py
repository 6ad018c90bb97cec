"""Policy files that version 0.1.0 accepted still mean what they meant.

Beside each is what that version's `mendrun policies` printed for the file's own keys and rules.
Neither is ever edited.
"""

from pathlib import Path

import pytest
import yaml

from mendrun.cli.main import main

FIXTURES = Path(__file__).parents[1] / "fixtures/policies"
RETIRED = {"pointers"}  # a file that has one still opens


def assert_same(written, then, now):
    """Compares only what the file wrote, since the built-in policy under it may grow."""
    for key, value in written.items():
        if isinstance(value, dict) and key in then and key not in ("when", "rules"):
            assert_same(value, then[key], now[key])
        elif key == "rules":
            assert [name for name in now[key] if name in value] == list(then[key])
            assert_same(value, then[key], now[key])
        elif key in RETIRED:
            assert key not in now
        elif value is not None:
            assert now.get(key) == then.get(key), key


@pytest.mark.parametrize(
    "name", ["settings.yaml", "rules.yaml", "programs.yaml", "windows.json", "rescue.yaml"]
)
def test_a_released_policy_means_the_same(name, capsys, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    monkeypatch.delenv("MENDRUN_POLICY", raising=False)
    assert main(["policies", "--mend-policy", name]) == 0
    now = yaml.safe_load(capsys.readouterr().out)
    then = yaml.safe_load(Path(name).with_suffix(".listed").read_bytes())
    written = yaml.safe_load(Path(name).read_bytes().replace(b"\t", b" "))
    own = {key for key in written if written[key] is not None and not key.startswith("x-")}
    assert then.keys() == own - {"version"}
    assert_same(written, then, now)
