"""Tokenizers: which side they pad, and changing it."""

from __future__ import annotations

import weakref
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call


class Padding:
    """Hooks the tokenizers of transformers."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.tokenizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.assigned: set[str] = set()  # sides that the script itself asked for
        self.used: set[str] = set()
        wrap = probe.patcher.wrap
        wrap(table.NEW_TOKENIZER, after=self.made)
        wrap(table.SET_ON_TOKENIZER, before=self.assigning)
        for row in table.TOKENIZE:
            wrap(row, before=self.calling)
        probe.events.describe.listen(self.describe)
        probe.events.token_wanted.listen(self.name_token)
        probe.events.tokenizers_wanted.listen(lambda found: found.extend(self.tokenizers.values()))

    def wanted(self, side: str) -> str:
        """Returns the side to pad on.

        A job that flips sides while it trains knows what it is doing.
        """
        new = self.probe.orders.padding_side
        if not new or new == side or self.probe.updates or len(self.assigned) > 1:
            return side
        self.probe.changed("tokenizer padding_side", side, new)
        return str(new)

    def made(self, call: Call, _: None) -> None:
        tokenizer = call.args[0]
        self.tokenizers[id(tokenizer)] = tokenizer
        vars(tokenizer)["padding_side"] = self.wanted(tokenizer.padding_side)

    def assigning(self, call: Call) -> None:
        tokenizer, name, value = call.args
        if name == "padding_side" and id(tokenizer) in self.tokenizers:
            self.assigned.add(value)
            call.args = (tokenizer, name, self.wanted(value))

    def calling(self, call: Call) -> None:
        side = call.kwargs.get("padding_side")
        if side:
            new = self.probe.orders.padding_side if len(self.assigned) < 2 else None
            call.kwargs["padding_side"] = (
                self.wanted(side) if not self.probe.updates else new or side
            )
            self.used.add(call.kwargs["padding_side"])

    def describe(self, setup: dict[str, Any]) -> None:
        sides = self.used or {t.padding_side for t in list(self.tokenizers.values())}
        setup.update(padding_sides=tuple(sorted(sides)), flips_padding=len(self.assigned) > 1)

    def name_token(self, index: int, tokens: list[tuple[str, int]]) -> None:
        for tokenizer in list(self.tokenizers.values()):
            if 0 <= index < len(tokenizer):
                tokens.append((tokenizer.convert_ids_to_tokens(index), len(tokenizer)))
