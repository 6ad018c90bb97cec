"""Takes a relaunched job to a snapshot's place, and puts its state back.

The script's set-up runs again. In each loop on the way, the finished passes are skipped, and the
pass that was under way runs as far as the next loop. At the innermost head, the state is restored.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from contextlib import suppress
from types import GeneratorType
from typing import Any

from ...context import Probe, distributed_world_size
from ...protocol import changed_aspects
from .calls import current_call, fits
from .data.passes import set_random
from .data.positions import Positions
from .files import Place, RankPart, read_places, read_tensors
from .job_state import FROZEN, JobState
from .output_folders import files_to_bring, link_or_copy
from .rnn_dropout import restore_rnn_dropout
from .running import Level, Site
from .state.capture import StateNode
from .state.generators import ResumedGenerators
from .state.members import dict_of, is_zero_3
from .state.restore import MISSING, Restorer
from .state.tensors import TensorTable
from .state.values import CannotSnapshot
from .state.walk import shown
from .written_files import WrittenFiles

_LOSS_SCALE = {"loss_scaler", "loss_scale_config", "cur_scale", "_scale", "_growth_tracker"}


class SnapshotResume:
    """Serves one rank, from its start until it has arrived. Its methods raise CannotSnapshot."""

    def __init__(
        self, probe: Probe, folder: str, positions: Positions, is_extra: bool = False
    ) -> None:
        """One that `is_extra` goes with a framework's checkpoint, which has the weights."""
        self._is_extra = is_extra
        self._probe = probe
        self._folder = folder
        self._positions = positions
        self._read: tuple[int, RankPart, int] | None = None
        self.lost: Callable[[], str] = str  # says, at the first update, what is not restored
        self._table: TensorTable | None = None
        self._drafts: dict[int, Any] = {}
        self._levels: list[Level] = []  # those on the way that it has entered
        self._skipped = 0  # how many of them it has skipped the passes of
        self._files = None if is_extra else WrittenFiles(probe, lambda: self.part.began_at)
        with suppress(CannotSnapshot):  # the first loop will say so
            _ = self.part  # before a loader starts its workers

    @property
    def part(self) -> RankPart:
        """Reads the part anew once the process has come to know its rank."""
        rank = self._probe.rank
        if self._read is None or self._read[0] != rank:
            self._read = (rank, *read_places(self._folder, rank))
            draws = self._read[1].places[-1].draws
            # The training that is repeated on the way may start a loader's persistent workers.
            later = {"workers": ()} if self._read[1].earlier_updates else {}
            self._positions.expect({**draws, **later})
        return self._read[1]

    def is_awaited(self, site: Site, visit: int, levels: list[Level]) -> bool:
        places = self.part.places[len(levels) :]
        is_on_the_way = levels == self._levels and self._skipped == len(levels) and bool(places)
        if not (is_on_the_way and places[0].loop == site.name):
            return False
        return fits(places[0].call, current_call()) if places[0].call else places[0].visit == visit

    def enter(self, level: Level) -> None:
        """Gives the loop's iterator the draws of earlier loops, and the random state of then."""
        if (size := distributed_world_size()) != self.part.world_size:
            raise CannotSnapshot(f"it is of {self.part.world_size} ranks, and the job has {size}")
        place = self.part.places[len(self._levels)]
        if self.part.earlier_updates and not self._levels:
            self._positions.start_workers_anew(self.part.places[-1].draws)
        if level.is_bare and level.numbers is not None and place.first_number is not None:
            level.numbers = _reaching(level.numbers, place.first_number, place.draws["count"])
        for iterator, position in zip(level.iterators, place.draws.get("iterators", ())):  # noqa: B905
            if position:
                self._positions.at_position(iterator, position, is_new=False)
        level.call = place.call
        level.entry_random = place.entry_random
        set_random(level.entry_random)
        self._levels.append(level)

    def is_on_the_way(self, level: Level) -> bool:
        return level in self._levels

    def skip(self, level: Level, iterator: Any, state: JobState) -> bool:
        """Acts at a head of a loop on the way. Returns whether the job has arrived."""
        if self._skipped == len(self._levels):
            raise CannotSnapshot(f"a pass of {level.site} has not come to the loop inside it")
        place = self.part.places[self._skipped]
        self._skipped += 1
        is_last = self._skipped == len(self.part.places)

        def restorer() -> Restorer:
            roots = state.roots(level)
            return Restorer(roots, state.members, state.start, self._tensors(), self._drafts)

        self.end_opening(state)
        self._check_frozen(place, state)
        self._undo_own_resume(place, restorer(), state)
        if is_last:
            self._give_meters_their_counts(restorer(), state)
        self._skip_passes(level, iterator, place)
        if is_last:
            self._arrive(restorer, place)
            self._compare_digests(level, state)
            self._bring_files_along(state)
            self._finish([slot.value for slot in state.slots(level)])
        else:
            restorer().restore(place.head_nodes, is_final=False)
            level.has_inner = True
            level.made_earlier = set(self._drafts)
            level.head_state = (
                (place.head_nodes, self._own_copy(place)) if place.head_nodes else None
            )
            level.head_random = place.head_random
            if place.head_random:
                set_random(place.head_random)
            if self._files:
                state.open_files.flush()
                self._files.appends.start()
        return is_last

    def end_opening(self, state: JobState) -> None:
        """Acts when a pass's opening code has come to the loop inside it, or has raised."""
        if self._files:
            state.open_files.flush()
            self._files.appends.stop()

    def _compare_digests(self, level: Level, state: JobState) -> None:
        nodes = self.part.nodes
        if not any(node.kind in ("opaque", "carried") for node in nodes):
            return
        slots = state.slots(level, state.dead_paths(level))
        generators = ResumedGenerators(nodes, slots, self._positions.count_of)
        paths = state.opaque.not_restored([n for n in nodes if n.kind == "opaque"], slots)
        paths += generators.changed()

        def lost() -> str:
            paths.extend(generators.changed())  # the failed step may have drawn before its update
            generators.let_go()
            return f"{shown(paths[0])} had changed, and a snapshot cannot hold it" if paths else ""

        self.lost = lost

    def _bring_files_along(self, state: JobState) -> None:
        earlier = list(self.part.places[0].folders)
        for old, new in files_to_bring(self._probe, earlier, state.folders, self.part.began_at):
            if not os.path.lexists(new):
                link_or_copy(self._probe, old, new)
            elif self._files and os.path.isfile(new):
                self._files.put_back_later(new, old)

    def _finish(self, objects: list[Any]) -> None:
        self._positions.arrive()
        for optimizer in {id(each): each for each in objects if is_zero_3(each)}.values():
            optimizer.checkpoint_event_prologue()  # these gather the weights from their shards
            optimizer.checkpoint_event_epilogue()
        if self._files:
            self._files.put_back([each for each in objects if isinstance(each, io.IOBase)])

    @property
    def _must_be_alike(self) -> bool:
        """A remedy may change the weights' precision or the loader's workers."""
        orders = self._probe.orders
        is_forced = orders.resume is not None and orders.resume.is_forced
        return self.part.remedies == orders.remedies and not is_forced

    def _check_frozen(self, place: Place, state: JobState) -> None:
        """They are not saved, so the set-up must have made them again."""
        if self._is_extra or not self._must_be_alike:
            return
        saved = {node.path for node in self.part.nodes}
        for path, kind, _, checksum in place.set_up:
            is_other = state.start.signatures.get(path, checksum) != checksum
            if kind == FROZEN and is_other and path not in saved:
                raise CannotSnapshot(f"the frozen weight {shown(path)} is not as before")

    def _undo_own_resume(self, place: Place, restorer: Restorer, state: JobState) -> None:
        """A script that has loaded another checkpoint than before would skip batches for that."""
        numbers = [each for each in place.set_up if each.kind != FROZEN]
        if self._changed_aspects:  # a remedy may have turned a switch
            numbers = [each for each in numbers if type(each.data) is not bool]
        loaded = [n for n in numbers if self.part.has_loaded or state.has_loaded_at(n.path)]
        restorer.restore(loaded, is_final=False)
        if loaded:
            state.set_up = place.set_up

    @property
    def _changed_aspects(self) -> frozenset[str]:
        return changed_aspects(self.part.remedies, self._probe.orders.remedies)

    def _tensors(self) -> TensorTable:
        if self._table is None:
            assert self._read
            self._table = read_tensors(self._folder, self._read[0], self._read[2])
        return self._table

    def _own_copy(self, place: Place) -> TensorTable:
        """Keeps a head's tensors for the next snapshot, and lets go of their file."""
        text = repr([node.data for node in place.head_nodes])
        named = self._tensors().tensors.items()
        return TensorTable({name: each.clone() for name, each in named if f"'{name}'" in text})

    def _give_meters_their_counts(self, restorer: Restorer, state: JobState) -> None:
        """A generator that logs as it is drawn from may divide by them."""
        known = state.start.signatures
        is_new = [node for node in self.part.nodes if node.path[:2] not in known]
        counts = [node for node in is_new if _is_count(node) and not _is_data(node, restorer)]
        restorer.restore(counts, is_final=False)

    def _skip_passes(self, level: Level, iterator: Any, place: Place) -> None:
        draws = dict(place.draws)
        numbers = level.numbers
        if numbers is not None and place.first_number is not None:
            # A script that resumes by itself has moved its range's start.
            wanted = place.first_number + draws["count"] * numbers.step
            draws["count"], rest = divmod(wanted - numbers.start, numbers.step)
            if rest or draws["count"] < 0:
                raise CannotSnapshot(f"{level.site} does not come to {wanted}")
        if iterator is None:
            level.draws.count = draws["count"]
            return
        try:
            has_all = self._positions.draw_up_to(iterator, level.draws, draws)
        except Exception as error:  # the job's own code, which may raise anything
            raise CannotSnapshot(f"skipping the passes of {level.site} raised {error!r}") from None
        if not has_all:
            raise CannotSnapshot(f"{level.site} has fewer passes than before")

    def _arrive(self, restorer: Callable[[], Restorer], place: Place) -> None:
        part = self.part
        nodes = part.nodes
        if self._changed_aspects:
            nodes = [node for node in nodes if node.origin != "opening"]
        if "arithmetic" in self._changed_aspects:
            nodes = [node for node in nodes if _LOSS_SCALE.isdisjoint(node.path)]
        counted = {node.path: node for node in nodes if node.kind == "iterator"}
        for path, node in counted.items():
            if not any(path[:end] in counted for end in range(len(path))):  # which draws from it
                self._draw_again(node, restorer())
        first_batches = ("", *self._positions.data.first_batches())
        if self._must_be_alike and place.first_batch not in first_batches:
            raise CannotSnapshot("its DataLoader gives other batches than before")
        _check_generators(nodes, restorer())
        restorer().restore(nodes, is_final=True)
        set_random(part.random)
        restore_rnn_dropout(nodes, self._tensors())

    def _draw_again(self, node: StateNode, restorer: Restorer) -> None:
        live = restorer.find(node.path)
        if restorer.find(node.path[:-1]) is MISSING or restorer.is_in_generator(node.path):
            return
        try:
            is_new = not restorer.is_same_object(node, live)
            iterator = self._positions.at_position(live, node.data, is_new)
        except Exception as error:  # the job's own code, which may raise anything
            raise CannotSnapshot(
                f"drawing from {shown(node.path)} again raised {error!r}"
            ) from None
        if iterator is not None and iterator is not live:
            restorer.replace(node.path, iterator)


