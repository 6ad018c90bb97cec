"""The form of a failure signature. docs/reference/policy-language.md explains each field."""

from pydantic import Field, PositiveInt

from mendrun.causes import DEFAULT_WEIGHT, Cause, Role
from mendrun.policy.fields import Condition, OneOrMany, Pattern, Section, Text


class Signature(Section):
    """A pattern that gives a line of a log a cause."""

    pattern: OneOrMany[Pattern] = Field(min_length=1)
    cause: Cause
    explanation: Text = ""
    cure: Text = ""
    details: OneOrMany[Text] = []
    role: Role = "origin"
    weight: int = DEFAULT_WEIGHT
    fatal: bool = True
    unless: Pattern | None = None
    source: Condition[Pattern | None] = None
    under: Condition[Pattern | None] = None
    given: Condition[Text | None] = None
    exceeds: dict[Text, list[Text]] = {}
    repeats: PositiveInt = 1
    until: Pattern | None = None
    lasts: PositiveInt | None = None
