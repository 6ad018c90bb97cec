"""Decides when a node asks for a rescue, and for how long its ranks are kept alive for one."""

import math
import signal
from collections.abc import Collection
from dataclasses import replace
from enum import Enum, auto

from mendrun.checkpoints.save import Save
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.findings import NUMERIC
from mendrun.monitor.workers import Worker, Workers
from mendrun.policy.units import duration_text
from mendrun.probe.protocol import EndRescue, Message, Rescuable
from mendrun.rescue.choice import has_proved_exact
from mendrun.rescue.messages import NOTHING_NEW, URGENCY, RescueOrder, RescueReport, SaveMode
from mendrun.rescue.ranks import RescueRanks
from mendrun.rescue.stages import RescueStages, StageResult
from mendrun.rescue.work import RescueWork, Situation

_STEP_SECONDS = 5.0  # after a signal, for the agreed step to come; then one rank saves alone
_RELEASE_SECONDS = 5.0  # for the signal that ends the job to reach every node
_STEPS_TO_REOPEN = 10  # a job that trains on for so long was not ending after all
_MOST_STAGES = 8  # that one poll goes through


class NodeState(Enum):
    """Says where a node's attempt stands. In all but LEFT, the node follows the leader's orders.

    OPEN ----> ENDING        Rightwards, the attempt ends. Downwards, it has had its last rescue.
     | ^        | ^          Upwards, the job trains on after all. Any state can go to LEFT.
     v |        v |
    CLOSED --> ENDED
    """

    OPEN = auto()  # the job runs, and the node may ask for a rescue
    CLOSED = auto()  # it asks for no more, and lets its ranks' signals and exceptions take effect
    ENDING = auto()  # the attempt is over, and its ranks live on only for a rescue
    ENDED = auto()  # it asks for no more, and its ranks wait to be killed
    LEFT = auto()  # it has told the leader that it is away


_ON_END = {NodeState.OPEN: NodeState.ENDING, NodeState.CLOSED: NodeState.ENDED}
_ON_CLOSE = {NodeState.OPEN: NodeState.CLOSED, NodeState.ENDING: NodeState.ENDED}
_ON_REOPEN = {NodeState.CLOSED: NodeState.OPEN, NodeState.ENDED: NodeState.ENDING}
_MAY_ASK = (NodeState.OPEN, NodeState.ENDING)


