"""Compares the first steps of a resumed training with those that were recorded after its save."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from mendrun.checkpoints.trainings import KnownTraining, Trail
from mendrun.probe.protocol import NONE, TrailStep, changed_aspects

# Relative. Other CPUs round otherwise, and a GPU adds in no fixed order.
_LOSS_NOISE = {False: 1e-5, True: 1e-2}
_GRADIENT_NOISE = {False: 1e-3, True: 0.1}
_SIZE_NOISE = 0.1  # of a tensor in a variable, on a GPU
# Between micro-batch sizes. Beyond the noise, a mean over tokens weighs its samples otherwise.
_SPLIT_NOISE = 1e-3
_SPLIT_LIMIT = 0.05
_SPLIT_GRADIENT_LIMIT = 0.3
_CHANGE_SAMPLES = frozenset({"batch", "data", "nodes"})
_CHANGE_NUMBERS = _CHANGE_SAMPLES | {"arithmetic"}

# "course": another schedule, or steps passed over. "objective": a remedy has changed the loss.
Kind = Literal["course", "objective", "samples", "state"]


@dataclass(frozen=True)
class Difference:
    """One way in which the resumed job is not the one that was saved."""

    kind: Kind
    text: str
    has_started_again: bool = False  # its loop has


def started_again(sign: str) -> Difference:
    return Difference("course", f"its loop has started again: {sign}", has_started_again=True)


@dataclass(frozen=True)
class Replay:
    """One rank's first steps since a resume, beside what that rank had recorded."""

    training: KnownTraining
    trail: Trail
    rank: int
    steps: Sequence[TrailStep]  # at least one
    first_training: KnownTraining | None = None  # the run's, such as its first fold
    is_from_snapshot: bool = False  # whose place in the data is known, and need not be guessed

    def differences(self) -> Iterator[Difference]:
        """Yield the differences, the gravest first."""
        is_unforeseeable = "settings" in self._changed  # a rule's own arguments may do anything
        for difference in (*self._in_course(), *self._in_steps(), *self._in_state()):
            is_excused = is_unforeseeable and difference.kind != "objective"
            is_excused |= difference.kind == "samples" and "workers" in self._changed
            yield Difference("state", difference.text) if is_excused else difference

    @property
    def shows_sameness(self) -> bool:
        """Say whether a recorded step could be compared, so that no difference means none."""
        if not self._recorded:
            return False
        before = self._recorded[0]
        now = self.steps[0]
        if self._changed & _CHANGE_SAMPLES:
            return self._can_compare_split(before, now)
        if self.is_from_snapshot and not before.losses:
            return False  # only a loss shows state that the snapshot may have missed
        has_losses = bool(before.losses and now.losses) and "arithmetic" not in self._changed
        return has_losses or not before.inputs.keys().isdisjoint(now.inputs)

    @property
    def shows_position(self) -> bool:
        """Say whether the loop is known to be where it was. Every epoch has the same samples."""
        if not self._recorded or self._changed & _CHANGE_SAMPLES:
            return False
        if self.steps[0].counters and not self.steps[0].variables:  # as under a debugger
            return False
        return self._counter() is None and self._recorded[0].counters in (
            (),
            self.steps[0].counters,
        )

    @property
    def place_of_write(self) -> str:
        """Describe a loop's counter that has jumped to where it was at one of the job's writes."""
        if not (counter := self._counter()):
            return ""
        name, old, new = counter
        states = filter(None, (trail.state_of(self.rank) for trail in self.training.trails))
        values = {_integer(state.variables.get(name)) for state in states} - {old}
        is_taken = new > old and not values.isdisjoint((new - 1, new, new + 1))
        return f"`{_shown(name)}` is {new}, where it was {old}" if is_taken else ""

    @property
    def has_other_draws(self) -> bool:
        """Say whether torch's generator is elsewhere, whatever use the steps have for it."""
        before = self._before
        now = self.steps[0].random.get("torch")
        return before is not None and not before.is_write and before.random.get("torch") != now

    @property
    def _has_noise(self) -> bool:
        """Say whether a GPU may have rounded otherwise. Most repeat a forward pass bit for bit."""
        before = self._before
        now = self.steps[0]
        if not (now.on_gpu or (before and before.on_gpu)):
            return False
        return not (before and before.losses and before.losses[:1] == now.losses[:1])

    # What was recorded.

    @property
    def _recorded(self) -> list[TrailStep]:
        """List the recorded steps up to a bad one, which the rollback is meant not to repeat."""
        steps = self.trail.steps.get(self.rank, ())
        return list(takewhile(lambda s: all(map(math.isfinite, (*s.losses, *s.gradients))), steps))

    @property
    def _before(self) -> TrailStep | None:
        return self.trail.state_of(self.rank)

    @property
    def _first(self) -> TrailStep | None:
        """Return the training's very first step."""
        return self.training.first_step(self.rank) if self.trail.step else None

    @property
    def _changed(self) -> frozenset[str]:
        """Name the aspects that remedies have changed since."""
        then = self._before.remedies if self._before else ()
        return changed_aspects(then, self.steps[0].remedies)

    # The course of the training.

    def _counter(self) -> tuple[str, int, int] | None:
        """Find a variable of the outermost loop that is not as it was, with both its values."""
        before = self._before
        now = self.steps[0]
        if before is None or before.counters != now.counters:
            return None
        for name in now.counters:
            old = _integer(before.variables.get(name))
            new = _integer(now.variables.get(name))
            if old is not None and new is not None and old != new:
                return name, old, new
        return None

    def _in_course(self) -> Iterator[Difference]:
        before = self._before
        now = self.steps[0]
        counter = self._counter()
        is_behind = False
        if before and counter and not self._changed & {"batch", "nodes"}:
            name, old, new = counter
            where = f"`{_shown(name)}` is {new}, where it was {old}"
            is_behind = new < old
            is_inside_pass = before.data is not None and before.data.is_midway and now.depth > 1
            if self._has_started_again(name):
                yield started_again(where)
            elif new > old + (before.is_write and not is_inside_pass):
                yield Difference("course", f"it passes over steps: {where}")
        if "nodes" in self._changed:
            return
        kind: Kind = "state" if is_behind else "course"  # steps that are redone have their own rate
        recorded = [] if "rate" in self._changed else self._recorded
        for index, (then, step) in enumerate(zip(recorded, self.steps, strict=False)):
            for old_rate, rate in zip(then.rates, step.rates, strict=False):
                if not math.isclose(old_rate, rate, rel_tol=1e-9):
                    number = self.trail.step + index + 1
                    text = f"its learning rate on step {number} is {rate:g}, not {old_rate:g}"
                    yield Difference(kind, text)
                    return
        if now.schedule:
            yield Difference(kind, now.schedule)

    def _has_started_again(self, counter: str) -> bool:
        """Its loop will make every pass: it has the first launch's range, or nothing has moved."""
        first = self._first
        now = self.steps[0]
        if first is None or now.can_leave_early or counter not in first.variables:
            return False
        if now.bounds and now.bounds == first.bounds:
            return first.variables[counter] == now.variables[counter]
        return all(
            first.variables.get(name, value if "." in name else None) == value
            for name, value in now.variables.items()
            if _integer(value) is not None
        )

    # The steps.

    def _in_steps(self) -> Iterator[Difference]:
        if self._changed & _CHANGE_SAMPLES:
            yield from self._in_split_batch()
            return
        if not (self._recorded or self.is_from_snapshot):
            yield from self._without_trail()
        pairs = list(enumerate(zip(self._recorded, self.steps, strict=False), self.trail.step + 1))
        for number, (before, now) in pairs:
            if _differ(before.inputs, now.inputs):
                yield Difference("samples", f"step {number} has other samples than before")
                return
        states = self._before.random if self._before and not self._before.is_write else {}
        if name := self._generator_in_use(states, is_equal=False):
            yield _other_draws(name)
            return
        for number, (before, now) in [] if self._changed & _CHANGE_NUMBERS else pairs:
            if text := _other_numbers(before, now, with_gradients=now is self.steps[0]):
                yield Difference("state", f"step {number} has {text}")
                return

    def _generator_in_use(self, states: Mapping[str, str], is_equal: bool) -> str:
        """Name one that each step draws from. A DataLoader draws once a pass, to no effect."""
        for name, state in self.steps[0].random.items():
            seen = {step.random.get(name) for step in self.steps}
            is_in_use = 1 < len(self.steps) == len(seen)
            if is_in_use and name in states and (states[name] == state) == is_equal:
                return _shown(name)
        return ""

    def _without_trail(self) -> Iterator[Difference]:
        """With no step after the save, only what has gone back to step 1 can be seen."""
        first = self._first
        write = self.trail.writes.get(self.rank)
        now = self.steps[0]
        if first is None or write is None:
            return
        moved = {name: s for name, s in first.random.items() if write.random.get(name, s) != s}
        if name := self._generator_in_use(moved, is_equal=True):
            yield Difference("state", f"its random numbers are those of step 1 again ({name})")
        for name, state in now.generators_at_start.items():
            if first.generators_at_start.get(name) == state != write.random.get(name, state):
                yield Difference("state", f"the generator `{_shown(name)}` is not restored")
        if text := self._pass_problem(first, write, now):
            yield Difference("samples", text)
        elif _same(first.inputs, now.inputs) and self._expects_new_samples(first, write):
            yield Difference("samples", "it has the samples of step 1 again")

    def _pass_problem(self, first: TrailStep, write: TrailStep, now: TrailStep) -> str:
        """The first batch of a pass over a DataLoader tells which pass it is."""
        start = first.data
        saved = write.data
        data = now.data
        if not (start and saved and data and saved.first_batch and data.first_batch):
            return ""
        has_skipped = data.taken > start.taken
        if data.first_batch != saved.first_batch:
            is_first_again = data.first_batch == start.first_batch
            return "its data is in another order" if has_skipped or is_first_again else ""
        is_same_round = bool(now.counters) and self._counter() is None and write.depth == now.depth
        is_unfinished = saved.is_midway or (is_same_round and now.depth > 1)
        is_reordered = saved.is_shuffled or saved.first_batch != start.first_batch
        if not has_skipped and (is_unfinished or is_reordered):
            return f"it begins again the pass over its data that was {saved.taken} batches in"
        return ""

    def _expects_new_samples(self, first: TrailStep, write: TrailStep) -> bool:
        """Where every pass is alike, a save at the end of one is rightly followed by step 1's."""
        earlier = [step for t in self.training.trails for step in t.steps.get(self.rank, ())[:1]]
        if _same(first.inputs, self.steps[-1].inputs) and len(self.steps) > 1:
            return False  # every step has the same
        if earlier := [step for step in earlier if step.inputs]:
            is_counted = write.data is not None and write.data.length is not None
            return not is_counted and all(_differ(first.inputs, step.inputs) for step in earlier)
        return write.data.length is None if write.data else write.drew_at_start

    # A smaller micro-batch.

    def _can_compare_split(self, before: TrailStep, now: TrailStep) -> bool:
        """Dropout draws other masks for other shapes, and then any loss may come of it."""
        is_alike = self._changed == {"batch"} and _same(before.first_sample, now.first_sample)
        has_all = bool(before.losses and now.losses) and not before.is_partial
        return is_alike and has_all and not now.draws_in_step

    def _in_split_batch(self) -> Iterator[Difference]:
        before = next(iter(self._recorded), None)
        now = self.steps[0]
        if before is None or not self._can_compare_split(before, now):
            if "batch" in self._changed and now.draws_in_step:
                yield Difference("state", "a smaller micro-batch draws other random numbers")
            return
        # The loss may have been divided by the accumulation before the backward pass, or not yet.
        old = sum(before.losses)
        new = sum(now.losses)
        means = old / len(before.losses), new / len(now.losses)
        old, new = min((old, new), means, key=lambda pair: _distance(pair[:1], pair[1:]))
        off = _distance([old], [new])
        gradient_off = _distance(before.gradients, now.gradients)
        text = f"step {self.trail.step + 1} has a loss of {new:.4g}, and had {old:.4g} before"
        if off <= _SPLIT_LIMIT and gradient_off > _SPLIT_GRADIENT_LIMIT:
            text = f"the gradient of step {self.trail.step + 1} is off by {gradient_off:.0%}"
        if off > _SPLIT_LIMIT or gradient_off > _SPLIT_GRADIENT_LIMIT:
            yield Difference("objective", text)
        elif off > max(_SPLIT_NOISE, _LOSS_NOISE[now.on_gpu]):
            yield Difference("state", f"with the smaller micro-batch, {text}")

    # The job's other state.

    def _in_state(self) -> Iterator[Difference]:
        before = self._before
        first = self._first
        now = self.steps[0]
        if now.lost:
            yield Difference("state", now.lost)
        if before is None or first is None:
            return
        for name in self._forgotten(before, first):
            change = _change(before.variables.get(name), now.variables[name])
            yield Difference("state", f"`{_shown(name)}` {change}")
        for name in set(before.scheduler_classes).difference(now.scheduler_classes):
            yield Difference("state", f"it no longer has its {name}")
        yield from self._in_settings(before, first)
        yield from self.in_copies()
        if not (before.is_write or self._changed & _CHANGE_SAMPLES):
            yield from self._for_later_steps(before, first)

    def _in_settings(self, before: TrailStep, first: TrailStep) -> Iterator[Difference]:
        """Yield the settings that the job had changed, and that are as on its first step again."""
        if self._changed and changed_aspects(first.remedies, before.remedies):
            return  # one remedy may have changed a setting, and the next have put it back
        for name, old in before.settings.items():
            new = self.steps[0].settings.get(name, old)
            if old != new == first.settings.get(name):
                change = f"is {new}, where it was {old}"
                is_digest = new.startswith("#")
                yield Difference("state", f"{name} {'is as at the start' if is_digest else change}")

    def in_copies(self) -> Iterator[Difference]:
        """Yield the differences in other sets of weights, such as an EMA."""
        before = self._before
        first = self._first
        now = self.steps[0]
        if before is None or first is None:
            return
        for name, old in () if "arithmetic" in self._changed else before.copies.items():
            if now.copies.get(name, old) != old != first.copies.get(name, old):
                yield Difference("state", f"the weights in `{_shown(name)}` are not restored")
        for name in set(before.needed_later).difference(now.copies, first.copies):
            yield Difference("state", f"the weights in `{_shown(name)}` are lost")

    def _for_later_steps(self, before: TrailStep, first: TrailStep) -> Iterator[Difference]:
        """State that the job had moved on, although these steps may have no use for it."""
        now = self.steps[0]
        may_round_otherwise = self._has_noise or self._changed
        for name, old in before.tensors.items():
            start = first.tensors.get(name, old)
            new = now.tensors.get(name, old)
            is_far = not self._changed and _has_other_size(name, before, now)
            if start != old != new and (new == start or is_far or not may_round_otherwise):
                yield Difference("state", f"`{_shown(name)}` has other values than before")
        for name, old in before.iterators.items():
            if first.iterators.get(name, old) == now.iterators.get(name) != old:
                yield Difference("state", f"the iterator `{_shown(name)}` is back at its start")
        for lost in set(before.slow_passes).difference(now.passes, first.passes):
            taken = lost.rpartition(" ")[2]
            yield Difference("state", f"a second DataLoader is no longer at its batch {taken}")
        for name, old in before.random.items():
            is_other = first.random.get(name, old) != old != now.random.get(name, old)
            if is_other and not (name == "torch" and before.data):  # a DataLoader draws from that
                yield _other_draws(_shown(name))

    def _forgotten(self, before: TrailStep, first: TrailStep) -> Iterator[str]:
        """Variables that steer the job, had moved on, and are not back."""
        now = self.steps[0]
        origin = self.first_training.first_step(self.rank) if self.first_training else None
        # A step may count on after a save, and each launch has a start epoch of its own.
        is_comparable = before.pid == first.pid and not (before.is_write or self._changed)
        for name in sorted(set(now.steering).difference(now.counters)):
            old = before.variables.get(name)
            new = now.variables[name]
            if old is None and not (new == NONE and before.variables):
                continue  # a name that was None may since have held an object, which is not noted
            starts = [each.variables.get(name) for each in (first, origin) if each]
            # A float may be a time.
            is_exact = _integer(old) is not None or (_length(old) != "" and not self._has_noise)
            has_moved = starts[0] not in (None, old)
            is_back = any(_is_back(start, old, new) for start in starts)
            if old != new and (is_back or (has_moved and is_exact and is_comparable)):
                yield name


