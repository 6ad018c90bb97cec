"""Gives each message of an attempt to every detector."""

from collections.abc import Iterator

from mendrun.job.job import Job
from mendrun.monitor.actions import Action, Detector, Usage, Warn
from mendrun.monitor.data import DataDetector
from mendrun.monitor.hangs import AUTO_TIMEOUT, HangDetector
from mendrun.monitor.logs import LogDetector
from mendrun.monitor.numerics import NumericsDetector
from mendrun.monitor.progress import ProgressDetector
from mendrun.monitor.ranks.comparison import RankWatch
from mendrun.monitor.remedy_check import RemedyCheck
from mendrun.monitor.skips import SkipDetector
from mendrun.monitor.starts import KnownSaves
from mendrun.monitor.workers import Worker, Workers
from mendrun.policy.schema import Policy
from mendrun.probe.protocol import CapabilityOff, HookFailed, Message


class Monitor:
    """The workers of one attempt, and the detectors that judge them."""

    def __init__(
        self,
        policy: Policy,
        job: Job,
        known: KnownSaves,
        now: float,
        *,
        numbers_failed: bool = False,
        is_rehearsal: bool = False,
        observe: bool = False,
    ) -> None:
        self.workers = workers = Workers()
        rules, timeout = policy.rules.values(), policy.hang.timeout
        self._climb_is_asked = any(rule.enabled and "diverged" in rule.when.cause for rule in rules)
        climb_fails = self._climb_is_asked or numbers_failed
        self.numerics = NumericsDetector(workers, policy.numerics.patience, climb_fails)
        seconds = AUTO_TIMEOUT if timeout == "auto" else float(timeout)
        self.hangs = HangDetector(seconds, now, may_force_stacks=not observe)
        self.check = RemedyCheck(
            job, workers, known, policy.restarts.max_lost_work, not is_rehearsal
        )
        self.progress = ProgressDetector(
            workers, known.trainings, self.check.proof, job.since_trail
        )
        self.ranks = RankWatch(workers)
        self._detectors: tuple[Detector, ...] = (
            self.check,
            self.numerics,
            self.progress,
            SkipDetector(workers),
            DataDetector(known.reads),
            LogDetector(rules),
            self.hangs,
            self.ranks,
        )

    def on_message(self, worker: Worker, message: Message, now: float) -> Iterator[Action]:
        self.workers.see(worker, message, now)
        if isinstance(message, HookFailed):
            yield Warn(f"A probe hook failed and was removed: {message.hook}: {message.error}")
        elif isinstance(message, CapabilityOff):
            yield Warn(message.text)
        for detector in self._detectors:
            yield from detector.on_message(worker, message, now)

    def on_tick(self, usage: Usage, now: float) -> Iterator[Action]:
        for detector in self._detectors:
            yield from detector.on_tick(self.workers, usage, now)

    def on_exit(self, usage: Usage) -> Iterator[Action]:
        for detector in self._detectors:
            yield from detector.on_exit(self.workers, usage)

    def on_progress(self) -> None:
        """The job is past its failure, so a climb is no longer a sign that it has come back."""
        self.numerics.climb_fails = self._climb_is_asked
