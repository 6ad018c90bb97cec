"""The work of loading, listing and deciding grows in step with the number of rules."""

import sys

from mendrun.cli import policies
from mendrun.policy.ladders import Facts, History, decide, log_patterns
from mendrun.policy.load import load_policy


def lines_run(action):
    """A measure of work that does not depend on the machine's load."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if "mendrun" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def test_four_times_the_rules_take_four_times_the_work(tmp_path, capsys):
    def work(count):
        rules, changes = tmp_path / "rules.yaml", tmp_path / "changes.yaml"
        rule = "  r{0}: {{when: {{log: e{0}}}, try: [wait: 1s]}}\n"
        rules.write_text("rules:\n" + "".join(map(rule.format, range(count))))
        change = "  r{}: {{enabled: false}}\n"
        changes.write_text("rules:\n" + "".join(map(change.format, range(0, count, 10))))

        def use():
            policies.run([rules, changes])
            policy = load_policy([rules, changes])
            facts = Facts(cause="unknown", patterns=frozenset(log_patterns(policy)[-1:]))
            assert next(decide(policy, facts, History())).rule == f"r{count - 1}"

        return lines_run(use)

    work(10)  # imports and first uses
    few, some, many = work(10), work(110), work(410)
    assert many - few < 4.2 * (some - few)
