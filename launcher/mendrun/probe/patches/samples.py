"""Works out which of a data set's indices a step has trained on, for a step that is skipped."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call

_RECENT_BATCHES = 1024
_MOST_NAMED = 256


class _IndexPass:
    """One pass over a data loader."""

    def __init__(self) -> None:
        self.ordered: deque[Any] = deque()  # from the sampler, and still with the workers
        self.given: deque[Any] = deque(maxlen=_RECENT_BATCHES)
        self.total = self.in_step = self.steps = 0


class Samples:
    """Follows the indices that each DataLoader takes from its sampler."""

    def __init__(self, probe: Probe) -> None:
        self._passes: weakref.WeakKeyDictionary[Any, _IndexPass] = weakref.WeakKeyDictionary()
        self._latest: _IndexPass | None = None  # the one that gave the last batch
        probe.patcher.wrap(
            table.RESET_PASS, before=lambda call: self._passes.pop(call.args[0], None)
        )
        probe.patcher.wrap(table.NEXT_INDICES, after=self._ordered)
        probe.events.batch_loaded.listen(self._given)

    def _ordered(self, call: Call, indices: Any) -> None:
        self._passes.setdefault(call.args[0], _IndexPass()).ordered.append(indices)

    def _given(self, iterator: Any, _: Any) -> None:
        self._latest = each = self._passes.get(iterator)
        if each is not None and each.ordered:
            indices = each.ordered.popleft()
            each.given.append(indices if getattr(iterator, "_in_order", True) else None)
            each.total = each.total + 1
            each.in_step = each.in_step + 1

    def end_step(self) -> None:
        if self._latest is not None:
            self._latest.steps = self._latest.steps + 1
            self._latest.in_step = 0

    def of_step(self) -> tuple[str, ...]:
        """Returns the step's indices, or none if a loop reads too far ahead to tell.

        On a pass's first step that does not show, so the next step's may be among them.
        """
        each = self._latest
        if each is None:
            return ()
        per_step, ahead = divmod(each.total, each.steps + 1)
        if not per_step or ahead > 1 or each.in_step not in (per_step, per_step - 1):
            return ()
        batches = list(each.given)[-per_step - ahead :][:per_step]
        indices = [index for b in batches for index in (b if isinstance(b, list) else [b])]
        is_plain = all(isinstance(index, (int, str)) for index in indices)
        return tuple(map(str, indices[:_MOST_NAMED])) if is_plain else ()
