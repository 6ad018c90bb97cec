from dataclasses import replace
from typing import get_args

import pytest

from mendrun.causes import Cause
from mendrun.policy.ladders import Choice, Facts, History, decide, log_patterns
from mendrun.policy.load import load_policy

OVERFLOW = Facts(cause="nonfinite", precision="fp16")
IN_BF16 = replace(OVERFLOW, precision="bf16")
CRASH = Facts(cause="crash")


class Run:
    """Takes the first rung on offer each time, as the supervisor does when it can be applied."""

    def __init__(self, files):
        self.policy, self.history = load_policy(files), History()

    def fail(self, facts):
        choice = next(decide(self.policy, facts, self.history), None)
        if choice is None:
            return None
        self.history = self.history.after(choice)
        rung = choice.rung(self.policy).model_dump(exclude_defaults=True)
        rung.pop("condition", None)
        return choice.rule, "stop" if "stop" in rung else rung

    def progress(self):
        self.history = self.history.after_progress(self.policy)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def with_layers(*layers):
        files = [tmp_path / f"{number}.yaml" for number in range(len(layers))]
        for file, rules in zip(files, layers, strict=True):
            file.write_text(f"rules: {{{rules}}}")
        return Run(files)

    return with_layers


def test_the_ladder_follows_the_cause_although_its_first_rung_changed_the_precision(run):
    job = run()
    assert job.fail(OVERFLOW) == ("fp16-overflow", {"precision": "bf16"})
    assert job.fail(IN_BF16) == (
        "fp16-overflow",
        {"investigate": "nonfinite", "skip_steps": "auto"},
    )
    assert job.fail(IN_BF16) == ("fp16-overflow", "stop")


def test_when_is_tested_on_entry(run):
    assert run().fail(IN_BF16)[0] == "nonfinite"


def test_a_rung_whose_if_fails_is_skipped_for_free(run):
    job = run()
    assert job.fail(replace(OVERFLOW, bf16=False)) == ("fp16-overflow", {"precision": "fp32"})
    assert job.history.restarts == 1


def test_later_rungs_are_on_offer_for_when_one_cannot_be_applied(run):
    offered = decide(run().policy, Facts(cause="gpu_oom"), History())
    assert list(offered) == [Choice("gpu-oom", 1), Choice("gpu-oom", 2)]


def test_later_layers_are_tried_first_and_the_first_match_wins(run):
    def rule(name):
        return f"{name}: {{when: {{cause: crash}}, try: [{{wait: 1s}}]}}"

    assert run(rule("early"), f"{rule('first')}, {rule('second')}").fail(CRASH)[0] == "first"


def test_an_override_replaces_try_whole(run):
    job = run("fp16-overflow: {try: [{precision: fp32}]}")
    assert job.fail(OVERFLOW) == ("fp16-overflow", {"precision": "fp32"})
    assert job.fail(OVERFLOW) is None


def test_an_override_replaces_when_whole(run):
    job = run("fp16-overflow: {when: {cause: crash}}")
    assert job.fail(CRASH)[0] == "fp16-overflow"
    assert job.fail(OVERFLOW)[0] == "nonfinite"


def test_a_disabled_rule_yields_to_the_next(run):
    assert run("fp16-overflow: {enabled: false}").fail(OVERFLOW)[0] == "nonfinite"


def test_launch_rules_are_off_until_enabled_and_answer_no_failure(run):
    launch = Facts(at="launch", precision="fp16")
    assert run().fail(launch) is None
    job = run("prefer-bf16: {enabled: true}")
    assert job.fail(replace(launch, bf16=False)) is None
    assert job.fail(launch) == ("prefer-bf16", {"precision": "bf16"})
    assert job.fail(OVERFLOW)[0] == "fp16-overflow"


