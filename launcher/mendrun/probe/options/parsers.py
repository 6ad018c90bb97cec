"""Reports the options that the script accepts: their kinds, defaults and choices."""

from __future__ import annotations

import os
import sys
from typing import Any, Literal

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..protocol import ArgumentsRejected, ParserOption, ParserOptions


class Parsers:
    """Hooks argparse, click and the parser of transformers."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        wrap = probe.patcher.wrap
        wrap(table.PARSE_ARGUMENTS, before=self.parsing)
        wrap(table.REJECT_ARGUMENTS, before=self.rejecting)
        wrap(table.CLICK_PARSE, before=self.parsing_click)
        wrap(table.PARSE_CONFIG, before=lambda call: self.report(call.args[0], in_config=True))

    def parsing_click(self, call: Call) -> None:
        options = [each for each in call.args[0].params if each.param_type_name == "option"]
        self.probe.report_options(ParserOptions(tuple(map(describe_click, options))))

    def parsing(self, call: Call) -> None:
        args = call.get("args")
        # Libraries also parse lists of their own, which say nothing about the command line.
        if args is None or (set(args) & set(sys.argv[1:])) or list(args) == sys.argv[1:]:
            self.report(call.args[0], in_config=False)

    def rejecting(self, call: Call) -> None:
        text = f"{call.args[0].prog}: error: {call.get('message')}"
        self.probe.link.send(ArgumentsRejected(text))

    def report(self, parser: Any, in_config: bool) -> None:
        options = [describe(action) for action in parser._actions if action.option_strings]
        self.probe.report_options(ParserOptions(tuple(options), in_config))


def describe(action: Any) -> ParserOption:
    kind: Literal["value", "switch", "boolean", "truthy"] = "value"
    if action.nargs == 0:
        kind = "switch"
    elif action.type is bool:
        kind = "truthy"  # any word but the empty one turns it on
    elif isinstance(action.default, bool) or action.const is True:
        kind = "boolean"
    choices = action.choices if isinstance(action.choices, (list, tuple, set, dict)) else ()
    words = tuple(str(plain(choice)) for choice in choices)[:100]
    return ParserOption(tuple(action.option_strings), kind, plain(action.default), words)


def describe_click(option: Any) -> ParserOption:
    is_unset = type(option.default).__name__ == "Sentinel"
    return ParserOption(
        (*option.opts, *option.secondary_opts),
        "switch" if option.is_flag else "value",
        None if is_unset else plain(option.default),
        tuple(str(plain(choice)) for choice in getattr(option.type, "choices", ())),
    )


def plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, os.PathLike) or type(value).__name__ == "dtype":
        return str(value)
    return plain(value.value) if hasattr(type(value), "__members__") else None
