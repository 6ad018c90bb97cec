"""One rank's part in the rescues of one training loop.

The supervisor first asks each rank what it can offer, then tells those that are to write, and ends
with EndRescue. Ranks that write at an agreed step do so in the training thread. After a failure
that thread may be stuck, so another one writes.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from binascii import crc32
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from .. import device, protocol
from .. import patch_table as table
from ..context import Probe
from ..events import Subscriptions
from ..hooks import Call, is_from_signal_handler
from ..loops.training_loop import CannotRescue, SaveRequest, StepEnd, TrainingLoop, WrittenSave
from ..protocol import LOOP_HAS_ENDED, AskOffer, EndRescue, Offered, Rescued, WriteRescue
from ..training.fingerprint import fingerprints
from ..training.models import Models
from ..training.trail import TrailRecorder
from .alone import without_other_ranks
from .background_copy import BackgroundCopy
from .random_states import RandomStateFile, RankStates, Slots, read_slots
from .signals import DeferredSignals
from .step_boundary import StepBoundary

_POLL_SECONDS = 0.5
_TRAIL_SECONDS = 5.0
_LOSS_SECONDS = 1.5
_STUCK = "its GPU no longer copies anything"


class LoopSnapshots(Protocol):
    """Takes snapshots of a framework's loop, at its heads."""

    @property
    def has_next_head(self) -> bool: ...
    def write(self, request: SaveRequest) -> WrittenSave: ...
    def before_checkpoint(self) -> None: ...
    def add_extra_state(self, request: SaveRequest) -> str: ...


