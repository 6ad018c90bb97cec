"""When an attempt asks for a rescue, and how long its ranks are kept alive for one."""

import signal
import time
from dataclasses import replace

from mendrun.checkpoints.save import Save
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.findings import NUMERIC
from mendrun.monitor.actions import Alarm
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.workers import Worker
from mendrun.policy.units import duration_text
from mendrun.probe.protocol import EndRescue, Message, Rescuable, SavingCallback
from mendrun.rescue.leader import NOTHING_NEW, URGENCY, RescueOrder, RescueReport, Wish
from mendrun.supervisor.attempt.dispatch import Dispatcher
from mendrun.supervisor.attempt.rescue_ranks import RescueRanks
from mendrun.supervisor.attempt.rescue_stages import RescueStages, StageResult
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.services import Services

_STEP_SECONDS = 5.0  # after a signal, for the agreed step to come; then one rank saves alone
_RELEASE_SECONDS = 5.0  # for the signal that ends the job to reach every node
_STEPS_TO_REOPEN = 10  # a job that trains on for so long was not ending after all
_MOST_STAGES = 8


class AttemptRescue:
    """Keeps this node's report to the leader up to date, and follows the leader's order."""

    def __init__(
        self,
        ranks: RescueRanks,
        monitor: Monitor,
        dispatcher: Dispatcher,
        saves: AttemptSaves,
        services: Services,
    ) -> None:
        self.ranks, self._monitor, self._dispatcher = ranks, monitor, dispatcher
        self._saves, self._services, self._journal = saves, services, services.journal
        self.order = order = services.cluster.exchange_rescue(RescueReport())
        self._report = RescueReport(False, number=order.number, finished=order.stage)
        self._stages: RescueStages | None = None
        self._wished_at = 0.0  # of the wish that is being served, unless that is "save"
        self._closed_at: int | None = None  # the step at which the attempt had its last rescue
        self._release_at: float | None = None
        self._saved: tuple[int, int] = (0, 0)  # the model and step of the newest rescue
        self._savers: set[Worker] = set()
        self._is_at_end = self._is_left = False
        self.is_drill = False
        self.ended_at = 0.0  # when the last rescue did

    @property
    def is_busy(self) -> bool:
        """Whether the ranks must be left alive."""
        is_ordered = not self.order.is_over and self.order.wish != "save"
        is_wanted = is_ordered or self._report.wish in ("stop", "now")
        return is_wanted and not self._gives_up()

    @property
    def is_active(self) -> bool:
        return self._report.wish is not None or not self.order.is_over

    @property
    def newest(self) -> Save | None:
        """That of the last order, if this node has written any of it."""
        return self._stages.save if self._stages else None

    def on_message(self, worker: Worker, message: Message) -> None:
        self.ranks.see(worker, message)
        callbacks = self._services.checkpoints.rescues.callbacks
        if isinstance(message, SavingCallback) and message.name not in callbacks:
            callbacks.append(message.name)
        is_new = isinstance(message, Rescuable) and not worker.is_helper
        if is_new and self._savers and worker not in self._savers:
            # A script has gone on to another process's training.
            self._services.checkpoints.rescues.keep_only([])
            self._savers, self._saved, self._closed_at = set(), (0, 0), None

    def wish(self, wish: Wish) -> None:
        current = None if self.order.is_over else self.order.wish
        if self._closed_at is None and URGENCY[wish] > max(
            URGENCY[self._report.wish], URGENCY[current]
        ):
            self._report = replace(self._report, wish=wish)
            self._start_clock(wish)

    def _start_clock(self, wish: Wish) -> None:
        if wish != "save" and not self._wished_at:
            self._wished_at = time.monotonic()

    def at_end(self, is_halted: bool) -> None:
        """The attempt is over, and not because it has finished."""
        loop, alarm = self.ranks.loop, self._dispatcher.alarm
        self._is_at_end = True
        if loop is None or self._is_interactive_stop():
            return
        cannot_step = is_halted or self.ranks.has_lost_one or (alarm and alarm.cause == "hang")
        is_gone = loop.world_size == 1 and not self.ranks.living
        if is_gone or (cannot_step and not (loop.is_replicated or self._has_exception())):
            self._close()
        elif cannot_step or (loop.is_replicated and not self.is_busy):
            self.wish("now")
        else:
            self.wish("stop")

    def _is_interactive_stop(self) -> bool:
        ending = self._services.signals.first_ending
        return ending is not None and ending not in self._services.rescue_signals

    def _has_exception(self) -> bool:
        """And no rank has died without one."""
        ranks = self.ranks.all
        return all(w.is_alive for w in ranks) and any(rank.waits for rank in ranks.values())

    def poll(self) -> None:
        if self._is_left:
            return
        self._wish_for_ranks()
        for _ in range(_MOST_STAGES):
            before = self._report
            self._follow(self._services.cluster.exchange_rescue(before))
            if self._report == before:
                break
        self._watch_the_clock()
        self._release()

    def _wish_for_ranks(self) -> None:
        ranks, loop = self.ranks.living.values(), self.ranks.loop
        if any(rank.waits for rank in ranks):
            if loop and (loop.is_replicated or self._has_exception()):
                self.wish("now")
            else:
                self._close()
        elif any(rank.has_signal for rank in ranks):
            is_late = self._wished_at and time.monotonic() > self._wished_at + _STEP_SECONDS
            is_stuck = is_late and not any(rank.has_begun for rank in ranks)
            can_step = all(rank.is_running for rank in ranks) and not self.ranks.has_lost_one
            is_replicated = loop and loop.is_replicated
            self.wish("now" if is_replicated and (is_stuck or not can_step) else "stop")

    def _follow(self, order: RescueOrder) -> None:
        report = self._report
        if order.number != report.number:
            self._begin(order)
        elif order.stage == report.finished or self._stages is None:
            return
        is_new_stage, self.order = order != self.order, order
        if is_new_stage and order.stage == "write":
            self._announce(order)
        assert self._stages is not None
        veto = self._veto() if order.stage == "offer" else ""
        result = StageResult(veto) if veto else self._stages.work(order)
        if result is None and order.wish != "save" and (why := self._gives_up()):
            result = StageResult(why)
        if result is not None:
            self._report = replace(
                self._report,
                finished=order.stage,
                offer=result.offer,
                saved_step=self._saved_step(),
                problem=result.problem,
                vetoes=bool(veto),
            )
            if order.is_over:
                self._conclude(order)

    def _begin(self, order: RescueOrder) -> None:
        if self._stages and not self.order.is_over and self.order.stage != "verify":
            self._stages.abandon(self.order)
        wish = self._report.wish if URGENCY[self._report.wish] > URGENCY[order.wish] else None
        self._report = RescueReport(False, wish, order.number)
        self._stages = RescueStages(self.ranks, self._monitor, self._saves, self._services)
        self._start_clock(order.wish)
        self.ranks.begin(order.number)

    def _veto(self) -> str:
        """Why the live state must not be saved, whichever rank has it."""
        alarm = self._dispatcher.alarm
        if self.is_drill:
            return "the drill is to prove the job's own checkpoint"
        if self._monitor.numerics.first_bad_step or (alarm and alarm.cause in NUMERIC):
            return "its numbers had gone wrong"
        if alarm and alarm.cause == "user_error":
            return "it did not start as it was told to"
        return ""

    def _saved_step(self) -> int:
        model = self._monitor.workers.position[0]
        own = [
            s for s in self._services.checkpoints.usable() if s.model == model and s.has_optimizer
        ]
        rescued = self._saved[1] if self._saved[0] == model else 0
        return max(rescued, self._monitor.workers.bases.get(model, 0), *(s.step for s in own))

    def _gives_up(self) -> str:
        limit = self._services.policy.rescue.timeout
        if self._services.signals.first_ending == signal.SIGINT:
            return "mendrun was interrupted"
        is_late = self._wished_at and time.monotonic() > self._wished_at + limit
        return f"it took more than rescue.timeout ({duration_text(limit)})" if is_late else ""

    def _announce(self, order: RescueOrder) -> None:
        if order.writer is not None:
            self._journal.tell("rescue", f"Rescue: rank {order.writer} saves step {order.step}.")
        elif order.wish == "now":
            self._journal.tell("rescue", f"Rescue: all ranks save step {order.step}.")
        elif order.wish == "stop":
            self._journal.tell("rescue", "Rescue: all ranks save once this step is over.")

    def _conclude(self, order: RescueOrder) -> None:
        workers, is_done = self._monitor.workers, order.stage == "done"
        self.ended_at = time.time()
        if is_done:
            self._savers = set(self.ranks.all)
            self._saved = (workers.position[0], self.newest.step if self.newest else order.step)
        if self.newest and self.newest.rescue:
            save, seconds = self.newest, self.newest.rescue.seconds
            self._journal.event("rescued", path=save.main.path, step=save.step, seconds=seconds)
        is_ending = any(rank.has_signal or rank.waits for rank in self.ranks.living.values())
        loop = self.ranks.loop
        if not is_done and order.wish == "stop" and is_ending and loop and loop.is_replicated:
            return self.wish("now")
        if order.wish == "save" or (order.wish == "stop" and not (is_done or is_ending)):
            self.ranks.send(self.ranks.living, EndRescue(may_end=False))
            self._wished_at = self._wished_at if self._report.wish else 0.0
        else:
            self._close()
        has_trained = any(worker.step for worker in self.ranks.all)
        if has_trained and order.wish != "save" and order.problem not in ("", NOTHING_NEW):
            self._journal.tell("not_rescued", f"No rescue: {order.problem}.")
        return None

    def _close(self) -> None:
        """The attempt has had its last rescue."""
        if self._closed_at is None and (self.order.is_over or self.order.wish == "save"):
            self._closed_at, self._wished_at = self._monitor.workers.position[1], 0.0
            self._release_at = time.monotonic() + _RELEASE_SECONDS
            self._report = replace(self._report, wish=None)

    def _watch_the_clock(self) -> None:
        """A running job is never called back from a save, unless that can no longer end."""
        stages, order = self._stages, self.order
        is_failed = stages and order.stage == "write" and order.wish == "save" and stages.failure
        waited = time.monotonic() - self.ranks.asked_at
        if is_failed and stages and waited > self._services.policy.rescue.timeout:
            text = (
                f"A save that mendrun asked for failed {stages.failure}. Others still wait in it."
            )
            self._dispatcher.perform([Alarm(Diagnosis("hang", text))])

    def _release(self) -> None:
        """Not those about to be killed: what they said of a signal would hide the true cause."""
        if self._is_at_end or (self._closed_at is None and not self._gives_up()):
            return
        is_due = self._release_at is not None and time.monotonic() > self._release_at
        self.ranks.release(waiting_only=not is_due)
        self._release_at = None if is_due else self._release_at
        step = self._monitor.workers.position[1]
        if self._closed_at is not None and step > self._closed_at + _STEPS_TO_REOPEN:
            self._closed_at = None

    def close(self) -> None:
        """Before the ranks are killed."""
        self._is_left = True
        if self._stages and not self.order.is_over and self.order.stage != "verify":
            self._stages.abandon(self.order)
            if why := self._gives_up():
                self._journal.tell("not_rescued", f"No rescue: {why}.")
        self.order, self._report = replace(self.order, stage="dropped"), RescueReport()
        self._services.cluster.exchange_rescue(self._report)
        self.ranks.close()
