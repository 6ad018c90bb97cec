"""Has a record of each head that follows a step, and builds a snapshot's parts from the last."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from typing import Any, NamedTuple

from ..data.positions import Positions, encoded_passes
from ..files import Place
from ..job_state import JobState
from ..rnn_dropout import rnn_dropout_nodes
from ..running import Level
from ..state import tensors
from ..state.capture import StateNode
from ..state.tensors import TensorTable, WeakTensor
from ..state.values import CannotSnapshot, encode
from ..state.walk import Path, shown
from .host_tensors import HostTensors
from .rank_digests import Digests, are_alike, note_digests
from .rank_file import RankFile, read_rank_file
from .survey import HeadLayout, Survey, Watched, is_large
from .watch import Record, Watch

_HEADS_PER_SURVEY = 512
_MOST_IN_VAIN = 4
_NO_TIME = "its objects are rearranged too often to be followed"


class Statistics(NamedTuple):
    """Has the ids of BatchNorm's running statistics."""

    all: set[int]
    broadcast: set[int]


class LastHead:
    """Says in `problem` why no snapshot of the last head can be made, if that is known."""

    def __init__(
        self,
        state: JobState,
        positions: Positions,
        statistics: Callable[[], Statistics],
        rnn_gpu: Any,
    ) -> None:
        self._rnn_gpu = rnn_gpu
        self._state = state
        self._positions = positions
        self._statistics = statistics
        self.file: RankFile | None = None  # if other ranks may outlive this one
        # Is set where Python may run past an update that its GPU never begins.
        self.wait_for_update: Callable[[], None] | None = None
        self.problem = ""
        self.lasting_problem = ""
        self._has_given_up = False
        self._survey: Survey | None = None
        self._watch: Watch | None = None
        self._record: Record | None = None
        self._earlier: Record | None = None  # of the head before, if Python may run ahead
        self._host: HostTensors | None = None  # likewise
        self._found: dict[Path, WeakTensor] | None = None  # once the loop has been left
        self._samples: dict[Path, Any] = {}  # of each large tensor, as the job went on from there
        self._early: set[Path] = set()
        self.is_learning = False  # which tensors change before the update
        self._digests: Digests = {}
        self._heads = 0  # since the survey
        self._in_vain = 0  # surveys in a row that served one head at most
        self._changes = 0  # of the positions, as of the survey

    # In the training thread.

    def note(self, levels: list[Level], step: int) -> None:
        level = levels[-1]
        passes = self._positions.passes
        position = level.draws.count, passes.open_passes() if passes.for_training else []
        record = None
        self._heads += 1
        is_due = self._heads >= _HEADS_PER_SURVEY and self._state.has_time
        is_same = self._survey and self._survey.level is level
        if self._watch and is_same and not is_due and self._changes == self._positions.changes:
            record = self._watch.record(step, position, self._host is not None)
        if record is None:
            record = self._record_anew(levels, step, position)
        else:
            self._in_vain = 0
        if self._host and record:
            record.host_tensors = self._host.copy()
            self._earlier = self._record
        if self._rnn_gpu and record:
            record.more_nodes = rnn_dropout_nodes(self._rnn_gpu, record.table)
        self._record = record
        if self.file and record and not record.more_nodes:
            self.file.keep_record(step, record.data, record.table.tensors)

    def _record_anew(self, levels: list[Level], step: int, position: Any) -> Record | None:
        if self._survey and self.wait_for_update:
            self.wait_for_update()  # until then, the survey that is about to go may be needed
        if self._has_given_up or self._is_resting:
            self._drop(self.problem or _NO_TIME)
            return None
        self._in_vain = min(self._in_vain + 1, _MOST_IN_VAIN + 9)
        return self._survey_again(levels, step, position)

    @property
    def _is_resting(self) -> bool:
        """Surveys that the very next head outdates come ever more rarely."""
        return self._in_vain > _MOST_IN_VAIN and self._heads < 2 ** (self._in_vain - _MOST_IN_VAIN)

    def _survey_again(self, levels: list[Level], step: int, position: Any) -> Record | None:
        self._drop(_NO_TIME)
        self._heads = 0
        if not self._state.has_time:
            return None
        try:
            with self._state.timed():
                statistics = self._statistics()
                survey = Survey(self._state, levels, self._early, statistics.all)
                if self.file:
                    note_digests(self._digests, survey, step, statistics.broadcast)
                    self.file.keep_layout(step, survey.layout, self._digests)
        except CannotSnapshot as why:
            self.problem = self.lasting_problem = str(why)
            return None
        self._survey = survey
        count_of = self._positions.count_of
        self._watch = Watch(survey.holders, survey.sampled, count_of, survey.optimizer_states)
        self._host = HostTensors(survey.large) if self.wait_for_update else None
        survey.let_go()
        self.is_learning = True
        self._changes = self._positions.changes
        self.problem = self.lasting_problem = ""
        return self._watch.record(step, position, is_kept=False)

    def before_update(self) -> None:
        if not (self.is_learning and self._survey and self._watch):
            return None
        try:
            with self._state.timed():
                early = self._survey.early_tensors()
            self.is_learning = False  # only now: a rescue has to look itself if the GPU is stuck
        except CannotSnapshot as why:
            self._has_given_up = True
            self.lasting_problem = str(why)
            return self._drop(str(why))
        if early:
            self._early |= early
            self._drop(f"{shown(min(early, key=len))} had changed since the last step")
        return None

    def _drop(self, problem: str) -> None:
        self.problem = problem
        self._survey = self._watch = self._record = self._found = None
        self._earlier = self._host = None
        self._samples = {}
        self.is_learning = False

    def seal(self, level: Level | None = None, goes_on: bool = False) -> None:
        """Takes a last look, and lets go of the job's objects. It is for when the loop is left.

        A job that `goes_on` may change any tensor, as an evaluation does that merges an adapter.
        """
        if self._watch and self._survey and level in (None, self._survey.level):
            self.before_update()
        if self._watch and self._survey and level in (None, self._survey.level):
            earlier = self._watch.objects_at_head()
            self._watch = None
            try:
                with self._state.timed():
                    self._found = self._survey.tensors_now(earlier)
                    self._samples = self._survey.samples(self._found) if goes_on else {}
            except (CannotSnapshot, RuntimeError) as why:
                self._drop(str(why))

    def let_go(self, level: Level) -> None:
        """Forgets a loop that was left after an update."""
        if self._survey and self._survey.level is level:
            self._drop("its loop was left in the middle of a pass")

    # In a rescue's thread.

    def own_part(
        self, step: int, table: TensorTable, has_run_ahead: bool
    ) -> tuple[list[Place], list[StateNode]]:
        """Puts the tensors in the table, where `other_part` finds them too."""
        self.seal()
        survey, found = self._survey, self._found
        record = next((r for r in (self._record, self._earlier) if r and r.step == step), None)
        if not (survey and record and found is not None):
            raise CannotSnapshot(self.problem or _NO_TIME)
        survey.check_unchanged(found)
        has_run_ahead |= record is self._earlier
        copies = self._host_copies(record) if has_run_ahead else {}
        moved = survey.moved.on_host()
        self._names = {}
        for node in filter(is_large, survey.layout.nodes):
            tensor = found[node.path].get() if node.path in found else None
            tensor = moved.get(node.path, tensor)
            if tensor is None:
                raise CannotSnapshot(f"its loop is over, and {shown(node.path)} has been freed")
            if has_run_ahead:
                survey.check_in_place(node.path, tensor)
            self._names[node.path] = table.put(copies.get(node.path, tensor))["name"]
        at_head = zip(survey.sampled_paths, record.samples)  # noqa: B905
        for path, sample in (*at_head, *self._samples.items()):
            if not tensors.are_equal(
                sample, tensors.first_values(table.tensors[self._names[path]])
            ):
                raise CannotSnapshot(f"{shown(path)} has changed since the last step")
        if any(tensor._version != version for tensor, version in record.versions):
            raise CannotSnapshot("a tensor has changed since the last step")
        table.tensors.update({**survey.table.tensors, **record.table.tensors})
        places, nodes = self._built(survey.layout, marshal.loads(record.data))
        return places, [*nodes, *record.more_nodes, *survey.digests]

    def _host_copies(self, record: Record) -> dict[Path, Any]:
        assert self._host
        if left_out := self._host.left_out:
            raise CannotSnapshot(f"{shown(left_out[0])} may have changed since the last step")
        return self._host.rebuilt(record.host_tensors)

    def other_part(self, path: str, step: int) -> tuple[list[Place], list[StateNode]]:
        """Builds the part of the rank with that file, with this rank's large tensors."""
        layout, digests, copies = read_rank_file(path, step)
        for node in filter(is_large, layout.nodes):
            own, other = (each.get(repr(node.path), {}) for each in (self._digests, digests))
            if node.path not in self._names or not are_alike(own, other):
                raise CannotSnapshot(f"{shown(node.path)} differs from rank to rank")
        return self._built(layout, copies)

    def _built(self, layout: HeadLayout, copies: Any) -> tuple[list[Place], list[StateNode]]:
        (count, passes), plain, encoded = copies
        *outer, place = layout.places
        nodes = [self._with_name(node) if is_large(node) else node for node in layout.nodes]
        nodes += filter(None, map(_node_of, layout.watched, [*plain, *encoded]))
        draws = {**place.draws, "count": count, **encoded_passes(passes)}
        return [*outer, place._replace(draws=draws)], nodes

    def _with_name(self, node: StateNode) -> StateNode:
        described = {key: each for key, each in node.data["tensor"].items() if key != "large"}
        return node._replace(data={"tensor": {**described, "name": self._names[node.path]}})


def _node_of(watched: Watched, value: Any) -> StateNode | None:
    node = watched.node
    if watched.is_plain:
        data = encode(value, _refuse)
        if "'bytes'" in repr(data):  # marshal makes them of an array that has come to be in a list
            raise CannotSnapshot(f"{shown(node.path)} could not be copied")
        return None if repr(value) == watched.unchanged else node._replace(data=data)
    if node.kind == "iterator":
        return node._replace(data={**node.data, "count": value})
    return node._replace(data=node.data + value if watched.is_appended_to else value)


def _refuse(_: Any) -> None:
    raise CannotSnapshot("marshal holds no tensor")
