"""What earlier releases have stored still opens. Other tests go on with their frozen runs."""

import json
from pathlib import Path

import pytest
import yaml

from mendrun.errors import UsageError
from mendrun.migrations import make_private, migrate_policy, migrate_state
from mendrun.policy.load import load_policy

FIXTURES = Path(__file__).parent / "fixtures"


def state_of(run):
    return json.loads((FIXTURES / "runs" / run / "run/state.json").read_text())


@pytest.mark.parametrize("run", ["terminated", "killed"])
def test_the_first_release_s_weights_become_fingerprints(run):
    old = state_of(run)
    new = state_of(run)
    migrate_state(new)
    assert any(save["samples"] for save in old["saves"])
    for before, after in zip(old["saves"], new["saves"], strict=True):
        found = {rank: each[0]["leading"] for rank, each in after.get("fingerprints", {}).items()}
        assert found == before["samples"] and "samples" not in after


@pytest.mark.parametrize("run", ["with_ledger", "rescued"])
def test_a_state_with_a_ledger_needs_no_change(run):
    state = state_of(run)
    migrate_state(state)
    assert state == state_of(run)


def test_a_stored_policy_loses_only_its_retired_setting():
    path = FIXTURES / "policies/programs.yaml"
    expected = yaml.safe_load(path.read_text())
    del expected["spellings"]["pointers"]
    policy = yaml.safe_load(path.read_text())
    migrate_policy(policy)
    assert policy == expected


def test_a_profile_with_the_retired_setting_opens(tmp_path):
    text = "programs: {mine: {match: mine, spellings: {pointers: [newest], output: [results]}}}"
    (tmp_path / "old.yaml").write_text(text)
    assert load_policy([tmp_path / "old.yaml"]).programs["mine"].spellings.output == ["results"]


@pytest.mark.parametrize("text", ["programs: [a]", "programs: {a: b}", "spellings: pointers"])
def test_a_malformed_policy_is_left_to_validation(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"bad\.yaml:1"):
        load_policy([tmp_path / "bad.yaml"])


def test_the_retired_setting_is_unknown_on_the_command_line():
    with pytest.raises(UsageError, match="unknown key"):
        load_policy(settings=["spellings.pointers=[newest]"])


def test_an_old_record_is_closed_to_other_users(tmp_path):
    (tmp_path / "attempt-1").mkdir(0o755)
    (tmp_path / "state.json").touch(0o644)
    paths = [tmp_path / "attempt-1", tmp_path / "state.json"]
    make_private([tmp_path / "missing", *paths])
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o600]
