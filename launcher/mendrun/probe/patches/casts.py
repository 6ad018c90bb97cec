"""Replaces a precision that is hard-coded in torch calls."""

from __future__ import annotations

import sys
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..frames import outwards
from ..hooks import Call

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


class Casts:
    """Swaps one dtype for another in autocast, weights and casts, and turns the scaler off."""

    def __init__(self, probe: Probe, old_name: str, new_name: str) -> None:
        self.probe = probe
        self.old_name = old_name
        self.new_name = new_name
        self.converted_weights = False
        probe.hooks.on_import("torch", self.hook_torch)

    def hook_torch(self, torch: Any) -> None:
        self.torch = torch
        self.old = getattr(torch, DTYPES[self.old_name])
        self.new = getattr(torch, DTYPES[self.new_name])
        wrap = self.probe.patcher.wrap
        parameter = self.probe.hooks.guard(self.parameter)
        self.probe.patcher.use(table.CAST_PARAMETERS, lambda register: register(parameter))
        wrap(table.CAST_AUTOCAST, before=self.autocast)
        for row in table.CAST_WEIGHTS:
            wrap(row, before=self.weight_arguments)
        if self.new_name != "fp16":
            wrap(table.NEW_SCALER, before=self.scaler)
        for row in table.FSDP_PRECISIONS:
            wrap(row, before=self.fsdp_precision)
        wrap(table.FROM_PRETRAINED, self.loading_pretrained, self.loaded_pretrained)
        self.replace_shorthands("fp16" if self.old_name == "fp16" else "bf16")

    def replace_shorthands(self, precision: str) -> None:
        plain_to = self.torch.Tensor.to

        def to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            # A cast for storage or export, outside the model's arithmetic, stays as it is.
            is_asked = any(value is self.old for value in (*args, *kwargs.values()))
            is_arithmetic = self.converted_weights or tensor.requires_grad
            if is_asked and is_arithmetic and not self.is_for_int8_kernel():
                args = tuple(self.new if arg is self.old else arg for arg in args)
                kwargs = {k: self.new if v is self.old else v for k, v in kwargs.items()}
            return plain_to(tensor, *args, **kwargs)

        def cast_tensor(tensor: Any, **kwargs: Any) -> Any:
            return to(tensor, self.old, **kwargs)

        def cast_module(module: Any) -> Any:
            return module.to(self.old)

        wrap = self.probe.patcher.wrap
        of_tensors, of_modules = table.CAST_SHORTHANDS[precision]
        wrap(table.TENSOR_TO, replace=lambda _: to)
        wrap(of_tensors, replace=lambda _: cast_tensor)
        wrap(of_modules, replace=lambda _: cast_module)

    def is_for_int8_kernel(self) -> bool:
        """Tells whether bitsandbytes calls, whose kernels take only float16 in any model."""
        if "bitsandbytes" not in sys.modules:
            return False
        if self.probe.hooks.is_compiling():  # the caller cannot be seen
            return True
        names = (str(frame.f_globals.get("__name__")) for frame in outwards(sys._getframe()))
        return next(name for name in names if name != __name__).startswith("bitsandbytes.")

    def note(self, what: str) -> None:
        self.probe.changed(what, self.old_name, self.new_name)

    def swap_arguments(self, call: Call) -> bool:
        found = any(value is self.old for value in (*call.args, *call.kwargs.values()))
        call.args = tuple(self.new if value is self.old else value for value in call.args)
        call.kwargs = {k: self.new if v is self.old else v for k, v in call.kwargs.items()}
        return found

    def weight_arguments(self, call: Call) -> None:
        if self.swap_arguments(call):
            self.note_weights()

    def note_weights(self) -> None:
        if not self.converted_weights:
            self.converted_weights = True
            self.note("weight dtype")
            # Global, because a module's own hooks would be pickled with it.
            self.torch.nn.modules.module.register_module_forward_pre_hook(self.cast_inputs)

    def cast_inputs(self, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Has inputs that were created in the old dtype follow the weights."""
        return tuple(a.to(self.new) if getattr(a, "dtype", None) is self.old else a for a in args)

    def parameter(self, module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and parameter.dtype is self.old and parameter.requires_grad:
            self.note_weights()
            parameter.data = parameter.data.to(self.new)

    def autocast(self, call: Call) -> None:
        if not call.get("enabled", True):
            return
        dtype = call.get("dtype") or self.torch.get_autocast_dtype(call.get("device_type"))
        if dtype is self.old:
            self.note("autocast dtype")
            call.set(*(("enabled", False) if self.new_name == "fp32" else ("dtype", self.new)))

    def scaler(self, call: Call) -> None:
        if call.get("enabled", True):
            self.probe.changed("loss scaler", "on", "off")
            call.set("enabled", False)

    def fsdp_precision(self, call: Call) -> None:
        if self.swap_arguments(call):
            self.note("FSDP mixed precision")

    def loading_pretrained(self, call: Call) -> None:
        for key in ("dtype", "torch_dtype"):
            if call.kwargs.get(key) == DTYPES[self.old_name]:
                call.kwargs[key] = self.old
        self.weight_arguments(call)

    def loaded_pretrained(self, _: Call, model: Any) -> None:
        """Casts a model whose dtype came from its own files."""
        is_plain = not getattr(model, "is_quantized", False)
        if is_plain and getattr(model, "dtype", None) is self.old:
            model.to(self.old)