def test_a_users_own_failure_is_known_by_its_log_and_taken_literally(run):
    job = run("flaky: {when: {log: 'shard \\d+'}, try: [{env: {A: off, B: 010, C: null}}]}")
    assert log_patterns(job.policy) == [r"shard \d+"]
    assert job.fail(Facts(cause="unknown"))[0] == "unknown"
    matched = Facts(cause="unknown", patterns=frozenset({r"shard \d+"}))
    assert job.fail(matched) == ("flaky", {"env": {"A": "off", "B": "010", "C": None}})


def test_a_running_rule_answers_only_a_running_job(run):
    job = run("watch: {when: {at: running, log: stall}, try: [{restart: true}]}")
    facts = Facts(cause="unknown", patterns=frozenset({"stall"}))
    assert job.fail(facts)[0] == "unknown"
    assert job.fail(replace(facts, at="running"))[0] == "watch"


def test_progress_refills_the_budget_and_allows_plain_restarts_again(run):
    job = run()
    assert job.fail(CRASH)[1] == {"restart": True}
    job.progress()
    assert job.history.restarts == 0
    assert [job.fail(CRASH)[1] for _ in range(2)] == [{"restart": True}, "stop"]


def test_a_remedy_stays_on_through_progress_and_an_investigation_does_not(run):
    job = run()
    job.fail(OVERFLOW)
    investigation = job.fail(IN_BF16)
    job.progress()
    assert job.fail(IN_BF16) == investigation


def test_a_spent_ladder_gets_one_plain_restart_for_each_progress(run):
    job = run("mine: {when: {cause: crash}, try: [{env: {A: b}}]}")
    job.fail(CRASH)
    assert job.fail(CRASH) is None
    job.progress()
    assert [job.fail(CRASH), job.fail(CRASH)] == [("mine", {"restart": True}), None]


def test_a_repeating_rung_is_offered_again(run):
    job = run()
    assert [job.fail(Facts(cause="gpu_oom"))[1]["micro_batch"] for _ in range(3)] == ["halve"] * 3


def test_each_cause_keeps_its_place_on_its_own_ladder(run):
    job = run()
    failures = (CRASH, OVERFLOW, CRASH)
    assert [job.fail(f)[1] for f in failures] == [{"restart": True}, {"precision": "bf16"}, "stop"]


def test_a_rule_that_names_no_cause_follows_only_the_one_that_it_answered(run):
    job = run("any-fp16: {when: {precision: fp16}, try: [{precision: bf16}, {stop: no}]}")
    job.fail(OVERFLOW)
    assert job.fail(replace(CRASH, precision="bf16"))[0] == "crash-or-hang"
    assert job.fail(IN_BF16) == ("any-fp16", "stop")


def test_sharper_evidence_takes_over_from_a_started_ladder(run):
    job = run()
    job.fail(OVERFLOW)
    assert job.fail(replace(IN_BF16, details={"labels_masked"})) == ("labels-masked", "stop")


def test_a_climbing_loss_continues_the_failure_before_it(run):
    job = run()
    climb = Facts(cause="diverged", details=frozenset({"climbed"}), precision="bf16")
    assert job.fail(climb) is None
    job.fail(OVERFLOW)
    assert job.fail(replace(climb, relapse_of="nonfinite")) == ("fp16-overflow", "stop")


def test_a_history_may_name_a_rule_that_the_policy_no_longer_has(run):
    job = run()
    job.history = History().after(Choice("gone", 3))
    job.progress()
    assert job.fail(CRASH)[0] == "crash-or-hang"


@pytest.mark.parametrize("cause", sorted(set(get_args(Cause)) - {"diverged", "slow_rank"}))
def test_every_built_in_ladder_ends_and_leaves_the_learning_rate_alone(run, cause):
    facts = Facts(cause=cause, details=frozenset({"needs_left"}))
    policy = run().policy
    rungs = [choice.rung(policy) for choice in decide(policy, facts, History())]
    assert rungs[-1].stop or rungs[-1].leave
    assert not any(rung.scale_lr for rung in rungs)
