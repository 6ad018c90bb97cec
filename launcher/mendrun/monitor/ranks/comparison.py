"""What each node reports of its ranks, and what the leader finds by comparing all of them."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from mendrun.monitor.actions import Action, Detector
from mendrun.monitor.ranks.collectives import RankCollectives, Standstill, explain_standstill
from mendrun.monitor.ranks.drift import Checksums, DriftJudge
from mendrun.monitor.ranks.paces import Pace, PaceMeter
from mendrun.monitor.ranks.stacks import is_waiting
from mendrun.monitor.ranks.stragglers import SlowRank, StragglerJudge, describe_slow
from mendrun.monitor.workers import Worker, Workers
from mendrun.probe import protocol
from mendrun.probe.protocol import Message, ReplicaChecksums, Stack, Step

_KEPT_CHECKS, _KEPT_MODELS = 4, 16  # of each rank's each model, and of those
_KEPT_STEPS = 64
_FRESH_SECONDS = 5.0  # for which a check is sent with every heartbeat
# A node's status must stay well under the store's limit, whatever its ranks and its models.
_MOST_CHECKSUM_BYTES, _MOST_CALLS = 2**18, 1024


@dataclass(frozen=True)
class NodeReport:
    """One node's ranks."""

    node: int = 0
    host: str = ""
    paces: tuple[Pace, ...] = ()
    checksums: tuple[Checksums, ...] = ()
    collectives: tuple[RankCollectives, ...] = ()
    # What it has found on its machine, once it has heard that one of its ranks is slow.
    evidence: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Findings:
    """The leader's answer."""

    slow: SlowRank | None = None
    slow_text: str = ""  # once that rank's node has looked for evidence
    drift: tuple[str, ...] = ()
    standstill: Standstill | None = None


class RankWatch(Detector):
    """Collects what this node's ranks report. The leader judges it."""

    def __init__(self, workers: Workers) -> None:
        self.weight_names: dict[str, tuple[str, ...]] = {}
        self._workers = workers
        self._meters: dict[Worker, PaceMeter] = defaultdict(PaceMeter)
        self._checks: dict[Worker, dict[str, deque[tuple[float, ReplicaChecksums]]]] = {}
        self._stacks: dict[Worker, Stack] = {}
        self._steps: dict[Worker, deque[Step]] = defaultdict(lambda: deque(maxlen=_KEPT_STEPS))
        self._launches: dict[int | None, list[int]] = defaultdict(list)  # each rank's pids so far
        self._has_parallel_jobs = False

    def on_message(self, worker: Worker, message: Message, now: float) -> Sequence[Action]:
        if isinstance(message, Step):
            self._stacks.pop(worker, None)
            if message.updated and worker.main and message.model == worker.main.number:
                self._steps[worker].append(message)
        elif isinstance(message, protocol.FirstUpdate):
            self._steps.pop(worker, None)
            ranks = [each.rank or 0 for each in self._workers.ranks if each.first_update]
            self._has_parallel_jobs |= len(set(ranks)) < len(ranks)
        elif isinstance(message, protocol.StepTime):
            self._meters[worker].see(message)
        elif isinstance(message, protocol.FetchTime):
            self._meters[worker].fetches.append(message)
        elif isinstance(message, protocol.Peers):
            self._meters[worker].peers = message
        elif isinstance(message, protocol.ReplicaWeights):
            self.weight_names[self._in_launch(worker, message.replica)] = message.names
        elif isinstance(message, ReplicaChecksums):
            models = self._checks.setdefault(worker, {})
            models.setdefault(message.replica, deque(maxlen=_KEPT_CHECKS)).append((now, message))
            if len(models) > _KEPT_MODELS:
                del models[next(iter(models))]
        elif isinstance(message, Stack):
            self._stacks[worker] = message
        elif isinstance(message, protocol.Gone) and worker not in self._workers.ranks:
            for each in (self._meters, self._checks, self._stacks, self._steps):
                each.pop(worker, None)
        return ()

    def _in_launch(self, worker: Worker, replica: str) -> str:
        """A shell script may train the same model several times, one after another."""
        launches = self._launches[worker.rank]
        if worker.os_pid not in launches:
            launches.append(worker.os_pid)
        return f"{replica}/{launches.index(worker.os_pid)}"

    @property
    def last_steps(self) -> Sequence[Step]:
        """Those of the lowest rank that has a loss, if any has one."""
        steps = [self._steps[w] for w in self._workers.ranks if self._steps.get(w)]
        with_loss = (each for each in steps if any(step.loss is not None for step in each))
        return next(with_loss, steps[0] if steps else ())

    def paces(self) -> tuple[Pace, ...]:
        ranks, found = self._workers.ranks, []
        for worker in ranks:
            step = worker.step + (self._workers.base_of(worker.main) if worker.main else 0)
            found.append(self._meters[worker].pace(worker, step, has_neighbours=len(ranks) > 1))
        return tuple(replace(p, workload=None) if self._has_parallel_jobs else p for p in found)

    def checksums(self, now: float | None) -> tuple[Checksums, ...]:
        """The fresh ones; with no `now`, all that are kept. Ranks that are alike share one."""
        alike: dict[ReplicaChecksums, list[int]] = defaultdict(list)
        for worker in () if self._has_parallel_jobs else self._workers.ranks:
            for when, check in chain(*self._checks.get(worker, {}).values()):
                if now is None or now - when < _FRESH_SECONDS:
                    base = self._workers.base_of(worker.main) if worker.main else 0
                    replica = self._in_launch(worker, check.replica)
                    own = check._replace(replica=replica, step=base + check.step)
                    alike[own].append(worker.rank or 0)
        found, room = [], _MOST_CHECKSUM_BYTES
        for check in sorted(alike, key=lambda each: -each.step):
            if (room := room - len(check.checksums)) >= 0:
                found.append(Checksums(*check, tuple(alike[check])))
        return tuple(found)

    def collectives(self) -> tuple[RankCollectives, ...]:
        stacks = [(w, self._stacks[w]) for w in self._workers.living if w in self._stacks]
        found = tuple(
            RankCollectives(w.rank, s.collectives, is_waiting(s), "".join(s.frames[-1:]))
            for w, s in stacks
            if s.collectives and w.rank is not None
        )
        is_too_much = sum(len(each.calls) for each in found) > _MOST_CALLS
        return () if is_too_much or len({each.rank for each in found}) < len(found) else found


class Comparer:
    """The leader's part: it has every node's latest report."""

    def __init__(self) -> None:
        self._stragglers, self._drift = StragglerJudge(), DriftJudge()
        self._drift_texts: tuple[str, ...] = ()

    def compare(
        self,
        reports: Sequence[NodeReport],
        weight_names: Mapping[str, Sequence[str]],
        is_final: bool = False,
    ) -> Findings:
        """`is_final` is for a job that has trained to its end."""
        checksums = [each for report in reports for each in report.checksums]
        self._drift_texts += tuple(self._drift.judge(checksums, weight_names, is_final))
        standstill = explain_standstill([each for r in reports for each in r.collectives])
        slow = self._stragglers.judge([pace for report in reports for pace in report.paces])
        text = ""
        for report in reports if slow else ():
            if slow and report.evidence is not None and has_rank(report, slow.rank):
                text = describe_slow(slow, f"node {report.node} ({report.host})", report.evidence)
        return Findings(slow, text, self._drift_texts, standstill)


def has_rank(report: NodeReport, rank: int) -> bool:
    return any(pace.rank == rank for pace in report.paces)
