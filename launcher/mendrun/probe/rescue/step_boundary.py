"""Knows whether the live training state is that of a finished step, and keeps it so for a rescue.

That holds from the end of one update to the start of the next.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, NamedTuple

from .. import device
from .. import patch_table as table
from ..context import Probe
from ..frames import PROBE, STANDARD_LIBRARY, outwards
from ..hooks import Call
from ..loops.training_loop import CannotRescue, StepEnd, TrainingLoop
from ..training.buffers import BufferCopies, differ_by_rank, running_statistics
from ..training.trail import StepUnderWay, TrailRecorder
from .host_copies import HostCopies
from .host_state import HostState
from .nccl import has_nccl_failed
from .run_ahead import QueuedUpdate, RunAhead, has_not_begun
from .weight_sample import TensorPlaces, WeightSample

_UPDATE_SECONDS = 5.0  # an update that is under way gets this long to end
_STILL_SECONDS = 0.2


class FinishedStep(NamedTuple):
    """What StepBoundary knew before an update, for going back to it."""

    end: StepEnd
    events: list[Any]
    synced: list[Any] | None
    places: list[Any]


class StepBoundary:
    """Follows the training thread, and can hold it back while another thread saves."""

    def __init__(self, probe: Probe, loop: TrainingLoop, trail: TrailRecorder) -> None:
        self._probe = probe
        self._loop = loop
        self._trail = trail
        self._training_thread = get_ident()
        self._rescue_thread = 0
        # The training thread takes it for a moment on each step, and a rescue for all its length.
        self._gate = threading.Lock()
        self._forward_hook: Any = None  # while a rescue has the gate
        self._last = (0, loop.position())  # a StepEnd would take longer to make at each step
        self.has_updated = False  # since `last`
        self.gpus = device.gpus_of(list(loop.model.parameters()))
        if not self.gpus and probe.gpu is not None:  # as when the optimizer has copies on the host
            self.gpus = [probe.gpu]
        self._events: list[Any] = []
        self._is_replicated = loop.is_replicated()
        is_sampled = self._is_replicated and not loop.snapshots_of  # that has samples of its own
        self._sample = WeightSample(loop.model.modules() if is_sampled else ())
        statistics = running_statistics(loop.model)
        self._statistics = BufferCopies(statistics)
        self._follows_tensors = bool(is_sampled or statistics or self.gpus)
        self._has_own_statistics = loop.rank != 0 and differ_by_rank(loop.model)
        self._synced: list[Any] | None = None  # the events after rank 0's came, since `last`
        self._copies = HostCopies(self.gpus)
        self._has_nccl = has_nccl = bool(self.gpus) and self._is_replicated and loop.world_size > 1
        self._saves_live_host = not loop.snapshots_of  # a snapshot is of its last head's copies
        runs_ahead = has_nccl and (loop.host_objects() is not None or not self._saves_live_host)
        waiting = probe.events.waiting_for_gpu.fire
        self._ahead = RunAhead(self.gpus, waiting) if runs_ahead else None
        trail.early_gpus = self.gpus if runs_ahead else []
        has_places = has_nccl and self._saves_live_host
        self._tensors = TensorPlaces(loop.model, runs_ahead) if has_places else None
        self._places: list[Any] = []  # of those tensors, at the last step's end
        self._undone: QueuedUpdate | None = None  # the host has been put back to before this
        self._stood_at: list[Any] = []  # where the training thread was then
        self._was_aborted = False
        self._was_done_before_abort = False  # the last update, if NCCL has aborted at all
        self._unhook: Callable[[], None] = lambda: None
        if self._has_own_statistics:
            self._unhook = probe.patcher.wrap(table.SYNC_BUFFERS, after=self._after_sync)
        if has_nccl:
            probe.events.leaves_group.listen(self._note_abort)

    @property
    def last(self) -> StepEnd:
        return StepEnd(*self._last)

    def _after_sync(self, call: Call, _: None) -> None:
        """Keeps rank 0's statistics, which DDP sends as a step begins and the job goes on with."""
        if self._synced is None and call.args[0] is self._loop.model and not self.has_updated:
            with self._gate:
                self._statistics.take()
                self._synced = device.record_events(self.gpus) if self.gpus else []

    def has_own_statistics(self, end: StepEnd) -> bool:
        """Tells whether BatchNorm's statistics at that moment are this rank's, and not rank 0's."""
        is_synced = end.is_over and self._synced is not None and device.have_passed(self._synced, 0)
        return self._has_own_statistics and not is_synced

    def _note_abort(self) -> None:
        """Notes whether an update is still queued, which would now run on unreduced gradients."""
        self._was_aborted |= device.is_pending(self._events)

    @property
    def may_run_ahead(self) -> bool:
        return self._ahead is not None

    @property
    def has_queued_update(self) -> bool:
        queued = self._ahead and self._ahead.queued
        return bool(queued and has_not_begun(queued))

    def wait_for_queued_update(self) -> None:
        if self._ahead:
            self._ahead.wait()

    def before_update(self) -> None:
        """Notes an update's start, in any thread: one inside backward runs in autograd's."""
        if self.has_updated or (self._rescue_thread and self._rescue_thread == get_ident()):
            return
        if self._ahead:
            self._ahead.wait()
        with self._gate:
            if self._ahead:
                finished = FinishedStep(self.last, self._events, self._synced, self._places)
                self._ahead.before_update(finished, self._trail.step_under_way)
            self.has_updated = True

    def after_update(self) -> None:
        self._sample.take()
        if self.gpus:
            self._events = device.record_events(self.gpus)

    def after_step(self) -> None:
        with self._gate:
            if self._follows_tensors:
                self._statistics.take()
                self._synced = None
                self.after_update()
            position = self._loop.position() if self._saves_live_host else None
            self._last = (self._probe.step, position)
            self.has_updated = False
            if self._tensors:
                self._places = self._tensors.now()
            if self._ahead:
                optimizers = self._loop.optimizers if self._saves_live_host else ()
                self._ahead.after_step(HostState(optimizers, self._loop.host_objects() or ()))

    def after_loop(self, error: BaseException | None) -> None:
        self._was_done_before_abort = device.is_lost_peer(error) and device.have_passed(
            self._events, 0
        )
        self._sample.let_go()
        if self._ahead:
            self._ahead.let_go()
        self._unhook()

    def close(self) -> None:
        self._probe.events.leaves_group.remove(self._note_abort)

    # In a rescue's thread.

    def freeze(self, may_wait: bool) -> StepEnd:
        """Keeps the training thread from its next update, until `thaw`. Raises CannotRescue."""
        if self._undone is None:
            self._take_gate(_UPDATE_SECONDS if may_wait else 0)
        found = self._step_end()
        if found is None or not found.step:
            raise CannotRescue("it has made no step yet")
        if not device.have_passed(self._events, _UPDATE_SECONDS):
            raise CannotRescue("its GPU has failed, or has not finished the last update")
        return found

    def _take_gate(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while True:
            if self._gate.acquire(timeout=_UPDATE_SECONDS):
                stuck = self._ahead and self._ahead.stuck_update(_UPDATE_SECONDS)
                if stuck or self._step_end():
                    break
                self._gate.release()
            if time.monotonic() >= end:
                raise CannotRescue("it was in the middle of an update")
            time.sleep(0.002)
        register = sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook
        self._forward_hook = register(self._wait_for_thaw)
        if stuck:
            self._undo(stuck)

    def _undo(self, update: QueuedUpdate) -> None:
        """Puts the host back to before a stuck update.

        There is no way forward again, so the job is never let go on, or save.
        """
        self._probe.events.writing.listen(self._wait_for_thaw)
        if self._saves_live_host:
            self._wait_until_training_stands()
        self._undone = update
        end, self._events, self._synced, self._places = update.step
        self._last = (end.step, end.position)
        self.has_updated = False
        update.host.restore()

    def _wait_until_training_stands(self) -> None:
        """It may still be loading a batch, or be in a callback."""
        end = time.monotonic() + _UPDATE_SECONDS
        while self._stood_at != (now := self._training_stack()) and time.monotonic() < end:
            self._stood_at = now
            time.sleep(_STILL_SECONDS)

    @property
    def undone_step(self) -> StepUnderWay | None:
        return self._undone.under_way if self._undone else None

    @property
    def is_host_ahead(self) -> bool:
        """Tells whether the live objects are still past the step that is saved."""
        return self._undone is not None and not self._saves_live_host

    def _training_stack(self) -> list[Any]:
        frames = outwards(sys._current_frames().get(self._training_thread))
        waiting = (PROBE, STANDARD_LIBRARY + "threading")
        return [
            (f.f_code, f.f_lasti) for f in frames if not f.f_code.co_filename.startswith(waiting)
        ]

    def _step_end(self) -> StepEnd | None:
        if not self.has_updated:
            return self.last
        if self._loop.has_counted_step(self.last.position):
            return StepEnd(self._probe.step, self._loop.position(), is_over=False)
        return None

    def _wait_for_thaw(self, *_: Any) -> None:
        if get_ident() == self._training_thread:
            with self._gate:
                pass

    def thaw(self) -> None:
        if self._undone is None and (hook := self._forward_hook) is not None:
            self._forward_hook = None
            hook.remove()
            self._gate.release()

    @property
    def is_stuck(self) -> bool:
        """Tells whether the training thread may never run again."""
        return self._undone is not None or not device.is_idle(self.gpus)

    @contextmanager
    def reading(self, is_running: bool, when_stuck: Callable[[], None]) -> Iterator[None]:
        """Lets another thread read the state. Raises CannotRescue, also at the end."""
        only_copies = self.gpus and self._is_replicated and (is_running or self.is_stuck)
        copies = self._copies
        self._rescue_thread = get_ident()
        try:
            self._check_stream()
            with copies.only_copies(when_stuck) if only_copies else copies.own_streams():
                self._check_weights()
                yield
                self._check_weights()
            self._check_stream()
        finally:
            self._rescue_thread = 0

    def put_back_statistics(self, end: StepEnd) -> None:
        """Puts back BatchNorm's statistics, which the next forward pass has already moved."""
        if end.is_over:
            self._statistics.put_back()

    def _check_weights(self) -> None:
        if not self._sample.is_unchanged():
            raise CannotRescue("its weights were changed outside an update, as for an EMA")

    def _check_stream(self) -> None:
        if not self._has_nccl:
            return
        is_idle = device.is_idle(self.gpus)
        if self._was_aborted or (is_idle and has_nccl_failed() and not self._was_done_before_abort):
            raise CannotRescue("NCCL has aborted, so its last update may be wrong")
        if self._undone and not has_not_begun(self._undone):
            raise CannotRescue("its GPU went on with the next update")
        if self._undone and self._saves_live_host and self._stood_at != self._training_stack():
            raise CannotRescue("its training loop went on while it saved")
        if self._tensors and self._places and not (is_idle or self._tensors.are_as(self._places)):
            raise CannotRescue(
                "it has replaced a weight or a buffer with one that its GPU has yet to fill"
            )
