"""Finds the operation that made the NaN which reached the loss, the weights or an assertion.

Every non-finite tensor carries the operation that it stems from. A NaN that the script goes on to
mask, or an infinity that it wrote on purpose, is therefore never blamed.
"""

from __future__ import annotations

import re
import sys
from typing import Any, Literal

from .. import capabilities as can
from .. import patch_table as table
from ..context import Probe
from ..frames import locate, module_name, outwards
from ..hooks import Call
from ..protocol import NanOrigin

UNINITIALISED = re.compile(r"empty|resize|set_|record_stream")
# An infinity that these write is one that the script passed in.
DELIBERATE = re.compile(r"fill|full|where|scalar_tensor|lift_fresh|index_put|pad")
FRAME = re.compile(r'File "(.+)", line (\d+)')


class _Operands:
    """What one operation was given."""

    def __init__(self) -> None:
        self.origins: dict[str, NanOrigin | None] = {}  # of each kind in them: "NaN" or "inf"
        self.has_nan_weight = self.is_empty = False


class NanHunt:
    """Checks every operation around the step that failed."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.first, self.last = probe.orders.investigated_steps
        self.mode: Any = None
        self.stance: Any = None
        self.origins: dict[int, NanOrigin] = {}  # by the address of a tensor's storage
        self.latest: NanOrigin | None = None
        self.in_gradients: NanOrigin | None = None  # of a NaN in this step's backward passes
        self.generates = False
        probe.patcher.wrap(table.GENERATE, before=self.note_generation)
        probe.hooks.on_import("torch", self.hook_torch)
        probe.events.stepped.listen(self.follow_steps)
        probe.events.nonfinite_loss.listen(
            lambda loss: self.report(self.origins.get(address(loss)))
        )
        probe.events.update_dropped.listen(lambda: self.report(self.in_gradients))
        probe.events.updated.listen(self.check_weights)
        probe.events.crash.listen(lambda: self.report(self.latest))
        probe.events.exit.listen(lambda: self.report(self.latest))

    def hook_torch(self, torch: Any) -> None:
        def first_forward(call: Call) -> None:
            undo()
            self.start()

        self.torch = torch
        if self.first <= 1:
            undo = self.probe.patcher.wrap(table.FIRST_FORWARD, before=first_forward)
            self.probe.hooks.on_import("torch._dynamo", self.run_eagerly)

    def run_eagerly(self, dynamo: Any) -> None:
        """Turns torch.compile off.

        Compiled code hides its operations, and with fullgraph=True it refuses to be watched.
        """
        if self.stance is None and self.probe.step < self.last and hasattr(dynamo, "set_stance"):
            self.stance = dynamo.set_stance("force_eager")

    def note_generation(self, _: Call) -> None:
        """Notes that the job generates, since it then needs its left padding."""
        self.generates = True

    def follow_steps(self) -> None:
        """Checks operations only around the step that failed, since that is slow."""
        self.in_gradients = None
        if self.probe.step >= self.last:
            self.stop()
        elif self.probe.step + 1 >= self.first:
            self.start()

    def start(self) -> None:
        if self.mode is not None or not self.probe.patcher.is_on(can.NAN_ORIGIN):
            return
        from torch.utils._python_dispatch import TorchDispatchMode

        before, after = (self.probe.hooks.guard(f) for f in (self.read_inputs, self.read_outputs))

        class Mode(TorchDispatchMode):  # type: ignore[misc]
            """Sees every operation that torch dispatches."""

            supports_higher_order_operators = True  # such as flex_attention

            def __torch_dispatch__(
                self, op: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                inputs = _Operands()
                before(op, (args, kwargs), inputs)
                result = op(*args, **(kwargs or {}))
                after(op, result, inputs)
                return result

        self.probe.hooks.on_import("torch._dynamo", self.run_eagerly)
        self.mode = Mode().__enter__()
        # This makes autograd remember which forward line each backward operation belongs to.
        self.torch.set_anomaly_enabled(True, False)

    def stop(self) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)
            self.torch.set_anomaly_enabled(False, False)
            if self.stance is not None:
                self.stance.__exit__(None, None, None)
            self.mode = self.latest = self.stance = None

    def floats(self, values: Any) -> list[Any]:
        """Lists the float tensors among these, with only this rank's share of a sharded one."""
        plain = (self.torch.Tensor, self.torch.nn.Parameter)
        return [
            value
            for value in map(local, self.torch.utils._pytree.tree_leaves(values))
            if type(value) in plain
            and value.is_floating_point()
            and value.element_size() > 1
            and value.layout is self.torch.strided
            and not value.is_meta
            and (value.untyped_storage().nbytes() or not value.numel())
        ]

    def read_inputs(self, op: Any, values: Any, inputs: _Operands) -> None:
        if computes_nothing(op):
            return
        tensors = self.floats(values)
        # What these overwrite may be uninitialised memory.
        overwrites = op.__name__.startswith(("copy_", "fill_", "zero_", "normal_", "uniform_"))
        for tensor in tensors[1:] if overwrites else tensors:
            kind = kind_of(tensor)
            if kind:
                inputs.origins[kind] = inputs.origins.get(kind) or self.origins.get(address(tensor))
                inputs.has_nan_weight |= isinstance(tensor, self.torch.nn.Parameter)
        inputs.is_empty = bool(tensors) and not tensors[0].numel()
        self.latest = inputs.origins.get("NaN") or inputs.origins.get("inf") or self.latest

    def read_outputs(self, op: Any, result: Any, inputs: _Operands) -> None:
        if computes_nothing(op):
            return
        for tensor in self.floats(result):
            kind = kind_of(tensor)
            origin = self.origin_of(op, kind, inputs)
            self.origins.pop(address(tensor), None)
            if origin:
                self.origins[address(tensor)] = self.latest = origin
            if kind == "NaN" and self.torch._C._current_autograd_node() is not None:
                self.in_gradients = origin

    def origin_of(self, op: Any, kind: str | None, given: _Operands) -> NanOrigin | None:
        inputs = given.origins
        if kind == "NaN" and "NaN" in inputs:
            return inputs["NaN"] or self.received(op, given.has_nan_weight)
        if kind == "NaN" and given.is_empty:
            return self.here(op, "NaN")._replace(from_nothing=True)
        if kind == "NaN":
            # Fused attention is safe with an infinite mask, but can overflow inside.
            from_inf = "inf" in inputs and "attention" not in op.__name__
            return self.here(op, "NaN")._replace(from_inf=from_inf, overflow=inputs.get("inf"))
        if kind == "inf" and "inf" not in inputs and not DELIBERATE.search(op.__name__):
            return self.here(op, "inf")
        return inputs.get("inf") if kind else None

    def received(self, op: Any, in_weights: bool) -> NanOrigin:
        """Names the origin of a NaN that no watched operation made.

        A collective fills weights and gradients unseen by the dispatcher, so a trail ends.
        """
        if in_weights and self.latest:
            return self.latest
        return self.in_gradients or self.here(op, "received NaN")._replace(in_weights=in_weights)

    def here(self, op: Any, made: Literal["NaN", "inf", "received NaN"]) -> NanOrigin:
        frames = list(outwards(sys._getframe()))
        lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
        node = self.torch._C._current_autograd_node()
        if node is not None:
            forward = "".join(node.metadata.get("traceback_", ()))
            lines = [(path, int(line)) for path, line in FRAME.findall(forward)][::-1] or lines
        operation = op.__name__.split(".")[0] if node is None else node.name()
        return NanOrigin(self.probe.step + 1, operation, made, locate(lines, module_name(frames)))

    def check_weights(self, optimizer: Any) -> None:
        """Reports NaN in the weights, since a finite loss can still have NaN gradients."""
        if self.mode is not None:
            for group in optimizer.param_groups:
                for parameter in self.floats(group["params"]):
                    if address(parameter) in self.origins or kind_of(parameter) == "NaN":
                        self.report(self.origins.get(address(parameter)) or self.latest)
                        return

    def report(self, origin: NanOrigin | None) -> None:
        if origin:
            setup = self.probe.setup()
            is_left = setup.batch_sides == ("left",) and not (self.generates or setup.flips_padding)
            self.probe.link.send(origin._replace(left_padded=is_left))


def computes_nothing(op: Any) -> bool:
    return bool(getattr(op, "is_view", False) or UNINITIALISED.search(op.__name__))


def local(value: Any) -> Any:
    return getattr(value, "_local_tensor", value)


def kind_of(tensor: Any) -> str | None:
    if bool(tensor.isfinite().all()):
        return None
    return "NaN" if bool(tensor.isnan().any()) else "inf"


def address(tensor: Any) -> int:
    return int(local(tensor).untyped_storage().data_ptr())
