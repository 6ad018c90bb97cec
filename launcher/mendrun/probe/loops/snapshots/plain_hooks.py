"""Finds a hand-written training among the rewritten loops, and starts its rescuer."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ... import capabilities as can
from ... import device
from ... import patch_table as table
from ...protocol import NoSnapshots
from ...training.digests import Inputs
from ...training.model_records import Model
from ...training.models import parameters_of
from . import running
from .calls import current_call, what_sets_apart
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
_FEW_UPDATES = 256  # a resume may always repeat so many, such as those of a warm-up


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
            with suppress(CannotSnapshot):  # the first loop will say so
                self._steps.is_repeating = resume.part.earlier_updates > 0
            self._probe.events.step_repeated.listen(self._limit_repeat)
        return self._loader.take_over_script()

    def _leave_to_framework(self) -> None:
        self._resume = None
        self._steps.is_repeating = False
        self._give_up("its framework's loop cannot be made to save")

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._probe.events.stepped.listen(self._check_followed)
        self._running.turn_off()
        self._retire()
        self._state = None

    def _check_followed(self) -> None:
        """Says why there will be no snapshots, at the first step at which that is known."""
        why = "" if self._owner else self._obstacle or self._why_not_followed()
        if why or self._owner:
            self._probe.events.stepped.remove(self._check_followed)
        if why:
            self._probe.link.send(NoSnapshots(why))

    def _why_not_followed(self) -> str:
        levels = self._running.levels
        if not (levels and self._state):
            return _unknown_loop()
        if self._is_too_early:
            steps = self._state.earlier_updates
            return (
                f"a resume would repeat the {steps} steps before {levels[0].site}, which has not"
                " made as many yet"
            )
        if self._steps.updates_made - levels[0].updates_at_entry < _MOST_UNSEEN_STEPS:
            return ""
        return f"{levels[-1].site} makes many updates in one pass, in code that is not followed"

    @property
    def _is_too_early(self) -> bool:
        """A snapshot of the earlier loop costs less so far. Ranks would not agree on a time."""
        assert self._state
        earlier = self._state.earlier_updates
        return earlier > _FEW_UPDATES and self._state.updates < 2 * earlier

    def _new_state(self, top: Level) -> JobState:
        records = list(self._models.records.values())
        earlier = self._state if self._steps.updates_made else None
        if earlier:  # a snapshot that was restored there is no load of the script's
            has_loaded = earlier.has_loaded or any(each.loaded_from for each in records)
        else:
            has_loaded = self._probe.has_read_resume_point or any(r.is_loaded for r in records)
        state = JobState(self._probe, self._positions, top, has_loaded, Members())
        state.folders = list(self._folders.made.values())
        if earlier:
            state.began_at = earlier.began_at
            state.skipped_updates = earlier.skipped_updates
        state.earlier_updates = state.updates
        return state

    def entered(self, level: Level) -> None:
        is_top = len(self._running.levels) == 1
        if is_top:
            level.call = what_sets_apart(call := current_call(), level.site.calls)
            level.site.calls.append(call)
        if is_top and self._steps.updates_made:
            self._positions.let_go()  # a process that has repeated its way here counts alike
        super().entered(level)
        if is_top and self._steps.repeated and self._resume and self._resume.is_on_the_way(level):
            self._resuming(partial(self._check_repeat, level, self._resume.part.earlier_updates))

    def _limit_repeat(self) -> None:
        """Nothing watches these steps, so a job that has missed the loop must not train on."""
        if self._resume and self._steps.repeated > (wanted := self._resume.part.earlier_updates):
            self._refuse(CannotSnapshot(f"it has not come to its loop after {wanted} steps"))

    def _check_repeat(self, level: Level, wanted: int) -> None:
        if (made := self._steps.repeated) != wanted:
            raise CannotSnapshot(f"it has made {made} steps before {level.site}, and not {wanted}")
        # No remedy skips a step there, or scales its rate.
        weights = [w for each in list(self._models.records) for w in parameters_of(each)]
        if not all(device.are_finite(weights)):
            raise CannotSnapshot(f"the training before {level.site} has now ended in NaN")

    def _arrived(self, resume: SnapshotResume) -> None:
        assert self._state
        part = resume.part
        self._trail.lost_by_resume = resume.lost
        self._state.earlier_updates = part.earlier_updates
        self._state.skipped_updates = part.updates
        self._steps.end_repeat(part.lead)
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
                self._probe.events.stepped.listen(self._check_followed)
                self._probe.events.stepped.listen(self._forget_loop)

    def _forget_loop(self) -> None:
        """It trains on in another, so a failure outside the first is not one after its end."""
        self._probe.events.stepped.remove(self._forget_loop)
        for record in list(self._models.records.values()):
            if record.model:
                record.model.loop = None

    def _at_head(self, level: Level) -> None:
        if self._updates == self._probe.updates or self._steps.pending:
            return  # no step ends here
        model = self._models.current
        if self._owner is None:
            if model is self._model and level in self._outside:
                return  # its training is over
            is_idle = self._steps.updates_made == self._running.levels[0].updates_at_entry
            if is_idle or self._is_too_early:
                return
            self._begin_training(model)
        if self._model is None:
            self._model = model
        rescuer = self._rescuer
        writer = self._writer
        if rescuer is None or writer is None or model is not self._model:
            return  # such as a linear probe, which is trained in the middle of a pass
        self._trail.note_head()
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
        self._trail.note_head(is_first=True)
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


def _unknown_loop() -> str:
    from ...training.script.call_stack import current_stack

    stack = current_stack(with_variables=False)
    for code, line in stack.places[::-1]:
        if loops := stack._replace(places=[(code, line)]).loops():
            file = os.path.basename(code.co_filename)
            return f"the loop on line {loops[0].node.lineno} of {file} is not one that is followed"
    return "it trains in no `for` or `while` loop"
