"""Keeps the random states that decide a pass over a DataLoader.

Its order comes from the state as it begins. A batch that a wrapper has read ahead, as accelerate's
does, was augmented with the state of a moment in the last step.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

from .... import patch_table as table
from ....context import Probe
from ....hooks import Call
from ....rescue.random_states import RandomState
from ..state.tensors import TensorTable, inline
from ..state.values import CannotSnapshot, decode, encode

MOST_AHEAD = 3  # batches that a wrapper holds


def random_now(probe: Probe) -> Any:
    return encode(RandomState.now(probe.gpu).as_text(), inline)


def set_random(state: Any) -> None:
    RandomState.from_text(decode(state, TensorTable().get)).restore()


class LoaderPass:
    """One pass. It is made just before its iterator."""

    def __init__(self, probe: Probe, loader: Any, number: int | None) -> None:
        generator = getattr(loader, "generator", None)
        self.number = number
        self.random = random_now(probe)
        self.generator = generator and encode(generator.get_state(), inline)
        self.is_for_training = sys.modules["torch"].is_grad_enabled()
        self.skipped = 0  # batches that a framework's own resume has passed over
        self.may_draw = True  # from this process's generators, for a batch that is read ahead
        self.was_set = False  # a resume has set the random state for one of its batches
        self.first_batch: tuple[int, RandomState] | None = None  # the updates and state after it
        self.before_batches: deque[tuple[int, Any]] = deque(maxlen=MOST_AHEAD)

    def restore_random(self, loader: Any) -> None:
        _restore(loader, self.random, self.generator)


class LoaderPasses:
    """Knows each loader by the order in which the job has made them."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._made = 0
        self.loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.by_iterator: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        self.for_training: list[tuple[Any, LoaderPass]] = []  # a list is quicker at each head
        self.newest: LoaderPass | None = None
        self.next_skips = 0
        # In a resume.
        self.wanted_random: Any = None  # for a pass that begins now
        self._wanted_batches: list[tuple[int | None, dict[int, Any]]] = []  # each with its loader
        self.has_drawn_otherwise = False  # for the batches before those
        probe.patcher.wrap(table.NEW_LOADER, after=self._number_loader)
        probe.patcher.wrap(table.START_PASS, self._before_pass, self._after_pass)
        probe.patcher.wrap(table.NEXT_BATCH, before=self._before_batch)

    def _number_loader(self, call: Call, _: None) -> None:
        self.loaders[self._made] = call.args[0]
        self._made += 1

    def _before_pass(self, call: Call) -> None:
        if "numpy" not in sys.modules:
            return
        if self.wanted_random is not None:
            set_random(self.wanted_random)
            self.wanted_random = None
        loader = call.args[0]
        number = next((n for n, each in self.loaders.items() if each is loader), None)
        self.newest = LoaderPass(self._probe, loader, number)
        if not isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset):
            self.newest.skipped = self.next_skips
        self.next_skips = 0

    def _after_pass(self, _: Call, iterator: Any) -> None:
        with suppress(TypeError):
            if self.newest:
                self.by_iterator[iterator] = self.newest
                passes = (each for each in self.by_iterator.items() if each[1].is_for_training)
                self.for_training = [(weakref.ref(each), own) for each, own in passes]

    def _before_batch(self, call: Call) -> None:
        iterator = call.args[0]
        own = self.by_iterator.get(iterator)
        if own is None or not own.may_draw:
            return
        count = iterator._num_yielded + own.skipped
        if wanted := self._wanted_batches and self._wanted_for(own, count):
            self._set_random_for_batch(own, RandomState(*wanted.pop(count)))
        own.before_batches.append((count, tuple(RandomState.now(self._probe.gpu))))
        if iterator._num_yielded < 2:
            self._probe.events.batch_loaded.listen(self._check_draws)

    def _set_random_for_batch(self, own: LoaderPass, wanted: RandomState) -> None:
        """A generator that both the loader and the steps draw from has not come this far."""
        if own.first_batch and not own.was_set:
            states = zip(own.first_batch[1], RandomState.now(self._probe.gpu), wanted)  # noqa: B905
            self.has_drawn_otherwise |= any(now not in (first, then) for first, now, then in states)
        own.was_set = True
        wanted.restore()

    def _wanted_for(self, own: LoaderPass, count: int) -> dict[int, Any] | None:
        """A loader that each epoch makes anew had a higher number, since epochs are skipped."""
        for number, states in self._wanted_batches:
            is_of_other = number is not None and number != own.number and number < self._made
            if count in states and not is_of_other:
                return states
        return None

    def _check_draws(self, iterator: Any, _: Any) -> None:
        """Judges by the second batch, since the sampler draws for the first."""
        self._probe.events.batch_loaded.remove(self._check_draws)
        own = self.by_iterator.get(iterator)
        if own is None or not own.before_batches:
            return
        now = RandomState.now(self._probe.gpu)
        if own.first_batch is None:
            own.first_batch = (self._probe.updates, now)
            return
        updates, after_first = own.first_batch
        # With no update in between, a wrapper may have augmented the first.
        before = after_first if updates == self._probe.updates else own.before_batches[-1][1]
        if before == now:
            own.may_draw = False
            own.before_batches.clear()

    def open_passes(self) -> list[Any]:
        """Gives each one's count, the random states before its last batches, and its loader."""
        return [
            (iterator._num_yielded + own.skipped, tuple(own.before_batches), own.number)
            for reference, own in self.for_training
            if (iterator := reference()) is not None
        ]

    # In a resume.

    def expect(self, open_passes: list[Any]) -> None:
        self._wanted_batches = [
            (next(iter(loader), None), dict(states)) for _, states, *loader in open_passes
        ]

    def begin_again(self, number: int | None, random: Any, generator: Any) -> Any:
        loader = self.loaders.get(number) if number is not None else None
        if loader is None:
            raise CannotSnapshot("the job has not made its DataLoader again")
        _restore(loader, random, generator)
        return iter(loader)


def _restore(loader: Any, random: Any, generator: Any) -> None:
    if generator:
        loader.generator.set_state(decode(generator, TensorTable().get))
    set_random(random)
