"""Finds the weights whose gradients last from one pass of the loop into the next.

Most loops clear them before they are used, so a snapshot need not hold them. One that never does,
or whose second optimizer accumulates over several passes, has them as a part of its state.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ... import device
from ...context import Probe
from ...events import Subscriptions
from ...training.models import parameters_of
from .state import tensors
from .state.walk import Slot

_FIRST_HEADS = 4  # at which it looks; after those, only now and then
_HEADS_APART = 512


class LeftoverGradients:
    """Knows those that the set-up has left, such as a teacher's. A resume's leaves them too."""

    def __init__(self, slots: list[Slot]) -> None:
        weights = (s.value for s in slots if s.kind == "tensor" and s.path[-2] == "_parameters")
        found = (each.grad for each in weights if each.is_leaf and each.grad is not None)
        self._found = {id(each): (weakref.ref(each), _version(each)) for each in found}

    def has(self, gradient: Any) -> bool:
        reference, version = self._found.get(id(gradient), (lambda: None, 0))
        return reference() is gradient and version == _version(gradient)


def _version(gradient: Any) -> int:
    return int(getattr(gradient, "_local_tensor", gradient)._version)


class LastingGradients:
    """Watches a pass now and then. It holds weights only during that pass."""

    def __init__(
        self,
        probe: Probe,
        weights: Callable[[], Iterable[Any]],
        optimized: Callable[[], set[int]],
        leftovers: LeftoverGradients,
    ) -> None:
        """`optimized` gives the ids of the weights that some optimizer has."""
        self._weights = weights
        self._optimized = optimized
        self._leftovers = leftovers
        self._heads = 0
        self._cleared: set[int] = set()  # ids of those that a pass was seen to clear in time
        self.lasting: set[int] = set()
        self._open: list[Any] = []  # they had a gradient at the last head, and may have it still
        self._cleared_in_pass: set[int] = set()
        self._is_watching = False
        self._listeners = Subscriptions()
        self._listeners.add(probe.events.micro_batch, self._before_backward)
        self._listeners.add(probe.events.updated, self._after_update)

    def must_be_saved(self, weight: Any) -> bool:
        is_kept = weight.grad is not None and id(weight) not in self._cleared
        return is_kept and not self._leftovers.has(weight.grad)

    @property
    def may_have_changed(self) -> bool:
        """Tells whether the pass under way may have added to a gradient that the last head had."""
        return bool(self.lasting or self._open)

    def at_head(self) -> None:
        if self._is_watching:
            self._cleared |= self._cleared_in_pass - self._optimized()
            self.end()
        self._heads += 1
        if self._heads <= _FIRST_HEADS or self._heads % _HEADS_APART == 0:
            unknown = (each for each in self._weights() if id(each) not in self.lasting)
            self._open = list(filter(self.must_be_saved, unknown))
            if self._open:
                self._is_watching = True
                self._listeners.start()

    def end(self) -> None:
        """Lets go of the weights. What has not been seen to be cleared is taken to last."""
        self.lasting.update(map(id, self._open))
        self._is_watching = False
        self._listeners.stop()
        self._open = []
        self._cleared_in_pass = set()

    def _before_backward(self, _: Any) -> None:
        parts = {id(w): tensors.local(w.grad) for w in self._open if w.grad is not None}
        readable = {key: part for key, part in parts.items() if part is not None}
        has_values = device.read([part.any() for part in readable.values()], "int64")
        kept = parts.keys() - {key for key, has in zip(readable, has_values) if not has}  # noqa: B905
        self._cleared_in_pass.update(id(each) for each in self._open if id(each) not in kept)
        self._open = [each for each in self._open if id(each) in kept]

    def _after_update(self, optimizer: Any) -> None:
        own = set(map(id, parameters_of(optimizer)))
        self._cleared |= own & self._cleared_in_pass
        self.lasting |= own.intersection(map(id, self._open))
        self._open = [each for each in self._open if id(each) not in own]
