"""A cluster of several nodes. A thread keeps in touch with them, whatever the supervisor does."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from mendrun import exits
from mendrun.cluster import admission
from mendrun.cluster.checkpoints import Candidate
from mendrun.cluster.cluster import Cluster, Merge, RendezvousError, T
from mendrun.cluster.leader import Leader, Round
from mendrun.cluster.news import (
    BecameLeader,
    Deliver,
    PortChecked,
    StateRead,
    StatusesRead,
    StoreConnection,
    StoreFailed,
    StoreNews,
)
from mendrun.cluster.rendezvous import Rendezvous
from mendrun.cluster.spares import LEADER_ID, Departures, NodeOffer, Spare
from mendrun.cluster.store_process import StoreProcess
from mendrun.cluster.wire import (
    ClusterState,
    NodeStatus,
    SharedSettings,
    checked,
    decode,
    encode,
    plain,
)
from mendrun.interfaces import StartHelper
from mendrun.monitor.ranks.comparison import Findings, NodeReport
from mendrun.rescue.messages import RescueOrder, RescueReport

_TICK = 0.1
_CLOSE_SECONDS = 3.0  # how long the leader keeps the store open for the others to leave


class EndingSignals(Protocol):
    """The signals that end a run, and those of them that this node has had."""

    ending: set[Any]
    first_ending: int | None
    endings: int

    def relay(self, number: int) -> None: ...


class _Wakeup(Enum):
    """What the supervisor's own thread has for the thread that keeps in touch."""

    STATUS_CHANGED = auto()
    CLOSED = auto()


