"""A cluster of several nodes. A thread keeps in touch with them, whatever the supervisor does."""

import secrets
import threading
import time
from dataclasses import replace
from enum import Enum, auto
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from mendrun import exits
from mendrun.cluster.checkpoints import Candidate
from mendrun.cluster.cluster import Cluster, Merge, RendezvousError, T
from mendrun.cluster.leader import LEADER_ID, Leader, Round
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
from mendrun.policy.units import duration_text
from mendrun.rescue.messages import RescueOrder, RescueReport

_TICK = 0.1
_CLOSE_SECONDS = 3.0  # how long the leader keeps the store open for the others to leave


class EndingSignals(Protocol):
    """The signals that end a run, and those of them that this node has had."""

    ending: set[Any]
    first_ending: int | None
    endings: int

    def receive(self, number: int, _: object) -> None: ...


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
        self.signals = signals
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
        self._published = ""
        self._changed = threading.Condition()
        self._inbox: SimpleQueue[StoreNews | _Wakeup] = SimpleQueue()
        self.connection = self._connect(start_helper, self._inbox.put)
        self.connection.start()
        threading.Thread(target=self._keep_in_touch, name="cluster", daemon=True).start()

    def _connect(self, start_helper: StartHelper, deliver: Deliver) -> StoreConnection:
        return StoreProcess(start_helper, self.rendezvous, deliver)

    def arrive(self, report: T, merge: Merge[T]) -> None:
        self.post(report, Round(type(report), merge, admits=True))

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
        return bool(self._problem or told_to_halt)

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

    def _await_result(self) -> None:
        with self._changed:
            while self._open_round and not (self.is_cut_off or self._problem):
                # A first signal leaves time to agree on the resume point. A second does not.
                if self.signals.endings > (0 if self._status.joining else 1):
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
        match news:
            case BecameLeader():
                session = secrets.token_hex(8)
                settings = self._status.shared_settings
                self._state = ClusterState(self.rendezvous.job, settings, session, self.name)
                self._leader = Leader(self.rendezvous, self._state)
                self.node_id = LEADER_ID
                self._status.session = session
                self._port_in_use_since = None
            case StatusesRead(statuses) if self._leader:
                for node_id, text in statuses:
                    if status := decode(NodeStatus, text):
                        self._leader.receive(node_id, status, self._clock)
            case StateRead(node_id, text):
                state = decode(ClusterState, text)
                if state and (self._status.joining or state.session == self._status.session):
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
                    self._refuse(text, exits.RETRY_ELSEWHERE)
                else:
                    self._lose(self.name)

    def _publish(self) -> None:
        """Send this node's status, or the leader's state, if it has changed or a beat is due."""
        self._status.signal = self.signals.first_ending
        message: NodeStatus | ClusterState = self._status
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
            self.signals.receive(state.signal, None)
        if not self._leader and (not is_member or state.exit_code is not None):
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
            self.lost += ended.lost

    def _check_admission(self, state: ClusterState) -> None:
        """Stop waiting to join if the leader will never let this node in."""
        difference = state.shared_settings.difference(self._status.shared_settings)
        is_spare = state.has_formed and self.rendezvous.is_elastic
        if state.refusal:
            self._refuse(f"{state.refusal}.", exits.USAGE)
        elif is_spare and difference:
            text = f"{state.leader} and {self.name} have different {difference}."
            self._refuse(text, exits.USAGE)
        elif is_spare and state.exit_code is None:
            self._waiting_since = self._heard_at  # a spare node waits for as long as the job runs
        elif is_spare and self._waiting_since and state.exit_code is not None:
            self._refuse("The job ended before it could take this node in.", state.exit_code % 256)

    def _check_time_limits(self) -> None:
        rendezvous = self.rendezvous
        now = self._clock
        if not self._status.joining:
            if not self._leader and self._state and now - self._heard_at > rendezvous.silence:
                self._lose(self._state.leader)
        elif self._port_in_use_since is not None:
            text = f"Port {rendezvous.address}, where the nodes meet, is in use by something else."
            if now - self._port_in_use_since > rendezvous.silence:
                self._refuse(f"{text} Set cluster.port to a free one on every node.", exits.USAGE)
        elif self._running_since is not None and not self._problem:
            # The job trains, so all its nodes are there. A missing mendrun is no reason to end it.
            if now - self._running_since > rendezvous.lost_after:
                self.go_alone()
        elif now - self._waiting_since > rendezvous.join_timeout:
            self._refuse(self._join_timeout_text(), exits.RETRY_ELSEWHERE)

    def _join_timeout_text(self) -> str:
        rendezvous = self.rendezvous
        state = self._state
        within = f"within {duration_text(rendezvous.join_timeout)} (cluster.join_timeout)"
        if state is None:
            return f"No leader answered at {rendezvous.address} {within}."
        if state.has_formed:
            return f"The job at {rendezvous.address} had no room for this node {within}."
        came = f"Only {state.present} of {rendezvous.fewest} nodes came"
        return f"{came} to {rendezvous.address} {within}."

    def _refuse(self, text: str, code: int) -> None:
        """Give up joining."""
        if self.rendezvous.is_late:
            self.go_alone()
        elif not (self._problem or self.is_cut_off):
            self._problem = RendezvousError(text, code)

    def _lose(self, name: str) -> None:
        """Leave the cluster. `name` is the node that was lost, as this one sees it."""
        if not self.is_cut_off:
            self.lost.append(name)
            self.go_alone()