class NodeRescue:
    """Keeps this node's report to the leader up to date, and follows the leader's order."""

    def __init__(self, workers: Workers, work: RescueWork, timeout: float) -> None:
        self._workers = workers
        self._work = work
        self._timeout = timeout
        self.state = NodeState.OPEN
        self.ranks = RescueRanks(workers, work.send)
        self.order = work.exchange(RescueReport())
        self.concluded_at = -math.inf  # when the last order was
        self._report = RescueReport(False, number=self.order.number, finished=self.order.stage)
        self._stages: RescueStages | None = None
        self._urgent_since = math.inf  # when the job began to wait for a rescue in order to end
        self._release_at = math.inf
        self._closed_at_step = 0
        self._saved = (0, 0)  # the model and step of the newest rescue
        self._savers: set[Worker] = set()

    @property
    def is_active(self) -> bool:
        return self._report.asks_for is not None or not self.order.is_over

    @property
    def newest(self) -> Save | None:
        """Return the last order's rescue, if this node has written any of it."""
        return self._stages.save if self._stages else None

    def is_busy(self, situation: Situation) -> bool:
        """Say whether the ranks must be left alive."""
        is_ordered = not self.order.is_over and self.order.mode != "save"
        is_wanted = is_ordered or self._report.asks_for in ("stop", "now")
        return is_wanted and not self._gives_up(situation)

    def on_message(self, worker: Worker, message: Message) -> None:
        self.ranks.see(worker, message)
        is_new = isinstance(message, Rescuable) and not worker.is_helper
        if is_new and self._savers and worker not in self._savers:
            # A script has gone on to another process's training.
            self._work.discard_all()
            self._savers = set()
            self._saved = (0, 0)
            self.state = _ON_REOPEN.get(self.state, self.state)

    def ask_for(self, mode: SaveMode, now: float, in_memory: bool = False) -> None:
        """Ask the leader for a rescue, unless one that is as urgent is asked for or under way."""
        current = None if self.order.is_over else self.order.mode
        is_more_urgent = URGENCY[mode] > max(URGENCY[self._report.asks_for], URGENCY[current])
        if self.state in _MAY_ASK and is_more_urgent:
            in_memory |= mode == "now" and self._has_survivor_for_memory()
            self._report = replace(self._report, asks_for=mode, in_memory=in_memory)
            self._start_clock(mode, now)

    def _has_survivor_for_memory(self) -> bool:
        """A rank's death is followed by a restart, which then need not wait for a disk."""
        ranks = self.ranks
        is_snapshot = ranks.loop and ranks.loop.snapshots_of and ranks.is_replicated
        has_dead = len(ranks.living) < len(ranks.all)
        return bool(is_snapshot) and has_dead and self._work.can_restart_from_memory()

    def on_end(
        self, situation: Situation, is_halted: bool, rescue_signals: Collection[int]
    ) -> None:
        """Ask for the last rescue of an attempt that is over, and has not finished."""
        self.state = _ON_END.get(self.state, self.state)
        ranks = self.ranks
        loop = ranks.loop
        is_impatient = situation.ending_signal not in (None, *rescue_signals)
        if loop is None or is_impatient:
            return
        cannot_step = is_halted or ranks.has_lost_one or situation.alarm == "hang"
        is_gone = loop.world_size == 1 and not ranks.living
        if is_gone or (cannot_step and not (loop.is_replicated or ranks.has_exception)):
            self._close(situation.now)
        elif cannot_step or (loop.is_replicated and not self.is_busy(situation)):
            self.ask_for("now", situation.now)
        else:
            self.ask_for("stop", situation.now)

    def poll(self, situation: Situation) -> None:
        if self.state is NodeState.LEFT:
            return
        self._ask_for_ranks(situation.now)
        for _ in range(_MOST_STAGES):
            before = self._report
            self._follow(self._work.exchange(before), situation)
            if self._report == before:
                break
        self._check_stuck_save(situation.now)
        self._release(situation)

    def leave(self, situation: Situation) -> None:
        """Give up what is under way, since the ranks are about to be killed."""
        self.state = NodeState.LEFT
        if self._abandon() and (why := self._gives_up(situation)):
            self._work.tell("not_rescued", f"No rescue: {why}.")
        self.order = replace(self.order, stage="dropped")
        self._report = RescueReport()
        self._work.exchange(self._report)
        self._work.resume_launchers()
        self.ranks.forget_all()

    # Asking.

    def _ask_for_ranks(self, now: float) -> None:
        """Ask for a rescue where a rank is holding back an exception or a signal."""
        ranks = self.ranks
        living = ranks.living.values()
        if any(rank.waits for rank in living):
            if ranks.loop and (ranks.is_replicated or ranks.has_exception):
                self.ask_for("now", now)
            else:
                self._close(now)
        elif any(rank.has_signal for rank in living):
            is_late = now > self._urgent_since + _STEP_SECONDS
            is_stuck = is_late and not any(rank.has_begun for rank in living)
            can_step = ranks.are_training and not ranks.has_lost_one
            is_alone = ranks.is_replicated and (is_stuck or not can_step)
            self.ask_for("now" if is_alone else "stop", now)

    def _start_clock(self, mode: SaveMode, now: float) -> None:
        if mode != "save":
            self._urgent_since = min(self._urgent_since, now)

    def _gives_up(self, situation: Situation) -> str:
        """Say why the job's end can wait for a rescue no longer, if that is so."""
        if situation.ending_signal == signal.SIGINT:
            return "mendrun was interrupted"
        if situation.now > self._urgent_since + self._timeout:
            return f"it took more than rescue.timeout ({duration_text(self._timeout)})"
        return ""

    # Following an order.

    def _follow(self, order: RescueOrder, situation: Situation) -> None:
        if order.number != self._report.number:
            self._begin(order, situation.now)
        if order.stage == self._report.finished or self._stages is None:
            return
        if order != self.order and order.stage == "write":
            self._announce(order)
        self.order = order
        veto = _veto(situation) if order.stage == "offer" else ""
        result = StageResult(veto) if veto else self._stages.advance(order, situation.now)
        if result is None and order.mode != "save" and (why := self._gives_up(situation)):
            result = StageResult(why)
        if result is None:
            return
        self._report = replace(
            self._report,
            finished=order.stage,
            offer=result.offer,
            saved_step=self._saved_step(),
            problem=result.problem,
            vetoes=bool(veto),
        )
        if order.is_over:
            self._conclude(order, situation.now)

    def _begin(self, order: RescueOrder, now: float) -> None:
        self._abandon()
        asked = self._report.asks_for
        still_asked = asked if URGENCY[asked] > URGENCY[order.mode] else None
        self._report = RescueReport(False, still_asked, order.number)
        self._stages = RescueStages(self.ranks, self._work, now)
        self._start_clock(order.mode, now)
        self.ranks.begin(order.number)

    def _abandon(self) -> bool:
        """Drop a rescue that is not yet written in full. Say whether there was one."""
        if self._stages is None or self.order.is_over or self.order.stage == "verify":
            return False
        self._stages.abandon()
        return True

    def _saved_step(self) -> int:
        """Find the newest step of the model in training that a whole checkpoint holds."""
        model = self._workers.position[0]
        saves = self._work.own_saves()
        loop = self.ranks.loop
        is_trusted = has_proved_exact(saves) or not (loop and loop.snapshots_of)
        own = [s.step for s in saves if is_trusted and s.model == model and s.has_optimizer]
        rescued = self._saved[1] if self._saved[0] == model else 0
        return max(rescued, self._workers.bases.get(model, 0), *own)

    def _announce(self, order: RescueOrder) -> None:
        if order.writer is not None:
            self._work.tell("rescue", f"Rescue: rank {order.writer} saves step {order.step}.")
        elif order.mode == "now":
            self._work.tell("rescue", f"Rescue: all ranks save step {order.step}.")
        elif order.mode == "stop":
            self._work.tell("rescue", "Rescue: all ranks save once this step is over.")

    def _conclude(self, order: RescueOrder, now: float) -> None:
        ranks = self.ranks
        is_done = order.stage == "done"
        self.concluded_at = now
        if is_done:
            self._savers = set(ranks.all)
            step = self.newest.step if self.newest else order.step
            self._saved = (self._workers.position[0], step)
        if self.newest:
            self._work.record(self.newest)
        is_ending = any(rank.has_signal or rank.waits for rank in ranks.living.values())
        has_failed_to_stop = order.mode == "stop" and not is_done
        if has_failed_to_stop and is_ending and ranks.is_replicated:
            self.ask_for("now", now)
            return
        if order.mode == "save" or (has_failed_to_stop and not is_ending):
            ranks.send(ranks.living, EndRescue(may_end=False))
            self._urgent_since = self._urgent_since if self._report.asks_for else math.inf
        else:
            self._close(now)
        if ranks.have_stepped and order.mode != "save" and order.problem not in ("", NOTHING_NEW):
            self._work.tell("not_rescued", f"No rescue: {order.problem}.")

    def _check_stuck_save(self, now: float) -> None:
        """Raise an alarm if a running job is in a save that can no longer end."""
        stages = self._stages
        is_writing = self.order.stage == "write" and self.order.mode == "save"
        if not (is_writing and stages and stages.write_problem and stages.asked_at is not None):
            return
        if now > stages.asked_at + self._timeout:
            problem = stages.write_problem
            text = f"A save that mendrun asked for failed {problem}. Others still wait in it."
            self._work.raise_alarm(Diagnosis("hang", text))

    # After the last rescue.

    def _close(self, now: float) -> None:
        if self.state in _ON_CLOSE and (self.order.is_over or self.order.mode == "save"):
            self.state = _ON_CLOSE[self.state]
            self._closed_at_step = self._workers.position[1]
            self._urgent_since = math.inf
            self._release_at = now + _RELEASE_SECONDS
            self._report = replace(self._report, asks_for=None)

    def _release(self, situation: Situation) -> None:
        """Let the ranks end, unless they are to be killed: their words would hide the cause."""
        has_given_up = self.state is NodeState.OPEN and self._gives_up(situation)
        if not (self.state is NodeState.CLOSED or has_given_up):
            return
        is_due = situation.now > self._release_at
        self.ranks.release(waiting_only=not is_due)
        if is_due:
            self._release_at = math.inf
        if self._workers.position[1] > self._closed_at_step + _STEPS_TO_REOPEN:
            self.state = NodeState.OPEN


def _veto(situation: Situation) -> str:
    """Say why the live state must not be saved, whichever rank has it."""
    if situation.is_drill:
        return "the drill is to prove the job's own checkpoint"
    if situation.has_bad_steps or situation.alarm in NUMERIC:
        return "its numbers had gone wrong"
    if situation.alarm == "user_error":
        return "it did not start as it was told to"
    return ""
