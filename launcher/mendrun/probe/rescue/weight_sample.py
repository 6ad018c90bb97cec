"""Cheap signs that a model's tensors have changed in a way that a rescue cannot follow."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from .. import device

_SAMPLED = 16


class WeightSample:
    """A few values of one trained weight, which show a change that no optimizer made."""

    def __init__(self, modules: Iterable[Any]) -> None:
        trained = [
            (weakref.ref(module), name)
            for module in modules
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and _is_plain(parameter)
        ]
        self._place: Any = trained[-1] if trained else None
        self._view: Any = None
        self._copy: Any = None

    def _weight(self) -> Any:
        return self._place and self._place[0]()._parameters.get(self._place[1])

    def take(self) -> None:
        if self._place is None:
            return
        weight = self._weight()
        if self._view is not None and weight is not None and _is_at(weight, self._view):
            self._copy.copy_(self._view)
        elif weight is not None and _is_plain(weight):
            self._view = _head(weight)
            self._copy = self._view.clone()
        else:
            self._view = self._copy = None

    def let_go(self) -> None:
        self._view = None

    def is_unchanged(self) -> bool:
        weight = self._weight()
        if self._copy is None or weight is None or not _is_plain(weight):
            return True
        return device.read([self._copy], "float64") == device.read([_head(weight)], "float64")


class TensorPlaces:
    """Shows that a saved tensor has been replaced. Behind a stuck stream, the new one is unset."""

    def __init__(self, model: Any, with_parameters: bool) -> None:
        self._buffers = [
            (weakref.ref(module), name)
            for module in model.modules()
            for name in module._buffers.keys() - module._non_persistent_buffers_set
        ]
        parameters = model.parameters() if with_parameters else ()
        self._parameters = [weakref.ref(each) for each in parameters if _is_plain(each)]

    def now(self) -> list[Any]:
        modules = ((module(), name) for module, name in self._buffers)
        buffers = [module._buffers.get(name) for module, name in modules if module is not None]
        parameters = [parameter() for parameter in self._parameters]
        references = [weakref.ref(each) for each in buffers if each is not None]
        return [references, [each.data_ptr() for each in parameters if each is not None]]

    def are_as(self, before: list[Any]) -> bool:
        references, addresses = self.now()
        are_same = [id(each()) for each in references] == [id(each()) for each in before[0]]
        return bool(are_same and addresses == before[1])


def _is_plain(parameter: Any) -> bool:
    return bool(device.readable([parameter]))


def _is_at(weight: Any, view: Any) -> bool:
    return bool(weight.data_ptr() == view.data_ptr())


def _head(weight: Any) -> Any:
    values = sys.modules["torch"].atleast_1d(weight.detach())
    return values[(0,) * (values.dim() - 1)][:_SAMPLED]