def show_position(replays: Iterable[Replay]) -> bool:
    """Go by the ranks that recorded a step. One that was killed may have left only a write."""
    compared = [each for each in replays if each.trail.steps.get(each.rank)]
    return bool(compared) and all(each.shows_position for each in compared)


def _is_back(start: str | None, old: str | None, new: str) -> bool:
    return new == start or "" != _length(new) == _length(start) != _length(old)


def _length(text: str | None) -> str:
    return text[1:].partition("]")[0] if text and text.startswith("[") else ""


def _change(old: str | None, new: str) -> str:
    if _length(old) and _length(new) and _length(old) != _length(new):
        return f"has {_length(new)} items, where it had {_length(old)}"
    if old is None or _length(old) or _length(new):
        return "is None again" if new == NONE else "has other values than before"
    return f"is {new}, where it was {old}"


def _other_draws(generator: str) -> Difference:
    return Difference("state", f"its random numbers are others than before ({generator})")


def _other_numbers(before: TrailStep, now: TrailStep, with_gradients: bool) -> str:
    """The gradients are averaged over the ranks, and so speak for those that recorded nothing."""
    on_gpu = before.on_gpu or now.on_gpu
    for old, new in zip(before.losses, now.losses, strict=False):
        if not math.isclose(old, new, rel_tol=_LOSS_NOISE[on_gpu], abs_tol=1e-12):
            return f"a loss of {new:.6g}, and had {old:.6g} before"
    is_off = _distance(before.gradients, now.gradients) > _GRADIENT_NOISE[on_gpu]
    return "other gradients than before" if with_gradients and is_off else ""


def _has_other_size(name: str, before: TrailStep, now: TrailStep) -> bool:
    sizes = [each.tensor_sizes[name] for each in (before, now) if name in each.tensor_sizes]
    return _distance(sizes[:1], sizes[1:]) > _SIZE_NOISE


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Measure it relative to the larger one; 0 if they cannot be compared."""
    size = max(math.hypot(*one), math.hypot(*other))
    return math.dist(one, other) / size if len(one) == len(other) and size else 0.0


def _differ(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return any(other.get(name, digest) != digest for name, digest in one.items())


def _same(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return not (one.keys().isdisjoint(other) or _differ(one, other))


def _integer(text: str | None) -> int | None:
    return int(text) if text and text.lstrip("-").isdecimal() else None


def _shown(name: str) -> str:
    return name.rpartition(":")[2]