def _reaching(numbers: range, first: int, count: int) -> range:
    """Undoes what the job's own resume has cut off. A loop that was left gets no further pass."""
    wanted = range(first + count * numbers.step, numbers.stop, numbers.step)
    if not wanted:
        return wanted
    return numbers if wanted[0] in numbers else range(first, numbers.stop, numbers.step)


def _check_generators(nodes: list[StateNode], restorer: Restorer) -> None:
    """One whose draws were not counted may have been left behind, which its counters show."""
    counted = {node.path for node in nodes if node.kind == "iterator"}
    for node in (each for each in nodes if type(each.data) is int):
        path = node.path
        is_counted = any(path[:end] in counted for end in range(len(path)))
        is_variable = type(restorer.find(path[:-1])) is GeneratorType
        if is_variable and not is_counted and restorer.find(path) != node.data:
            raise CannotSnapshot(f"the generator {shown(path[:-1])} is not where it was")


def _is_count(node: StateNode) -> bool:
    return node.kind in ("value", "container", "object") and "'tensor'" not in repr(node.data)[:12]


def _is_data(node: StateNode, restorer: Restorer) -> bool:
    """Tells whether it lies in a loader or a sampler, whose counts the skipping must make."""
    holders = (restorer.find(node.path[:end]) for end in range(2, len(node.path)))
    return any(hasattr(type(each), "__iter__") and dict_of(each) for each in holders)