class Rescuer:
    """Lives until the process starts another loop, since the code after a loop can fail too."""

    def __init__(
        self, probe: Probe, models: Models, loop: TrainingLoop, trail: TrailRecorder
    ) -> None:
        self._trail = trail
        self._probe = probe
        self._models = models
        self.loop = loop
        self.snapshots: LoopSnapshots | None = None
        self._due: tuple[AskOffer, WriteRescue] | None = None  # at the loop's next head
        self.boundary = StepBoundary(probe, loop, trail)
        gpu = next(iter(self.boundary.gpus), None) or device.main_gpu()
        with probe.own_writes():
            self.random = RandomStateFile(probe.link.folder, loop.rank, gpu)
        self.random.waits = loop.world_size == 1 and bool(loop.snapshots_of)
        self._step_ends = 0
        self._changed = threading.Condition()  # guards the next four
        self._asked: AskOffer | None = None  # the rescue that is under way
        self._order: WriteRescue | None = None
        self._is_running = True
        self._is_released = False
        self._is_delivery_due = False
        self._frozen: StepEnd | None = None
        self._busy = threading.Lock()  # while a thread of this class's works
        self._background = BackgroundCopy(probe)
        self._lacks_trail = False  # it has saved at an agreed step, and begun no other since
        self._error: BaseException | None = None
        self._undos: list[Callable[[], None]] = []
        self._in_loop = Subscriptions()
        self._listeners = Subscriptions()
        self._listen()
        self.signals = DeferredSignals(probe, loop)
        probe.link.send(self._description())

    def _listen(self) -> None:
        events = self._probe.events
        self._in_loop.add(events.about_to_update, self.boundary.before_update)
        self._in_loop.add(events.changing_weights, self.boundary.before_update)
        if not self.loop.snapshots_of:  # only a head is the end of a hand-written loop's step
            self._in_loop.add(events.stepped, self.boundary.after_update)
            self._in_loop.add(events.micro_batch, self._keep_random_early)
        self._in_loop.start()
        self._listeners.add(events.rescue_command, self._obey)
        self._listeners.add(events.exit, self._finish_writing)
        self._listeners.add(events.nccl_failed, self.wait_for_rescue)
        self._listeners.add(events.loop_replaced, self.retire)
        self._listeners.add(events.rejoined, self.retire)
        self._listeners.start()

    def _description(self) -> protocol.Rescuable:
        loop = self.loop
        return protocol.Rescuable(
            framework=loop.name,
            resume_parameter=loop.resume_parameter,
            rank=loop.rank,
            world_size=loop.world_size,
            is_replicated=loop.is_replicated(),
            folder=os.path.abspath(loop.folder),
            size=loop.size(),
            snapshots_of=loop.snapshots_of,
        )

    # In the training thread.

    def _keep_random_early(self, _: Any) -> None:
        """Keeps the random state before the backward pass.

        Once it has sent its gradients, the others can finish the step without this rank.
        """
        if not self.boundary.has_updated:
            self.random.keep(self._probe.step + 1 if self.boundary.last.step else 1)

    def after_step(self, is_epoch_end: bool = False) -> None:
        """Notes that the framework has done all that belongs to a step, or to a part of one."""
        boundary = self.boundary
        if self._is_running and (boundary.has_updated or (is_epoch_end and boundary.last.step)):
            self.random.keep(self._probe.step)
            boundary.after_step()
            # `_obey` does these two the other way round, so one of the threads sees the other's.
            self._step_ends += 1
            asked = self._asked
            if asked is not None and not asked.at_once:
                self._write_if_agreed(asked)

    def _write_if_agreed(self, asked: AskOffer) -> None:
        """Writes the rescue if this is the agreed step.

        No rank passes the step that it has offered before it knows the agreed one.
        """
        self._wait_until(lambda: self._asked is not asked or self._order is not None)
        order = self._order
        if order is not None and order.id == asked.id and order.step_end == self._step_ends:
            self._due = (asked, order)
            if not (self.snapshots and self.snapshots.has_next_head):
                self.write_if_due()

    def write_if_due(self) -> None:
        if self._due is None:
            return
        asked, order = self._due
        self._due = None
        self._probe.link.send(protocol.BeganRescue(order.id))
        self._background.finish()
        with self._busy:
            began = time.monotonic()
            self._trail.note_write(is_save=True, is_rescue=True)
            self._lacks_trail = True
            self._probe.events.loss.listen(self._note_trail)
            self._background.answer_when_done(self._write(order, self.boundary.last, began))
        # If one rank's write has failed, its next collective would not match the others'.
        # A snapshot has none, and under DDP's `join` another rank may never come to this step.
        if not (order.goes_on and (order.is_snapshot or self.loop.snapshots_of)):
            self._wait_until(lambda: self._asked is not asked)

    def _note_trail(self, *_: Any) -> None:
        """Delivers the signals that waited for a trail.

        After a signal, the job has run on as far as its next loss, which the resume repeats.
        """
        self._probe.events.loss.remove(self._note_trail)
        if self.signals.is_waiting:
            self._trail.end_early()
        self._deliver_signals(has_trail=True)

    def _deliver_signals(self, has_trail: bool) -> None:
        with self._changed:
            self._lacks_trail &= not has_trail
            if self._is_delivery_due and not self._lacks_trail:
                self._is_delivery_due = False
                self.signals.deliver(is_stuck=self._frozen is not None and self.boundary.is_stuck)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            while not condition() and self._probe.link.socket is not None:
                self._changed.wait(_POLL_SECONDS)

    def after_loop(self, error: BaseException | None = None) -> None:
        with self._changed:
            was_running = self._is_running
            self._is_running = False
            asked = self._asked
        if not was_running:
            return
        self._background.finish()
        if asked is not None and not asked.at_once:
            self._probe.link.send(Rescued(asked.id, problem=LOOP_HAS_ENDED))
        self._deliver_signals(has_trail=True)
        if self.signals.is_waiting and error is None:
            self.wait_for_rescue()
        self._in_loop.stop()
        self._probe.events.updating.listen(self.retire)  # the script trains on by itself
        self.boundary.after_loop(error)
        wrap = self._probe.patcher.wrap
        self._undos.append(wrap(table.EXCEPTHOOK, after=self._printed_traceback))
        if isinstance(error, Exception):
            # The signals stay deferred: a launcher ends the other ranks as soon as one has died.
            self._undos.append(wrap(table.EXIT_AFTER_LOOP, before=self._exiting))
        else:
            self.signals.close()
        if isinstance(error, SystemExit) and not error.code:
            self.signals.note_quiet_exit()
        self._probe.link.send(protocol.LoopEnded())

    def _printed_traceback(self, call: Call, _: None) -> None:
        if self._probe.crashed:  # a script may also call it for an exception that it survives
            self._after_crash(call.args[1])

    def _exiting(self, call: Call) -> None:
        """Treats a failing exit as a crash, since Hydra and `spawn` print its error themselves."""
        if call.args and call.args[0]:
            self._after_crash(sys.exc_info()[1])

    def _after_crash(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and self._error is None and self.loop.trainer is not None:
            self._error = error
            self.wait_for_rescue()

    def wait_for_rescue(self) -> None:
        """Holds back a process that is about to end, until the supervisor lets it."""
        if not self._probe.link.is_forked:
            self._is_released = False
            self._probe.link.send(protocol.WaitsToEnd())
            self._wait_until(lambda: self._is_released)

    def _finish_writing(self) -> None:
        with self._busy:
            pass

    def retire(self, *_: Any) -> None:
        if self._busy.locked():
            return  # it is the framework's save code that makes a dummy update
        self._background.finish()
        self._in_loop.stop()
        self._listeners.stop()
        self._probe.events.updating.remove(self.retire)
        self._is_running = False
        self.boundary.close()
        self._trail.objects = None
        self._trail.drop_batch()
        for undo in self._undos:
            undo()
        self.signals.close()
        self._obey(EndRescue(may_end=True))
        self._probe.link.send(protocol.LoopEnded(is_gone=True))

    # In the thread that takes commands.

    def _obey(self, command: protocol.RescueCommand) -> None:
        with self._changed:
            if isinstance(command, protocol.SignalSent):
                self.signals.note(command.number)
            elif isinstance(command, AskOffer):
                self._asked = command
                self._order = None
                self._offer(command)
            elif isinstance(command, WriteRescue):
                self._order = command
                if self._asked is not None and self._asked.at_once:
                    self._in_own_thread(lambda: self._write_frozen(command))
            elif isinstance(command, EndRescue):
                self._asked = self._order = None
                self._is_released |= command.may_end
                if self._busy.locked():
                    self._in_own_thread(self.boundary.thaw)
                else:
                    self.boundary.thaw()
                if command.may_end:
                    self._is_delivery_due = True
                    self._deliver_signals(has_trail=not self._is_running)
                    if self._lacks_trail:  # an evaluation may come first
                        timer = threading.Timer(_TRAIL_SECONDS, self._deliver_signals, [True])
                        timer.daemon = True
                        timer.start()
            self._changed.notify_all()

    def _offer(self, asked: AskOffer) -> None:
        if asked.at_once:
            self._in_own_thread(lambda: self._probe.link.send(self._freeze(asked)))
        else:
            problem = "" if self._is_running else LOOP_HAS_ENDED
            step = self.boundary.last.step
            self._probe.link.send(Offered(asked.id, step, self._step_ends + 1, problem=problem))

    def _in_own_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            with self._busy:
                work()

        threading.Thread(target=self._probe.hooks.guard(run), daemon=True).start()

    # In a thread of its own.

    def _freeze(self, asked: AskOffer) -> Offered:
        self.boundary.thaw()
        try:
            if self._asked is not asked or self.loop.trainer is None:
                raise CannotRescue("its trainer is gone")
            is_fatal = device.is_fatal(self._error) and not device.is_lost_peer(self._error)
            if self.boundary.gpus and is_fatal:
                raise CannotRescue("its GPU has failed")
            self._wait_for_loss()
            self._frozen = end = self.boundary.freeze(may_wait=self._is_running)
            self._probe.events.offering_rescue.fire()
            with self._reading(Offered(asked.id, problem=_STUCK)):
                note = self._probe.hooks.guard(self._trail.note_failure)
                note(end.step, self.boundary.undone_step, self.boundary.is_host_ahead)
        except (CannotRescue, RuntimeError) as why:
            return Offered(asked.id, problem=_first_line(why))
        return Offered(asked.id, end.step, error=_digest(self._error))

    def _wait_for_loss(self) -> None:
        """Lets a hand-written loop come to its backward pass, so that there is a step to replay."""
        end = time.monotonic() + _LOSS_SECONDS * bool(self.loop.snapshots_of)
        while self._is_running and time.monotonic() < end:
            if self._trail.losses_under_way() or self.boundary.has_queued_update:
                break
            time.sleep(0.002)

    def _write_frozen(self, order: WriteRescue) -> None:
        assert self._frozen is not None
        try:
            with self._reading(Rescued(order.id, problem=_STUCK)):
                self.boundary.put_back_statistics(self._frozen)
                result = self._write(order, self._frozen, time.monotonic(), is_at_once=True)
        except (CannotRescue, RuntimeError) as why:
            result = Rescued(order.id, problem=_first_line(why))
        self._probe.link.send(result)

    def _reading(self, refusal: Offered | Rescued) -> AbstractContextManager[None]:
        return self.boundary.reading(self._is_running, lambda: self._probe.link.send(refusal))

    def _write(
        self, order: WriteRescue, end: StepEnd, began: float, is_at_once: bool = False
    ) -> Rescued:
        probe = self._probe
        loop = self.loop
        may_copy_later = order.is_snapshot and order.goes_on and self._background.is_usable
        model = self._models.current
        probe.rescue_folder = order.folder + os.sep
        probe.rescue_files = set()
        try:
            if model is None:
                return Rescued(order.id, problem="it has made no step yet")
            random, unknown = self._random_states(order, end) if order.is_alone else (None, ())
            request = SaveRequest(
                folder=order.folder,
                end=end,
                random_by_rank=random,
                own_random=lambda: self._own_random_states(end.step),
                callbacks=order.callbacks,
                is_at_once=is_at_once,
                has_run_ahead=self.boundary.is_host_ahead,
                copy_later=self._background.take if may_copy_later else None,
            )
            with without_other_ranks(loop.world_size if order.is_alone else 1):
                written = self._write_files(request, order.is_snapshot)
            found = fingerprints(self._models.of(model))
            if request.has_run_ahead:  # and so have the optimizers' counts
                found = tuple(each._replace(updates=0) for each in found)
            return Rescued(
                id=order.id,
                name=written.name,
                model=model.number,
                step=end.step,
                files=tuple(probe.rescue_files),
                fingerprints=found,
                seconds=time.monotonic() - began,
                leaves_out=written.leaves_out,
                is_step_over=end.is_over,
                without_random=unknown,
                uncalled=written.uncalled,
                forgets=written.forgets,
                repeated_steps=written.repeated_steps,
                has_own_statistics=order.is_alone and self.boundary.has_own_statistics(end),
            )
        except CannotRescue as why:
            return Rescued(order.id, problem=str(why))
        except Exception as error:  # the job's own save code, which may raise anything
            if is_from_signal_handler(error):
                raise
            return Rescued(order.id, problem=f"{type(error).__name__}: {_first_line(error)}")
        finally:
            probe.rescue_folder = ""

    def _write_files(self, request: SaveRequest, is_snapshot: bool) -> WrittenSave:
        if self.loop.snapshots_of:
            return self.loop.write(request)
        if is_snapshot and self.snapshots:
            return self.snapshots.write(request)
        if is_snapshot:
            raise CannotRescue(LOOP_HAS_ENDED)
        with suppress(Exception):
            if self.snapshots and request.is_at_once:
                self.snapshots.before_checkpoint()
        written = self.loop.write(request)
        with suppress(Exception):  # the checkpoint is of use without it
            if self.snapshots:
                return written._replace(forgets=self.snapshots.add_extra_state(request))
        return written

    def random_states_now(self) -> Slots:
        """Reads the random states for a save of the job's own, in the training thread."""
        self.random.keep(self._probe.step)
        return read_slots(self.random.path, self._probe.step)

    def _own_random_states(self, step: int) -> Slots:
        self.random.flush()
        if not read_slots(self.random.path, step):
            self.random.keep(step)
            self.random.flush()
        return read_slots(self.random.path, step)

    def _random_states(
        self, order: WriteRescue, end: StepEnd
    ) -> tuple[RankStates, tuple[int, ...]]:
        """Returns each rank's states, and the ranks that lost theirs and so get this one's."""
        own = self._own_random_states(end.step)
        ranks = range(self.loop.world_size)
        found = [read_slots(protocol.random_file(order.folder, rank), end.step) for rank in ranks]
        found[self.loop.rank] = own
        return [slots or own for slots in found], tuple(r for r in ranks if not found[r])


def _digest(error: BaseException | None) -> str:
    """Digests where an error was raised. Ranks with one digest had made the same collectives."""
    if error is None:
        return ""
    places = [(f.f_code.co_name, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return f"{crc32(repr((type(error).__name__, places)).encode()):08x}"


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200]
