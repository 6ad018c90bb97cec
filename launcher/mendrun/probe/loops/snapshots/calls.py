"""Tells apart the calls of a function that holds an outermost loop, as for each seed or stage.

Their order will not do, since a relaunched script may skip those that have finished.
"""

from __future__ import annotations

import linecache
from collections.abc import Mapping
from typing import Any

from ...frames import user_frames, variables_of
from ...training.identity import plain_text

CallFacts = Mapping[str, str]
_MOST_TEXT = 2000


def current_call() -> CallFacts:
    """Gives the text of each calling line, and then each function's arguments."""
    lines = {}
    arguments = {}
    for depth, frame in enumerate(user_frames()):
        code = frame.f_code
        lines[str(depth)] = linecache.getline(code.co_filename, frame.f_lineno).strip()
        values = variables_of(frame)
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            arguments[f"{depth} {name}"] = plain_text(_settings_in(values.get(name)))[:_MOST_TEXT]
    return {**lines, **arguments}


def _settings_in(value: Any) -> Any:
    kind = type(value)
    is_config = hasattr(kind, "__dataclass_fields__") or kind.__name__.endswith("Namespace")
    return getattr(value, "__dict__", value) if is_config else value


def what_sets_apart(call: CallFacts, earlier: list[CallFacts]) -> CallFacts:
    """Takes one fact if that will do: another may be a time, or a list of losses."""
    others = {k: v for k, v in call.items() if any(each.get(k) != v for each in earlier)}
    choices = [*({key: value} for key, value in others.items()), others]
    unique = (facts for facts in choices if not any(fits(facts, each) for each in earlier))
    return next(unique, {})


def fits(facts: CallFacts, call: CallFacts) -> bool:
    return facts.items() <= call.items()
