"""Has the ranks of a running attempt compared, acts on what is found, and writes the status."""

import time
from collections.abc import Callable
from dataclasses import replace

from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.hardware.slowdown import gpu_slowdowns
from mendrun.hardware.types import Hardware
from mendrun.monitor.actions import Alarm
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.ranks.comparison import Comparer, Findings, NodeReport, has_rank
from mendrun.monitor.ranks.stragglers import SlowRank, slow_prefix
from mendrun.monitor.workers import number
from mendrun.policy.schema import Policy
from mendrun.process.tree import ProcessTree
from mendrun.record.folder import owner_of
from mendrun.record.journal import Journal
from mendrun.supervisor.attempt.dispatch import Dispatcher
from mendrun.supervisor.attempt.status_file import StatusFile
from mendrun.supervisor.nodes import Nodes

_FEW_NODES = 8
_COMPARE_SECONDS = 0.25
_COMPARE_SECONDS_WITH_MANY = 1.5
_NODE_VARIABLES = ("GROUP_RANK", "NODE_RANK", "CROSS_RANK")


class RankComparison:
    """Compares the ranks. Nothing depends on it, so an error of its own only turns it off."""

    def __init__(
        self,
        monitor: Monitor,
        dispatcher: Dispatcher,
        status: StatusFile,
        tree: ProcessTree,
        *,
        policy: Policy,
        hardware: Hardware,
        journal: Journal,
        nodes: Nodes,
    ) -> None:
        self._policy = policy
        self._hardware = hardware
        self._journal = journal
        self._nodes = nodes
        self._monitor = monitor
        self._dispatcher = dispatcher
        self._status = status
        self._tree = tree
        self._comparer = Comparer()
        self._own = NodeReport()
        self._findings = Findings()
        self._examined: tuple[int, tuple[str, ...]] | None = None  # a rank, and the evidence
        self._folder_node = number(owner_of(self._journal.folder)) or 0
        self._next_at = 0.0
        self._is_off = False

    def poll(self) -> None:
        if time.monotonic() >= self._next_at or self._status.awaits_first_step:
            is_small = self._nodes.cluster.size <= _FEW_NODES
            pause = _COMPARE_SECONDS if is_small else _COMPARE_SECONDS_WITH_MANY
            self._next_at = time.monotonic() + pause
            self._safely(self._update)

    def on_exit(self) -> None:
        """Make the last report, which the next round takes to the leader."""
        self._safely(lambda: self._share(now=None))

    def write_last_status(self, has_finished: bool) -> None:
        """Compare the nodes' last reports, once the round on the result has brought them."""
        self._safely(lambda: self._status.write(self._compare(has_finished), self._findings))

    def _safely(self, work: Callable[[], None]) -> None:
        try:
            if not self._is_off:
                work()
        except Exception as error:  # mendrun's own bug must never kill a job
            self._is_off = True
            self._monitor.hangs.standstill = None
            self._journal.internal_error(error, "Its status and its comparison of ranks are off")

    def _update(self) -> None:
        self._share(time.time())
        reports = self._compare(is_final=False)
        slow = self._findings.slow
        if slow and self._own.evidence is None and has_rank(self._own, slow.rank):
            self._share(time.time())  # now with the evidence
            reports = self._compare(is_final=False)
        self._monitor.hangs.standstill = self._findings.standstill
        if self._findings.slow:
            self._on_slow(self._findings.slow, self._findings.slow_text, reports)
        self._status.update(reports, self._findings)

    def _share(self, now: float | None) -> None:
        ranks = self._monitor.ranks
        lead = self._monitor.workers.lead
        slow = self._findings.slow
        given = (number(lead.env.get(name)) for name in _NODE_VARIABLES if lead)
        node = next((each for each in given if each is not None), self._folder_node)
        paces = ranks.paces()
        host = self._journal.summary.host
        self._own = NodeReport(node, host, paces, ranks.checksums(now), ranks.collectives())
        if slow and has_rank(self._own, slow.rank):
            self._own = replace(self._own, evidence=self._evidence(slow.rank))
        self._nodes.cluster.share_ranks(self._own)

    def _evidence(self, rank: int) -> tuple[str, ...]:
        if self._examined is None or self._examined[0] != rank:
            pids = {process.pid for process in self._tree.processes()}
            self._examined = rank, gpu_slowdowns(self._hardware, pids)
        return self._examined[1]

    def _compare(self, is_final: bool) -> list[NodeReport]:
        """Compare the ranks, and return the reports that this node has, with its own first."""
        cluster = self._nodes.cluster
        reports = [self._own, *cluster.ranks_of_other_nodes()]
        if cluster.leads:
            names = self._monitor.ranks.weight_names
            self._findings = self._comparer.compare(reports, names, is_final)
            cluster.share_findings(self._findings)
        else:
            self._findings = cluster.findings
        for text in self._findings.drift:
            self._journal.warn(text)
        return reports

    def _on_slow(self, slow: SlowRank, text: str, reports: list[NodeReport]) -> None:
        if not text:
            return
        # The figures differ each time, and a node's ranks may take turns at being the slowest.
        nodes = [report for report in reports if has_rank(report, slow.rank)]
        ranks = [pace.rank for report in nodes for pace in report.paces] if slow.others else []
        said = tuple(map(slow_prefix, (slow.rank, *ranks)))
        if not any(warning.startswith(said) for warning in self._journal.summary.warnings):
            self._journal.event("slow_rank", rank=slow.rank, phase=slow.phase, step=self._step)
            self._journal.warn(text)
        rules = self._policy.rules.values()
        asked = [rule.when for rule in rules if rule.enabled and "slow_rank" in rule.when.cause]
        is_asked = any(not when.detail or slow.phase in when.detail for when in asked)
        if is_asked and has_rank(self._own, slow.rank):
            diagnosis = Diagnosis("slow_rank", text, "", (), frozenset({slow.phase}), slow.rank)
            self._dispatcher.perform([Alarm(diagnosis)])

    @property
    def _step(self) -> int:
        return self._monitor.workers.position[1]