class MultiNode(Cluster):
    """A Cluster whose nodes agree through a store on the leader."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        settings: SharedSettings,
        signals: EndingSignals,
        start_helper: StartHelper,
    ) -> None:
        super().__init__()
        self.rendezvous: Rendezvous = rendezvous
        self.name = rendezvous.name
        self.node_id = None
        self.machine = rendezvous.machine or self.machine
        self.node_rank = rendezvous.rank
        self.signals = signals
        self._start_helper = start_helper
        self._farewell: NodeStatus | None = None  # is sent until the leader has a new session
        self._has_met = False
        self._status = NodeStatus(rendezvous.name, settings)
        self._state: ClusterState | None = None
        self._leader: Leader | None = None  # only on the node that leads
        self._open_round: Round | None = None
        self._result: Any = None  # of the last round
        self._problem: RendezvousError | None = None
        # The clock runs only while this node does, so a job that is suspended whole loses no node.
        self._clock = 0.0
        self._heard_at = 0.0
        self._next_beat_at = 0.0
        self._waiting_since = 0.0
        self._port_in_use_since: float | None = None
        self._running_since: float | None = None
        self._connected_at = rendezvous.join_timeout  # at the latest; it has torch to import first
        self._published = ""
        self._changed = threading.Condition()
        self._inbox: SimpleQueue[StoreNews | _Wakeup] = SimpleQueue()
        self.connection = self._new_connection()
        threading.Thread(target=self._keep_in_touch, name="cluster", daemon=True).start()

    def _new_connection(self) -> StoreConnection:
        """What an earlier connection still delivers is dropped."""

        def deliver(news: StoreNews) -> None:
            if self._deliver is deliver:
                self._inbox.put(news)

        self._deliver: Deliver = deliver
        connection = self._connect(self._start_helper, deliver)
        connection.start()
        return connection

    def _connect(self, start_helper: StartHelper, deliver: Deliver) -> StoreConnection:
        return StoreProcess(start_helper, self.rendezvous, deliver)

    @property
    def spares(self) -> tuple[Spare, ...]:
        return self._state.spares if self._state and not self.is_cut_off else ()

    def arrive(self, report: T, merge: Merge[T], offer: NodeOffer | None = None) -> None:
        with self._changed:
            self._status.offer = offer or NodeOffer()
            self.post(report, Round(type(report), merge, admits=True))

    def wait_until_formed(self, seconds: float = math.inf) -> bool:
        end = time.monotonic() + seconds
        self._await_result(lambda: self.is_spare or time.monotonic() > end)
        return time.monotonic() <= end

    def stays_spare(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        self._await_result(lambda: time.monotonic() > end)
        return self.is_spare and time.monotonic() > end

    def disband(self, departures: Departures) -> None:
        with self._changed:
            while self._leader and self._leader.has_followers and not self.is_cut_off:
                self._changed.wait(_TICK)  # each has to have read the last round's result
            old = replace(self._status, leaving=True)
            was_cut_off = self.is_cut_off
            self._forget_session()
            if was_cut_off:  # a call to a frozen host never returns
                lost, self.connection = self.connection, self._new_connection()
                threading.Thread(target=lost.close, daemon=True).start()
                self._leader = None
            elif self._leader:
                self._lead(departures.staying, departures.spares)
            else:
                self._farewell = old
        self._inbox.put(_Wakeup.STATUS_CHANGED)

    def _forget_session(self) -> None:
        waits = max(self.rendezvous.wait_for_replacement, 4 * self.rendezvous.lost_after)
        self.rendezvous = replace(self.rendezvous, join_timeout=waits, is_late=False)
        self._status = NodeStatus(self.name, self._status.shared_settings)
        self._state = None
        self._open_round = None
        self._problem = None
        self._running_since = None
        self._waiting_since = self._clock
        self._rescue = RescueOrder()
        self.is_cut_off = False
        self.was_dropped = False
        self.lost.clear()
        self.lost_machines.clear()

    def _lead(self, returning: int = 0, spares: int = 0) -> None:
        session = secrets.token_hex(8)
        settings = self._status.shared_settings
        beat = self._leader.state.beat if self._leader else 0  # the store's keys go by it
        self._state = ClusterState(self.rendezvous.job, settings, session, self.name, beat)
        self._leader = Leader(self.rendezvous, self._state, returning, spares)
        self.node_id = LEADER_ID
        self._status.session = session
        self._port_in_use_since = None

    def arrivals(self, kind: type[T]) -> T | None:
        self._await_result()
        if self._problem:
            raise self._problem
        return self._result if isinstance(self._result, kind) else None

    def agree(self, report: T, merge: Merge[T]) -> T:
        self.post(report, Round(type(report), merge))
        result: T | None = self.collect()
        return merge([report]) if result is None else result

    def post(self, report: object, new_round: Round) -> None:
        """Send this node's report for a round, without waiting for the others'."""
        with self._changed:
            self._status.round += 1
            self._status.report = plain(report)
            self._status.topic = new_round.kind.__name__
            self._status.active = False
            self._open_round = new_round
            self._result = None
        self._inbox.put(_Wakeup.STATUS_CHANGED)

    def collect(self) -> Any:
        """Wait for the round's result. None if this node is cut off."""
        self._await_result()
        with self._changed:
            # Every member has stopped its attempt by now, and these must not affect the next one.
            self._status.halt = False
            self._status.progress = False
            return self._result

    def tell(self, *, halt: bool = False, progress: bool = False, running: bool = False) -> None:
        with self._changed:
            if running and self._running_since is None:
                self._running_since = self._clock
            if (halt and not self._status.halt) or (progress and not self._status.progress):
                self._status.halt |= halt
                self._status.progress |= progress
                self._inbox.put(_Wakeup.STATUS_CHANGED)

    def share_activity(self, active: bool) -> bool:
        self._status.active = active  # the next heartbeat takes it along
        return bool(self._state and self._state.active and not self.is_cut_off)

    def share_saves(self, saves: tuple[Candidate, ...]) -> None:
        with self._changed:
            self._status.saves = saves
        self._inbox.put(_Wakeup.STATUS_CHANGED)

    def exchange_rescue(self, report: RescueReport) -> RescueOrder:
        with self._changed:
            if self.is_cut_off or self._status.joining or self._state is None:
                return super().exchange_rescue(report)
            if report != self._status.rescue:
                self._status.rescue = report
                self._inbox.put(_Wakeup.STATUS_CHANGED)
            self._rescue = self._state.rescue
            return self._rescue

    def share_ranks(self, report: NodeReport) -> None:
        with self._changed:  # the next heartbeat takes it along
            self._status.ranks = report
            self._status.ranks_round = self._status.round

    def ranks_of_other_nodes(self) -> list[NodeReport]:
        with self._changed:
            return self._leader.ranks_of_followers(self._status.ranks_round) if self._leader else []

    def share_findings(self, findings: Findings) -> None:
        with self._changed:
            if self._leader:
                state = self._leader.state
                state.findings = findings
                state.findings_round = self._status.ranks_round

    @property
    def findings(self) -> Findings:
        state = self._state
        is_current = state and state.findings_round == self._status.ranks_round
        return state.findings if state and is_current else Findings()

    def take_saves_of_lost_nodes(self) -> list[Candidate]:
        with self._changed:
            if self._leader is None:
                return []
            saves = self._leader.saves_of_lost_nodes
            self._leader.saves_of_lost_nodes = []
            return saves

    @property
    def halted(self) -> bool:
        if self.is_cut_off:
            return bool(self.lost)
        told_to_halt = self._state and self._state.halt and not self._status.joining
        return bool(self._problem or told_to_halt or self.is_spare)

    @property
    def made_progress(self) -> bool:
        return bool(self._state and self._state.progress)

    @property
    def has_newcomer(self) -> bool:
        return bool(self._state and self._state.newcomer)

    def go_alone(self) -> None:
        with self._changed:
            self.is_cut_off = True
            self._status.leaving = True
        self._inbox.put(_Wakeup.STATUS_CHANGED)

    def close(self, code: int) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        with self._changed:
            if self._leader:
                self._leader.state.exit_code = code
            self._status.leaving = True
            self._publish()
            while self._leader and not self._leader.all_have_left(self._clock):
                if self.is_cut_off or time.monotonic() > deadline:
                    break
                self._changed.wait(_TICK)
        self._inbox.put(_Wakeup.CLOSED)
        self.connection.close()

    def _await_result(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        with self._changed:
            while self._open_round and not (self.is_cut_off or self._problem or gives_up()):
                # A first signal leaves time to agree on the resume point. A second does not.
                is_patient = not self._status.joining or (self.is_spare and self.rendezvous.stays)
                if self.signals.endings > (1 if is_patient else 0):
                    self.go_alone()
                self._changed.wait(_TICK)

    def _keep_in_touch(self) -> None:
        last = time.monotonic()
        while _Wakeup.CLOSED not in (batch := self._take_inbox()):
            with self._changed:
                now = time.monotonic()
                self._clock += min(now - last, self.rendezvous.lost_after / 4)
                last = now
                for news in batch:
                    self._on_news(news)
                self._publish()
                if self._state and not self.is_cut_off:
                    self._follow_state(self._state)
                self._check_time_limits()
                self._changed.notify_all()

    def _take_inbox(self) -> list[StoreNews | _Wakeup]:
        """Wait for news, but not past the next heartbeat."""
        try:
            batch = [self._inbox.get(timeout=max(0.0, self._next_beat_at - self._clock))]
        except Empty:
            return []
        while not self._inbox.empty():
            batch.append(self._inbox.get())
        return batch

    def _on_news(self, news: StoreNews | _Wakeup) -> None:
        if not isinstance(news, _Wakeup):
            self._connected_at = min(self._connected_at, self._clock)
        match news:
            case BecameLeader():
                self._lead()
            case StatusesRead(statuses) if self._leader:
                for node_id, text in statuses:
                    if status := decode(NodeStatus, text):
                        self._leader.receive(node_id, status, self._clock)
            case StateRead(node_id, text):
                state = decode(ClusterState, text)
                is_old = state and self._farewell and state.session == self._farewell.session
                is_own = state and (self._status.joining or state.session == self._status.session)
                if state and is_own and not is_old:
                    self._farewell = None
                    self._state = state
                    self.node_id = node_id
                    self._status.session = state.session
                    self._heard_at = self._clock
                    self._port_in_use_since = None
            case PortChecked(in_use=False):
                self._port_in_use_since = None
            case PortChecked() if self._port_in_use_since is None:
                self._port_in_use_since = self._clock
            case StoreFailed(reason):
                text = f"The process that talks to the other nodes failed: {reason}."
                if self._status.joining:
                    self._refuse(RendezvousError(text, exits.RETRY_ELSEWHERE))
                else:
                    self._lose(self.name)

    def _publish(self) -> None:
        """Send this node's status, or the leader's state, if it has changed or a beat is due."""
        self._status.signal = self.signals.first_ending
        message: NodeStatus | ClusterState = self._farewell or self._status
        if self._leader:
            message = self._leader.state
            self._leader.receive(LEADER_ID, replace(self._status), self._clock)
            self._leader.update(None if self.is_cut_off else self._open_round, self._clock)
        if encode(message) != self._published or self._clock >= self._next_beat_at:
            message.beat += 1
            self._published = encode(message)
            self._next_beat_at = self._clock + self.rendezvous.beat
            self.connection.send(self._published)

    def _follow_state(self, state: ClusterState) -> None:
        is_member = state.is_member(self.node_id)
        if is_member:
            self._take_result(state)
        if self._status.joining:
            self._check_admission(state)
            return
        if state.signal and state.signal in self.signals.ending and not self.signals.first_ending:
            self.signals.relay(state.signal)
        if not self._leader and (not is_member or state.exit_code is not None):
            self.was_dropped = not is_member
            self._lose(state.leader if is_member else self.name)

    def _take_result(self, state: ClusterState) -> None:
        """End the open round, if the leader has."""
        status = self._status
        ended = state.last_round
        if not self._open_round or not (status.joining or ended.round == status.round):
            return
        self._result = checked(self._open_round.kind, ended.value)
        if self._result is not None:
            status.joining = False
            status.round = ended.round
            status.report = None
            if self._open_round.admits:
                self.arrival = self._result
            self._open_round = None
            self.size = ended.size
            self.session = state.session
            self.lost += ended.lost
            self.lost_machines += ended.lost_machines
            self.is_spare = False
            self._has_met = True

    def _check_admission(self, state: ClusterState) -> None:
        """Stop waiting to join if the leader will never let this node in."""
        offer = self._status.offer
        stays = self.rendezvous.stays
        has_rank = self.node_rank is not None and self.node_rank < self.rendezvous.most
        problem = admission.refusal(state, self._status, stays)
        if state.has_formed and self._open_round and state.exit_code is None:
            self.is_spare = True
            self._status.offer = replace(offer, is_spare=offer.is_spare or not has_rank)
            self._waiting_since = self._heard_at  # a spare node waits for as long as the job runs
        elif self.is_spare and state.exit_code is not None:
            problem = problem or admission.end_of_spare(state.exit_code, has_rank, stays)
            self.is_spare = problem is not None
        if problem:
            self._refuse(problem)

    def _check_time_limits(self) -> None:
        rendezvous = self.rendezvous
        now = self._clock
        if not self._status.joining:
            if not self._leader and self._state and now - self._heard_at > rendezvous.silence:
                self._lose(self._state.leader)
        elif self._port_in_use_since is not None:
            text = f"Port {rendezvous.address}, where the nodes meet, is in use by something else."
            if now - self._port_in_use_since > rendezvous.silence:
                text = f"{text} Set cluster.port to a free one on every node."
                self._refuse(RendezvousError(text, exits.USAGE))
        elif self._running_since is not None and not self._problem:
            # The job trains, so all its nodes are there. A missing mendrun is no reason to end it.
            if now - max(self._running_since, self._connected_at) > rendezvous.lost_after:
                self.go_alone()
        elif now - self._waiting_since > rendezvous.join_timeout:
            self._refuse(admission.timeout(self._state, rendezvous, self._has_met))

    def _refuse(self, problem: RendezvousError) -> None:
        """Give up joining."""
        if self.rendezvous.is_late:
            self.go_alone()
        elif not (self._problem or self.is_cut_off):
            self._problem = problem

    def _lose(self, name: str) -> None:
        """Leave the cluster. `name` is the node that was lost, as this one sees it."""
        if not self.is_cut_off:
            self.lost.append(name)
            self.go_alone()
