"""What a framework's hooks call as its training loop is called, steps and ends."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import capabilities as can
from ..context import Probe
from ..hooks import Call
from ..protocol import Reply, TrainingEnded
from ..training.models import Models
from ..training.script.call_stack import OuterObjects
from ..training.trail import TrailRecorder
from .snapshots.start import Snapshots
from .training_loop import FollowedLoop, FrameworkLoop

if TYPE_CHECKING:
    from ..rescue.rescuer import Rescuer
    from .snapshots.frameworks.hooks import FrameworkSnapshots


class LoopDriver:
    """Hands each training its own checkpoint, ends one that had ended, and runs its rescuer."""

    def __init__(
        self,
        probe: Probe,
        models: Models,
        trail: TrailRecorder,
        resume_parameter: str,
        snapshots: Snapshots,
    ) -> None:
        self._probe = probe
        self._models = models
        self._trail = trail
        self._parameter = resume_parameter
        self.training = Reply(0)  # what the supervisor said of the last call
        self.rescuer: Rescuer | None = None
        self._loop: FrameworkLoop | None = None
        self._has_ended = False
        self._updates = 0  # as the loop began
        self._all_snapshots = snapshots
        self._snapshots: FrameworkSnapshots | None = None
        self.follows_snapshot = False  # so the framework's own resume needs no repair

    def called(self, call: Call, model: Any, settings: dict[str, Any], folder: str) -> bool:
        """Returns whether this call is handed the resume point, whether or not the script would."""
        self._probe.rejoin()
        self.training = self._models.begin_training(model, settings, folder)
        resume = self._probe.orders.resume
        if not (resume and resume.in_process):
            return False
        if self.training.resumes:
            call.set(self._parameter, resume.path)
        elif call.get(self._parameter) == resume.path:
            call.set(self._parameter, None)  # the script hands its option to each of its trainings
        return self.training.resumes

    def prepare(self, loop: FollowedLoop, call: Call) -> None:
        """Has the loops that this call is about to run report their heads."""
        self._snapshots = self._all_snapshots.for_frameworks()
        if self._snapshots:
            self._snapshots.prepare(loop, loads=bool(call.get(self._parameter)))

    def after_load(self, loop: FollowedLoop) -> None:
        if self._snapshots:
            self._snapshots.after_load(loop)

    def begin(self, loop: FrameworkLoop | None, can_resume: bool = True) -> None:
        """Starts to follow a loop that has loaded its checkpoint.

        None is one that is no training.
        """
        self._probe.events.loop_replaced.fire()
        self.rescuer = None
        self._loop = loop
        self._has_ended = False
        outer = OuterObjects()
        self._updates = self._probe.updates
        self._trail.objects = lambda: {**outer.alive(), **(loop.objects() if loop else {})}
        self._trail.lost_by_resume = loop.lost_by_resume if loop else str
        self._trail.settings = loop.settings if loop else dict
        self._probe.events.training_may_begin.fire()
        self._probe.events.may_be_saving.listen(self._note_if_stopping)
        if loop and can_resume and self._can_rescue():
            from ..rescue.rescuer import Rescuer

            self._probe.rejoin()
            self.rescuer = Rescuer(self._probe, self._models, loop, self._trail)
        followed = loop if isinstance(loop, FollowedLoop) else None
        snapshots = self._snapshots
        self.follows_snapshot = bool(
            snapshots and snapshots.begin(followed, self.rescuer, self.training)
        )

    def _can_rescue(self) -> bool:
        orders = self._probe.orders
        is_wanted = orders.rescue_signals is not None and orders.framework_rescues
        return is_wanted and self._probe.patcher.is_on(can.RESCUE)

    def restore(self) -> None:
        """Has the loop finish its resume, just before its first step."""
        if self.follows_snapshot:
            return
        resume = self._probe.orders.resume
        checkpoint = resume.path if resume and resume.in_process and self.training.resumes else None
        has_ended = self._stop_if_ended(has_begun=False)
        if self._loop:
            self._loop.restore(checkpoint, has_ended)

    def _stop_if_ended(self, has_begun: bool) -> bool:
        """Stops a training that had ended, whatever its callbacks forgot."""
        loop = self._loop
        ends_at = self.training.ends_at
        is_over = loop is not None and ends_at is not None and loop.step >= ends_at
        if loop and is_over:
            loop.stop(has_begun)
        return is_over

    def note_batch(self, batch: Any) -> None:
        self._trail.note_batch(batch)

    def count_draws(self, iterator: Any, count: int) -> None:
        if self._snapshots:
            self._snapshots.count_draws(iterator, count)

    def forget_draws(self, iterator: Any) -> None:
        if self._snapshots:
            self._snapshots.forget_draws(iterator)

    def note_save(self) -> None:
        if self._snapshots and not self._probe.rescue_folder:
            self._snapshots.note_save()

    def before_update(self, *_: Any) -> None:
        """Notes that an optimizer's closure has returned, so that its update begins."""
        if self.rescuer:
            self.rescuer.boundary.before_update()

    def after_step(self, trainer: Any, is_epoch_end: bool = False) -> None:
        if self._loop and self._loop.trainer is trainer:
            self._stop_if_ended(has_begun=True)
            self._note_if_stopping()
            if self.rescuer:
                self.rescuer.after_step(is_epoch_end)

    def _note_if_stopping(self, *_: Any) -> None:
        """Reports the training's end at once, since the job may die before its loop returns."""
        if self._loop and self._loop.trainer is not None and self._loop.is_stopping:
            self._note_end(self._loop)

    def _note_end(self, loop: FrameworkLoop) -> None:
        if not self._has_ended and self.training.training is not None:
            self._has_ended = True
            hidden = self.rescuer.signals.hidden if self.rescuer else ()
            self._probe.link.send(TrainingEnded(self.training.training, loop.step, hidden))

    def wait_for_rescue(self, *_: Any) -> None:
        if self.rescuer:
            self.rescuer.wait_for_rescue()

    def returned(self, *_: Any) -> None:
        self.end(None)

    def raised(self, _: Call, error: BaseException) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        if self._snapshots:
            self._snapshots.end(error)
        if self.training.resumes and error is None and self._updates == self._probe.updates:
            self._trail.send_state()
        loop = self._loop
        self._loop = None
        self._probe.events.may_be_saving.remove(self._note_if_stopping)
        if loop is not None:
            self._models.end_training()
        if error is None:
            self._trail.drop_batch()
            if loop is not None:
                self._note_end(loop)
        if self.rescuer:
            self.rescuer.after_loop(error)
        else:
            self._trail.objects = None
