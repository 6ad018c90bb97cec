"""Finds the batch of a hand-written loop: what the first module of a step is called with."""

from __future__ import annotations

import sys
from typing import Any

from ... import capabilities as can
from ... import patch_table as table
from ...context import Probe
from ..digests import Inputs


class FirstInput:
    """Has a hook on all modules from `watch` to `take`.

    It keeps the last call of the first module that trains, since an evaluation may come before.
    """

    def __init__(self, probe: Probe) -> None:
        self._note = probe.hooks.guard(self._note_call)
        self._hook: Any = None
        self._found: Inputs | None = None
        self._module = 0  # the id of the one that was given those
        self._compiles = False
        self._patcher = probe.patcher
        # Such a hook makes torch.compile warn and compile again, so those jobs go without.
        probe.patcher.wrap(table.COMPILE, before=self._give_up)

    def watch(self) -> None:
        if not (self._hook or self._compiles) and self._patcher.is_on(can.INPUTS):
            modules = sys.modules["torch"].nn.modules.module
            self._hook = modules.register_module_forward_pre_hook(self._note)

    def take(self) -> Inputs | None:
        found = self._found
        self._found = None
        self._unhook()
        return found

    def _note_call(self, module: Any, args: tuple[Any, ...]) -> None:
        if self._found and id(module) != self._module:
            return
        torch = sys.modules["torch"]
        if not (torch.is_grad_enabled() and getattr(module, "training", False)):
            return
        has_weights = next(torch.nn.Module.parameters(module), None) is not None
        if has_weights and not torch.jit.is_tracing() and (inputs := Inputs(args)):
            self._found = inputs
            self._module = id(module)

    def _give_up(self, _: Any) -> None:
        self._compiles = True
        self.take()

    def _unhook(self) -> None:
        hook = self._hook
        self._hook = None
        if hook is not None:
            hook.remove()
