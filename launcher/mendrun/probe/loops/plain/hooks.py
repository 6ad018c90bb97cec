"""Acts as the rewritten loops begin, come to a head and end: it resumes, and starts the rescuer."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ... import capabilities as can
from ... import patch_table as table
from ...context import Probe
from ...events import Subscriptions
from ...protocol import NoSnapshots, SnapshotRefused
from ...training.digests import Inputs
from ...training.model_records import Model
from ...training.models import Models
from ...training.steps import Steps
from ...training.trail import TrailRecorder
from . import running
from .job_state import JobState
from .positions import Positions, random_now
from .running import Level, RunningLoops, Site
from .source.loading import RewritingLoader
from .state.values import CannotSnapshot

if TYPE_CHECKING:
    from ...rescue.rescuer import Rescuer
    from .loop import PlainLoop
    from .resume import SnapshotResume

_MOST_UNSEEN_STEPS = 64  # before the first head


class PlainLoopHooks:
    """Is made before the job imports anything."""

    def __init__(self, probe: Probe, models: Models, steps: Steps, trail: TrailRecorder) -> None:
        self._probe = probe
        self._models = models
        self._steps = steps
        self._trail = trail
        self._running = RunningLoops(probe, steps, Positions(probe, trail.data), self)
        running.HOOKS = self._running
        self._state: JobState | None = None
        self._resume: SnapshotResume | None = None
        self._rescuer: Rescuer | None = None
        self._loop: PlainLoop | None = None
        self._model: Model | None = None  # that the rescuer is for
        self._owner: Level | None = None  # the outermost loop of its training
        self._outside: list[Level] = []  # the loops of folds or trials around that
        self._limit = ""  # as the supervisor was last told
        self._updates = 0  # at the last head that ended a step
        self._obstacle = ""
        self._learning = Subscriptions()
        self._learning.add(probe.events.about_to_update, self._before_update)
        self._learning.add(probe.events.changing_weights, self._before_update)
        self._learning.add(probe.events.stepped, self._before_update)  # without an optimizer
        codes = [RunningLoops.get.__code__, RunningLoops.before_draw.__code__]
        probe.patcher.use(table.SKIP_CODE, lambda skip_code: list(map(skip_code, codes)))
        probe.events.loop_replaced.listen(self._leave_to_framework)
        probe.events.stepped.listen(self._check_followed)
        self._loader = RewritingLoader(probe, running.__name__)

    def follow_orders(self) -> None:
        """Acts just before the script's first line. A standby worker has its orders only now."""
        orders = self._probe.orders
        if not orders.snapshots:
            return self._running.turn_off()
        if orders.resume and orders.resume.is_snapshot:
            from .resume import SnapshotResume

            self._resume = SnapshotResume(self._probe, orders.resume.path, self._running.positions)
        return self._loader.take_over_script()

    def _leave_to_framework(self) -> None:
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

    # What RunningLoops calls.

    def is_awaited(self, site: Site, visit: int) -> bool:
        resume = self._resume
        levels = self._running.levels
        return bool(resume and self._resuming(lambda: resume.is_awaited(site, visit, levels)))

    def entered(self, level: Level) -> None:
        *outer, _ = self._running.levels
        resume = self._resume
        level.optimizers_before = self._models.optimizers_made
        try:
            if outer and self._state:
                self._state.note_entry(level)
            else:
                self._state = JobState(
                    self._probe, self._running.positions, level, self._has_loaded
                )
        except CannotSnapshot as why:
            return self._refuse(why) if resume else self._give_up(str(why))
        if resume and resume.is_awaited(level.site, level.visit, outer):
            return self._resuming(lambda: resume.enter(level))  # type: ignore[no-any-return]
        level.entry_random = random_now(self._probe)
        return None

    @property
    def _has_loaded(self) -> bool:
        is_loaded = any(record.is_loaded for record in self._models.records.values())
        return is_loaded or self._probe.has_read_resume_point

    def at_head(self, level: Level, iterator: Any) -> None:
        if self._resume and self._resume.is_on_the_way(level):
            return self._skip(self._resume, level, iterator)
        if self._updates != self._probe.updates and not self._steps.has_pending:
            self._end_step(level)
        if level.has_inner:
            self._note_outer_head(level)
        return None

    def _note_outer_head(self, level: Level) -> None:
        try:
            if self._state:
                self._state.note_outer_head(self._running.levels)
        except CannotSnapshot:  # a snapshot will say what cannot be saved
            level.head_state = None

    def left(self, level: Level, error: BaseException | None) -> None:
        if self._resume and self._resume.is_on_the_way(level) and error is None:
            self._refuse(CannotSnapshot(f"{level.site} has ended before the snapshot's place"))
        if self._loop and self._updates == self._probe.updates:
            self._loop.last_head.seal(level)
        elif self._loop:
            self._loop.last_head.let_go(level)
        if self._rescuer and self._loop and level is self._owner:
            self._owner = None
            self._loop.gradients.end()
            self._rescuer.after_loop(error)

    def failed(self, error: Exception) -> None:
        """An object that cannot be looked into costs the job its snapshots, and nothing else."""
        if self._resume:
            self._refuse(error)
        self._give_up(f"looking at its objects raised {error!r}"[:200])

    # Rescues.

    def _end_step(self, level: Level) -> None:
        model = self._models.current
        if self._owner is None and model is self._model and level in self._outside:
            return  # its training is over
        if self._owner is None:
            self._begin_training(model)
        self._model = self._model or model
        if not (self._rescuer and self._loop) or model is not self._model:
            return  # such as a linear probe, which is trained in the middle of a pass
        self._updates = self._probe.updates
        self._trail.first_loaded = None
        self._rescuer.boundary.before_update()  # which a job without an optimizer never calls
        self._loop.gradients.at_head()
        self._loop.last_head.note(self._running.levels, self._probe.step)
        if self._loop.last_head.is_learning:
            self._learning.start()
        if level.has_inner:
            self._loop.last_head.seal()  # the next pass may replace the model
        self._rescuer.after_step()
        if self._limit != self._loop.mid_step_obstacle:
            self._limit = self._loop.mid_step_obstacle
            self._probe.link.send(NoSnapshots(self._limit, only_in_mid_step=True))

    def _begin_training(self, model: Model | None) -> None:
        from ...rescue.rescuer import Rescuer
        from .last_head.rank_file import RankFile
        from .loop import PlainLoop

        self._retire()
        assert self._state
        if not self._probe.patcher.is_on(can.SNAPSHOTS):
            return self._give_up("this torch lacks a name that snapshots need")
        try:
            self._loop = loop = PlainLoop(self._probe, self._models, self._running, self._state)
        except CannotSnapshot as why:
            return self._give_up(str(why))
        self._model = model
        self._owner = self._outermost_of(model)
        self._outside = self._running.levels[: self._running.levels.index(self._owner)]
        self._rescuer = Rescuer(self._probe, self._models, loop, self._trail)
        self._probe.events.batch_loaded.listen(self._note_batch)
        self._trail.losses_under_way = self._steps.losses_under_way
        if loop.world_size > 1 and loop.is_replicated():
            loop.last_head.file = RankFile(self._rescuer.random.path)
        return None

    def _note_batch(self, _: Any, batch: Any) -> None:
        if self._trail.first_loaded is None and self._owner:
            self._trail.first_loaded = Inputs(batch)

    def _before_update(self) -> None:
        self._learning.stop()
        if self._loop:
            self._loop.last_head.before_update()

    def _outermost_of(self, model: Model | None) -> Level:
        """Passes over the loops of folds or trials, inside which its optimizer was made."""
        levels = self._running.levels
        lead = model and model.lead()
        made = lead.number if lead else self._models.optimizers_made - 1
        return next((each for each in levels if each.optimizers_before > made), levels[0])

    def _retire(self) -> None:
        if self._rescuer:
            self._rescuer.retire()
        if self._loop:
            self._loop.gradients.end()
        self._rescuer = self._loop = self._model = self._owner = None
        self._probe.events.batch_loaded.remove(self._note_batch)
        self._trail.first_loaded = None

    # Resuming.

    def _skip(self, resume: SnapshotResume, level: Level, iterator: Any) -> None:
        state = self._state
        assert state
        if self._resuming(lambda: resume.skip(level, iterator, state)):
            self._resume = None
            state.began_at = resume.part.began_at
            for record in list(self._models.records.values()):
                record.is_loaded = True
            self._begin_training(None)
            self._note_outer_head(level)  # it is not known yet whether a loop lies inside

    def _resuming(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as why:  # the job must not train on from a half-restored state
            return self._refuse(why)

    def _refuse(self, why: Exception) -> None:
        """Waits to be ended, so that the job writes nothing."""
        link = self._probe.link
        request = link.new_id()
        link.send(
            SnapshotRefused(request, str(why) if isinstance(why, CannotSnapshot) else repr(why))
        )
        link.wait_for_reply(request)
        os._exit(1)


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
