"""Tells which of the run's trainings a process is beginning, and whether that has changed."""

from collections.abc import Callable
from dataclasses import dataclass

from mendrun.checkpoints.trainings import KnownTraining, Trainings
from mendrun.job.job import Changes
from mendrun.monitor.workers import Worker
from mendrun.probe.protocol import Identity, TrainingBegins

_SMALL = 1000  # a fold's or a trial's number; larger integers are often times, ports or pids


@dataclass(frozen=True)
class Recognition:
    """The number that a training gets, and what the run knew of it."""

    number: int
    known: KnownTraining | None = None
    change: str = ""  # what makes it another training than that one, for the user to read


class Identifier:
    """Gives each known training to one process at most once."""

    def __init__(self, trainings: Trainings, changes: Changes) -> None:
        self._trainings = trainings
        self._changes = changes
        self._earlier = list(trainings.known.values())  # those of the earlier attempts
        self._first_free = max(trainings.known, default=-1) + 1
        self._taken: dict[Worker, list[int]] = {}

    def recognise(
        self, worker: Worker, begins: TrainingBegins, has_save_of: Callable[[int], bool]
    ) -> Recognition:
        """`has_save_of` says whether the process has the weights of that training's save."""
        taken = self._taken.setdefault(worker, [])
        live = self._trainings.known
        free = [t for t in self._earlier if t.number not in taken and live.get(t.number) is t]
        found = self._among(free, worker.rank or 0, begins.identity, has_save_of)
        if found is None:
            first = self._first_free if any(t.number in live for t in self._earlier) else 0
            found = Recognition(max([first, *(number + 1 for number in taken)]))
        taken.append(found.number)
        return found

    def _among(
        self,
        free: list[KnownTraining],
        rank: int,
        now: Identity,
        has_save_of: Callable[[int], bool],
    ) -> Recognition | None:
        before = {each.number: _identity_of(each, rank) for each in free}
        alike = [each for each in free if self._may_be(each, before[each.number], now)]
        best = max(alike, key=lambda each: _likeness(before[each.number], now), default=None)
        if best is None or self._change(best, before[best.number], now, free):
            # A resume can go straight to a later stage or epoch, and make its optimizer there.
            loaded = [each for each in free if has_save_of(each.number)]
            loaded = [t for t in loaded if not t.has_ended or before[t.number].calls == now.calls]
            best = next(iter(loaded), best)
        if best is None and self._changes.is_forced and len(free) == 1:
            best = free[0]
        if best is None:
            return None
        return Recognition(best.number, best, self._change(best, before[best.number], now, free))

    def _may_be(self, training: KnownTraining, before: Identity, now: Identity) -> bool:
        if before.calls != now.calls:
            return False
        has_weights = before.weights == now.weights
        if not training.has_ended:
            # A script may resume in a branch of its own, and load before it makes its optimizer.
            is_resumed = now.is_after_load and before.settings == now.settings
            return any((before.lines == now.lines, has_weights, is_resumed, self._changes.code))
        # The script may skip it and go on to one that looks much the same, so all must fit.
        is_there = before.lines == now.lines or (has_weights and before.folder == now.folder)
        has_other_settings = before.remedies == now.remedies and _changed_setting(before, now)
        return is_there and not (has_other_settings or _other_variables(before, now))

    def _change(
        self, training: KnownTraining, before: Identity, now: Identity, free: list[KnownTraining]
    ) -> str:
        changes = self._changes
        is_edited = bool(changes.files or changes.named_variables)
        is_same_call = before.calls == now.calls and (before.lines == now.lines or changes.code)
        if before.remedies != now.remedies or not is_same_call:
            return ""
        if now.is_after_load and not is_edited:
            return ""
        if setting := _changed_setting(before, now):
            return setting
        # With nothing changed, another seed is the script's own doing, as when it reads the clock.
        if not (is_edited or changes.has_other_variables) or not before.weights:
            return ""
        if before.seed != now.seed:
            return f"its seed was {before.seed or 'not set'}, and is {now.seed or 'not set'}"
        has_skipped_one = any(each.number < training.number for each in free)
        is_comparable = now.seed is not None and not (now.is_after_load or has_skipped_one)
        is_comparable &= before.layout == now.layout  # or it holds another shard of them
        is_other = is_comparable and now.weights and before.weights != now.weights
        return "it starts from other weights" if is_other else ""


def _identity_of(training: KnownTraining, rank: int) -> Identity:
    """Another rank's weights and seed say nothing of this one's."""
    if rank in training.identities:
        return training.identities[rank]
    return next(iter(training.identities.values()), Identity())._replace(weights="")


def _changed_setting(before: Identity, now: Identity) -> str:
    old, new = before.settings, now.settings
    changed = [name for name in old if new.get(name, old[name]) != old[name]]
    if before.layout and now.layout not in ("", before.layout):
        changed = [name for name in changed if not name.startswith("the shapes")]
    name = next(iter(changed), "")
    if name.startswith("the shapes"):
        return "its weights have other shapes"
    return name and f"{name} was {old[name]}, and is {new[name]}"


def _other_variables(before: Identity, now: Identity) -> int:
    small = {name: value for name, value in before.variables.items() if abs(value) < _SMALL}
    return sum(now.variables.get(name, value) != value for name, value in small.items())


def _likeness(before: Identity, now: Identity) -> tuple[int, ...]:
    """The folder comes last, since many scripts make a new one at each launch."""
    return (
        not _changed_setting(before, now),
        before.weights == now.weights,
        before.lines == now.lines,
        -_other_variables(before, now),
        before.folder == now.folder,
    )
