"""Files in Prometheus's text format: one in the run folder, and one for node_exporter."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from mendrun.exits import Outcome
from mendrun.record import timeline
from mendrun.record.journal import Journal, Listener
from mendrun.record.live import LiveStatus, read_live, rows_of
from mendrun.record.summary import Summary

HELP = {
    "attempts_total": "Attempts launched.",
    "last_step": "The last step of the newest attempt that took one.",
    "last_step_timestamp_seconds": "When that step was taken.",
    "useful_seconds": "Time spent on the steps that were kept.",
    "lost_steps": "Steps that a later attempt went back past.",
    "lost_seconds": "Time spent on those steps, and down between attempts.",
    "failures_total": "Failed attempts, by cause.",
    "restarts_total": "Failed attempts that another one followed, by cause.",
    "outcome": "1 for the run's present outcome.",
    "loss": "The latest loss.",
    "seconds_at_risk": "Training since the last verified checkpoint.",
    "rank_phase_seconds": "What each rank spends of a recent step on data, compute and waiting.",
    "slow_rank": "The share of the job's time that a slow rank costs.",
}
_FOLDER_SECONDS = 15.0
Sample = tuple[str, dict[str, str], float]


class Textfile(Listener):
    """Rewrites the metrics file whenever the summary is saved."""

    def __init__(
        self,
        journal: Journal,
        path: Path,
        labels: Mapping[str, str],
        speaks: Callable[[], bool] = lambda: True,
    ) -> None:
        self.journal, self.path, self.labels, self._speaks = journal, path, labels, speaks

    def saved(self) -> None:
        if not self._speaks():
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _write_for_collector(self.path, _exposition(self.journal, self.labels))
        except OSError as error:
            self.journal.warn(f"metrics.textfile {self.path} cannot be written ({error.strerror}).")


class FolderMetrics(Listener):
    """Keeps metrics.prom at the top of the run folder, from the first steps on."""

    def __init__(self, journal: Journal, labels: Mapping[str, str]) -> None:
        self._journal, self._labels = journal, labels
        self._next_at = -math.inf

    def saved(self) -> None:
        journal, summary = self._journal, self._journal.summary
        # Neither a launch nor a restart should wait for the library's import.
        is_training = bool(summary.attempts and journal.attempt.last_step_at)
        is_due = is_training and not journal.attempt.ended and time.monotonic() >= self._next_at
        if (is_due or summary.outcome != "running") and journal.folder.path == journal.folder.root:
            self._next_at = time.monotonic() + _FOLDER_SECONDS
            journal.replace(journal.folder.metrics, _exposition(journal, self._labels))


def _write_for_collector(path: Path, text: str) -> None:
    """Atomically. Unlike the record it is not private, as the collector is another user."""
    spare = path.with_name(f".{path.name}.new")
    spare.write_text(text, encoding="utf-8", errors="backslashreplace")
    spare.replace(path)


def _of_summary(summary: Summary) -> Iterator[Sample]:
    attempts, spans = summary.attempts, timeline.spans(summary.attempts, time.time())
    yield "attempts_total", {}, len(attempts)
    for attempt in [attempt for attempt in attempts if attempt.last_step_at][-1:]:
        yield "last_step", {}, attempt.last_step or 0
        yield "last_step_timestamp_seconds", {}, attempt.last_step_at or 0
    yield "useful_seconds", {}, sum(span.seconds for span in spans if span.activity == "training")
    yield "lost_steps", {}, sum(timeline.steps_lost(attempts))
    yield "lost_seconds", {}, timeline.seconds_lost(spans)
    for name, counted in (("failures_total", attempts), ("restarts_total", attempts[:-1])):
        for cause, count in Counter(each.cause for each in counted if each.cause).items():
            yield name, {"cause": cause}, count
    for outcome in get_args(Outcome):
        yield "outcome", {"outcome": outcome}, int(outcome == summary.outcome)


def _of_ranks(statuses: list[LiveStatus], has_succeeded: bool) -> Iterator[Sample]:
    for loss in [status.loss for status in statuses if status.loss is not None][:1]:
        yield "loss", {}, loss
    for lead in statuses[:1]:
        at_risk = min(status.seconds_at_risk for status in statuses)
        yield "seconds_at_risk", {}, 0.0 if has_succeeded else at_risk
        if slow := lead.slow:
            yield "slow_rank", {"rank": str(slow.rank), "phase": slow.phase}, slow.share
    for row in rows_of(statuses):
        for phase, seconds in zip(("data", "compute", "wait"), row.recent or (), strict=False):
            labels = {"rank": str(row.rank), "node": str(row.node), "phase": phase}
            yield "rank_phase_seconds", labels, seconds


def _exposition(journal: Journal, common: Mapping[str, str]) -> str:
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    statuses = []
    with suppress(OSError):
        statuses = [status for _, status in read_live(journal.folder.root)]
    # A file's name need not be UTF-8.
    common = {key: text.encode(errors="replace").decode() for key, text in common.items()}
    families: dict[str, Any] = {}
    of_ranks = _of_ranks(statuses, journal.summary.outcome == "succeeded")
    for name, own, value in (*_of_summary(journal.summary), *of_ranks):
        if name not in families:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families[name] = kind(f"mendrun_{name}", HELP[name], labels=[*common, *own])
        families[name].add_metric([*common.values(), *own.values()], value)
    registry = CollectorRegistry()
    registry.register(_Collected(list(families.values())))
    return generate_latest(registry).decode()


class _Collected:
    """A collector, as the library wants one, of metrics that are known already."""

    def __init__(self, families: list[Any]) -> None:
        self._families = families

    def collect(self) -> list[Any]:
        return self._families
