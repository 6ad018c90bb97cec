from dataclasses import fields
from typing import get_args

import pytest

from mendrun.causes import Cause
from mendrun.diagnosis.catalogue import POLICIES, Catalogue, built_in, read_yaml
from mendrun.diagnosis.matcher import Matcher
from mendrun.errors import UsageError
from mendrun.policy.signatures import Signature

OOM = "RuntimeError: CUDA error: out of memory\n"


def with_signature(name="mine", **settings):
    return Catalogue.load({name: Signature(**settings)})


def test_built_in_signatures_are_what_a_user_could_write(catalogue):
    for name, settings in built_in("signatures").items():
        signature = Signature.model_validate(settings)
        checked = Matcher.of(name, dict(signature), built_in=True)
        assert checked == catalogue.matchers[name]
    assert {each.name for each in fields(Matcher)} == {*Signature.model_fields, "name", "built_in"}


def test_no_two_files_use_one_name(catalogue):
    files = (POLICIES / "signatures").glob("*.yaml")
    assert sum(len(read_yaml(f).get("signatures", {})) for f in files) == len(catalogue.matchers)


def test_every_cause_is_described(catalogue):
    assert catalogue.causes.keys() == set(get_args(Cause))
    for cause, entry in catalogue.causes.items():
        assert entry.keys() == {"symptom", "explanation", "action", "cure"}
        assert catalogue.describe(cause).cure == entry["cure"]


def test_a_users_signature_wins_and_quotes_its_groups(diagnose):
    catalogue = with_signature(
        pattern=r"^shard (?P<shard>\d+) timed out",
        cause="network",
        explanation="Shard {shard} is slow {not a group}.",
        cure="Use the mirror.",
    )
    diagnosis = diagnose(OOM + "[rank2]: shard 7 timed out", catalogue=catalogue)
    assert (diagnosis.cause, diagnosis.cure, diagnosis.rank) == ("network", "Use the mirror.", 2)
    assert diagnosis.explanation.startswith("Shard 7 is slow {not a group}.")


def test_a_users_signature_can_be_survived(diagnose):
    catalogue = with_signature(pattern="shard timed out", cause="network")
    assert diagnose("shard timed out\nstep 1 loss 2\nstep 2 loss 1\n", catalogue=catalogue) is None


def test_a_users_echo_yields_to_a_cause(diagnose):
    catalogue = with_signature(pattern="peer gone", cause="network", role="echo")
    assert diagnose("peer gone\n", catalogue=catalogue).echo
    assert diagnose("peer gone\n" + OOM, catalogue=catalogue).cause == "gpu_oom"


def test_a_users_streak(diagnose):
    catalogue = with_signature(pattern="reward 0$", cause="diverged", repeats=3, until="reward 1")
    assert diagnose("reward 0\n" * 3, catalogue=catalogue).cause == "diverged"
    assert diagnose("reward 0\nreward 0\nreward 1\nreward 0\n", catalogue=catalogue) is None


def test_the_same_name_replaces_a_built_in_signature(diagnose):
    log = "free(): double free detected in tcache 2"
    catalogue = with_signature("heap-corruption", pattern="something else", cause="crash")
    assert diagnose(log).cause == "crash"
    assert diagnose(log, catalogue=catalogue) is None


def test_a_bad_pattern_is_refused_at_once():
    with pytest.raises(UsageError, match=r"'shard \(' is not valid"):
        Catalogue.load(patterns=["shard ("])


@pytest.mark.parametrize("pattern", ["^gone|^shard lost", "[x|^]hard|^shard lost", "shard [|^]"])
def test_each_alternative_can_be_anchored_after_a_prefix(diagnose, pattern):
    catalogue = with_signature(pattern=pattern, cause="network")
    assert diagnose("[rank2]: shard lost, shard ^\n", catalogue=catalogue).cause == "network"
