"""Finds a hand-written training among the rewritten loops, and starts its rescuer."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ... import capabilities as can
from ... import patch_table as table
from ...protocol import NoSnapshots
from ...training.digests import Inputs
from ...training.model_records import Model
from . import running
from .heads import LoopHeads, Observers
from .job_state import JobState
from .output_folders import OutputFolders
from .running import Level, RunningLoops
from .source.loading import RewritingLoader
from .state.members import Members
from .state.values import CannotSnapshot

if TYPE_CHECKING:
    from ...rescue.rescuer import Rescuer
    from .resume import SnapshotResume
    from .writer import SnapshotWriter

_MOST_UNSEEN_STEPS = 64  # before the first head


class PlainLoopHooks(LoopHeads):
    """Is made before the job imports anything."""

    def __init__(self, observers: Observers) -> None:
        super().__init__(observers)
        probe = observers.probe
        running.HOOKS = self._running
        self._observers = observers
        self._rescuer: Rescuer | None = None
        self._model: Model | None = None  # that the rescuer is for
        self._owner: Level | None = None  # the outermost loop of its training
        self._outside: list[Level] = []  # the loops of folds or trials around that
        self._limit = ""  # as the supervisor was last told
        self._obstacle = ""
        self._folders = OutputFolders(probe)
        codes = [RunningLoops.get.__code__, RunningLoops.at_head.__code__]
        probe.patcher.use(table.SKIP_CODE, lambda skip_code: list(map(skip_code, codes)))
        probe.events.loop_replaced.listen(self._leave_to_framework)
        probe.events.stepped.listen(self._check_followed)
        self._loader = RewritingLoader(probe, running.__name__)

    def follow_orders(self, resume: SnapshotResume | None) -> None:
        if not self._probe.orders.snapshots:
            return self._running.turn_off()
        self._resume = resume
        if resume:
            resume.folders = self._folders
        return self._loader.take_over_script()

    def _leave_to_framework(self) -> None:
        self._resume = None
        self._give_up("its framework's loop cannot be made to save")

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._probe.events.stepped.listen(self._check_followed)
        self._running.turn_off()
        self._retire()
        self._state = None

    def _check_followed(self) -> None:
        """Says why there will be no snapshots, at the first step at which that is known."""
        if not (self._obstacle or self._rescuer):
            if self._running.levels and self._probe.updates < _MOST_UNSEEN_STEPS:
                return
            self._obstacle = _why_not_followed(self._running.levels)
        self._probe.events.stepped.remove(self._check_followed)
        if not self._rescuer:
            self._probe.link.send(NoSnapshots(self._obstacle))

    def _new_state(self, top: Level) -> JobState:
        is_loaded = any(record.is_loaded for record in self._models.records.values())
        has_loaded = is_loaded or self._probe.has_read_resume_point
        state = JobState(self._probe, self._positions, top, has_loaded, Members())
        state.set_up += self._folders.nodes()
        return state

    def _arrived(self) -> None:
        self._begin_training(None)

    def left(self, level: Level, error: BaseException | None) -> None:
        if self._rescuer and error is None:  # a rescue cannot go back into a loop that was left
            self._rescuer.boundary.wait_for_queued_update()
        super().left(level, error)
        if self._rescuer and self._writer and level is self._owner:
            self._owner = None
            self._writer.gradients.end()
            self._rescuer.after_loop(error)
            if not self._outside:
                self._probe.events.stepped.listen(self._tell_of_later_loop)

    def _tell_of_later_loop(self) -> None:
        self._probe.events.stepped.remove(self._tell_of_later_loop)
        self._probe.link.send(NoSnapshots("only its first loop is followed, and it is in a second"))

    def _at_head(self, level: Level) -> None:
        if self._updates == self._probe.updates or self._steps.pending:
            return  # no step ends here
        model = self._models.current
        if self._owner is None:
            if model is self._model and level in self._outside:
                return  # its training is over
            self._begin_training(model)
        if self._model is None:
            self._model = model
        rescuer = self._rescuer
        writer = self._writer
        if rescuer is None or writer is None or model is not self._model:
            return  # such as a linear probe, which is trained in the middle of a pass
        self._trail.first_loaded = None
        if not rescuer.boundary.has_updated:  # as in a job without an optimizer
            rescuer.boundary.before_update()
        self._keep_head(writer, level)
        rescuer.after_step()
        if self._limit or writer.gradients.lasting or writer.last_head.lasting_problem:
            self._tell_limit(writer)

    def _tell_limit(self, writer: SnapshotWriter) -> None:
        if self._limit != writer.mid_step_obstacle:
            self._limit = writer.mid_step_obstacle
            self._probe.link.send(NoSnapshots(self._limit, only_in_mid_step=True))

    def _begin_training(self, model: Model | None) -> None:
        from ...rescue.rescuer import Rescuer
        from .plain_loop import PlainLoop

        self._retire()
        assert self._state
        if not self._probe.patcher.is_on(can.SNAPSHOTS):
            return self._give_up("this torch lacks a name that snapshots need")
        try:
            loop = PlainLoop(self._observers, self._running, self._state)
        except CannotSnapshot as why:
            return self._give_up(str(why))
        self._writer = loop.writer
        self._model = model
        self._owner = self._outermost_of(model)
        self._outside = self._running.levels[: self._running.levels.index(self._owner)]
        self._rescuer = Rescuer(self._probe, self._models, loop, self._trail)
        self._probe.events.batch_loaded.listen(self._note_batch)
        self._trail.losses_under_way = self._steps.losses_under_way
        self._prepare_for_lost_ranks(loop.writer, self._rescuer)
        return None

    def _note_batch(self, _: Any, batch: Any) -> None:
        if self._trail.first_loaded is None and self._owner:
            self._trail.first_loaded = Inputs(batch)

    def _outermost_of(self, model: Model | None) -> Level:
        """Passes over the loops of folds or trials, inside which its optimizer was made."""
        levels = self._running.levels
        lead = model and model.lead()
        made = lead.number if lead else self._models.optimizers_made - 1
        return next((each for each in levels if each.optimizers_before > made), levels[0])

    def _retire(self) -> None:
        if self._rescuer:
            self._rescuer.retire()
        if self._writer:
            self._writer.gradients.end()
        self._rescuer = self._writer = self._model = self._owner = None
        self._probe.events.batch_loaded.remove(self._note_batch)
        self._trail.first_loaded = None


def _why_not_followed(levels: list[Level]) -> str:
    from ...training.script.call_stack import current_stack

    if levels:
        return f"{levels[-1].site} makes many updates in one pass, in code that is not followed"
    stack = current_stack(with_variables=False)
    for code, line in stack.places[::-1]:
        if loops := stack._replace(places=[(code, line)]).loops():
            file = os.path.basename(code.co_filename)
            return f"the loop on line {loops[0].node.lineno} of {file} is not one that is followed"
    return "it trains in no `for` or `while` loop"
