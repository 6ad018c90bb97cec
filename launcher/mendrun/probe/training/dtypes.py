"""Sees which precision is really in use: in the weights, under autocast and in the graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .. import capabilities as can
from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..protocol import Dtypes, LabelsMasked

NAMES = {"torch.float16": "fp16", "torch.bfloat16": "bf16", "torch.float32": "fp32"}
MOST_NODES = 20_000


class DtypeObserver:
    """Watches until the first update, and reports masked labels after that too."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.autocast: set[str] = set()
        self.graph: set[str] = set()
        self.hidden_scale = False
        self.undo = [probe.patcher.wrap(table.NEW_AUTOCAST, after=self.note_autocast)]
        probe.patcher.use(table.NEW_PARAMETERS, self.watch_parameters)
        probe.events.backward.listen(self.look_at_graph)
        probe.events.nonfinite_loss.listen(self.look_for_masked_labels)
        probe.events.first_update.listen(self.finish)
        probe.events.describe.listen(self.describe)

    def watch_parameters(self, register: Callable[..., Any]) -> None:
        self.undo.append(register(self.probe.hooks.guard(self.note_module)).remove)

    def note_module(self, module: Any, *_: Any) -> None:
        self.modules[id(module)] = module

    def note_autocast(self, call: Call, _: None) -> None:
        if call.args[0]._enabled:
            self.autocast |= names([call.args[0].fast_dtype])

    def look_at_graph(self, loss: Any, scaled: bool) -> None:
        if self.graph:
            return
        for node in graph_nodes(loss, MOST_NODES):
            self.graph |= names([m.dtype for m in getattr(node, "_input_metadata", ())])
        # A scaler that the probe does not know makes the losses of different steps incomparable.
        multiplied = type(loss.grad_fn).__name__ == "MulBackward0"
        self.hidden_scale = multiplied and not scaled and "fp16" in self.graph

    def look_for_masked_labels(self, loss: Any) -> None:
        for node in graph_nodes(loss, 50):
            if type(node).__name__.startswith("NllLoss"):
                # The binding gives the signed index back as an unsigned number.
                ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
                if bool((node._saved_target == ignored).all()):
                    self.probe.link.send(LabelsMasked(self.probe.step + 1, ignored))
                return

    def describe(self, setup: dict[str, Any]) -> None:
        if self.probe.updates or not self.probe.patcher.is_on(can.DTYPES):
            return
        weights = [p for m in list(self.modules.values()) for p in m._parameters.values()]
        weights = [p for p in weights if p is not None and not p.is_meta]
        setup["dtypes"] = Dtypes(
            weights=tuple(sorted(names([p.dtype for p in weights if p.requires_grad]))),
            frozen=tuple(sorted(names([p.dtype for p in weights if not p.requires_grad]))),
            autocast=tuple(sorted(self.autocast)),
            graph=tuple(sorted(self.graph)),
            hidden_scale=self.hidden_scale,
        )

    def finish(self) -> None:
        self.probe.events.backward.remove(self.look_at_graph)
        for undo in self.undo:
            undo()


def names(dtypes: list[Any]) -> set[str]:
    return {NAMES[str(dtype)] for dtype in set(dtypes) if str(dtype) in NAMES}


def graph_nodes(tensor: Any, most: int) -> Iterator[Any]:
    """Walks the autograd graph behind a tensor, nearest first."""
    queue = [tensor.grad_fn] if tensor.grad_fn is not None else []
    seen = set(queue)
    for node in queue:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen and len(seen) < most:
                seen.add(earlier)
                queue.append(earlier)
