"""Has a resumed job sum its gradients in the order in which the undisturbed one would.

After its first step, DDP lays its buckets out anew, by the order in which the gradients came. On
three ranks or more, the layout decides how a sum is rounded, and a hook such as PowerSGD's keeps
its state by bucket. So a resumed job's DDP is led through that step with no gradients, as it is
made.
"""

from __future__ import annotations

import sys
import weakref
from binascii import crc32
from typing import Any

from .. import capabilities as can
from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..protocol import BucketOrder

_READY_ORDER = "prev_iteration_grad_ready_order_indices"
_MOST_LOOKS = 10  # DDP notes the order in its first ten steps


class DdpBuckets:
    """Reports each model's order, and replays those that all ranks have been given."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._unreported: list[weakref.ref[Any]] = []
        self._looks = 0
        probe.patcher.wrap(table.DDP_MADE, after=self._made)

    def _made(self, call: Call, _: None) -> None:
        ddp = call.args[0]
        if not (self._probe.patcher.is_on(can.BUCKETS) and _is_rebuilt(ddp)):
            return
        orders = self._probe.orders
        order = orders.bucket_orders.get(_key_of(ddp)) if orders.resume else None
        if order and not self._probe.updates:
            _rebuild(ddp, order)
        elif ddp.process_group.rank() == 0:  # whose order DDP takes
            self._unreported.append(weakref.ref(ddp))
            self._looks = 0
            self._probe.events.stepped.listen(self._report)

    def _report(self) -> None:
        self._looks += 1
        for each in list(self._unreported):
            ddp = each()
            if ddp is not None and ddp.process_group.size() < 3 and not ddp._comm_hooks:
                ddp = None  # its layout does not matter
            text = ddp._get_ddp_logging_data().get(_READY_ORDER) if ddp is not None else ""
            order = tuple(map(int, text.split(","))) if text else ()
            if order and _is_rebuilt(ddp) and sorted(order) == list(range(len(_weights(ddp)))):
                self._probe.link.send(BucketOrder(_key_of(ddp), order))
            if order or ddp is None or self._looks > _MOST_LOOKS:
                self._unreported.remove(each)
        if not self._unreported:
            self._probe.events.stepped.remove(self._report)


def _is_rebuilt(ddp: Any) -> bool:
    """Tells whether it is an ordinary DDP, whose layout changes."""
    special = ("static_graph", "find_unused_parameters", "mixed_precision", "_use_python_reducer")
    if any(getattr(ddp, name, None) for name in special):
        return False
    is_sparse = any(getattr(each, "sparse", None) is True for each in ddp.module.modules())
    return not (is_sparse or getattr(ddp, "_delay_all_reduce_params", None))


def _weights(ddp: Any) -> list[Any]:
    return [each for each in ddp.module.parameters() if each.requires_grad]


def _key_of(ddp: Any) -> str:
    return f"{crc32(repr([tuple(each.shape) for each in _weights(ddp)]).encode()):08x}"


def _rebuild(ddp: Any, order: tuple[int, ...]) -> None:
    """No hook of the job's is called, and its gradients are left as they were."""
    torch = sys.modules["torch"]
    weights = _weights(ddp)
    gradients = [each.grad for each in weights]

    def report_ready(_: Any) -> None:  # DDP finishes a step only inside a backward pass
        for index in order:
            ddp.reducer._autograd_hook(index)

    for weight in weights:
        weight.grad = None
    with torch.enable_grad():
        start = torch.zeros((), device="cpu", requires_grad=True)
        end = start.clone()
        end.register_hook(report_ready)
        ddp.reducer.prepare_for_backward([])
        torch.autograd.grad(end, start)
    for weight, gradient in zip(weights, gradients):  # noqa: B905
        weight.grad = gradient
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
