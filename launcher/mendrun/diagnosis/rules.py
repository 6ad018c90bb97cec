"""Which of a policy's `log` rules a saved log meets."""

from collections.abc import Mapping
from typing import NamedTuple

from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.policy.ladders import Facts, same_failure
from mendrun.policy.schema import Rule, When


class RuleMatch(NamedTuple):
    """A rule, and the first line that its pattern matched."""

    name: str
    line: str


def patterns_of(rules: Mapping[str, Rule]) -> list[str]:
    return [when.log for rule in rules.values() for when in _conditions(rule) if when.log]


def matching_rule(
    rules: Mapping[str, Rule], diagnosis: Diagnosis | None, matched: Mapping[str, str]
) -> RuleMatch | None:
    """The first rule with a pattern in `matched`, whose cause and details fit too.

    Conditions on the precision and the GPUs are taken to hold, since a log does not show them.
    """
    found = diagnosis or Diagnosis("unknown", "")
    facts = Facts(cause=found.cause, details=found.details, patterns=frozenset(matched))
    for name, rule in rules.items():
        for when in _conditions(rule):
            if when.log and same_failure(when, facts) and same_failure(rule.when, facts):
                return RuleMatch(name, matched[when.log])
    return None


def _conditions(rule: Rule) -> list[When]:
    own = (rule.when, *(rung.condition for rung in rule.ladder))
    return [when for when in own if when and rule.enabled]
