"""Collects all that a failed attempt has shown, for the diagnosis."""

import signal
from contextlib import suppress
from pathlib import Path

import re2

from mendrun.checkpoints.ledger import Ledger
from mendrun.diagnosis.advice.installation import Installation
from mendrun.diagnosis.catalogue import Catalogue
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.evidence import Ending, Evidence, StalePadding
from mendrun.diagnosis.logs import diagnose_logs
from mendrun.diagnosis.statements import with_whole_assert
from mendrun.hardware.health import HealthWatch
from mendrun.hardware.memory import host_oom_kills, oom_kills
from mendrun.job.job import Job
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.workers import Workers
from mendrun.probe.protocol import LabelsMasked
from mendrun.supervisor.attempt.attempt import Attempt
from mendrun.text import display_path

_OWN_LOG_BYTES = 2**20


def gather_evidence(
    attempt: Attempt,
    job: Job,
    catalogue: Catalogue,
    health: HealthWatch,
    ledger: Ledger,
    installation: Installation,
) -> Evidence:
    workers = attempt.workers
    last_step_at = attempt.saves.last_step_at
    scanners = list(attempt.log.scanners.values())
    own_logs = _tails(attempt.dispatcher.connections.own_logs(workers.main))
    has_only_log = scanners and not (last_step_at or own_logs)
    whole = (
        diagnose_logs(scanners, failed=True, installation=installation) if has_only_log else None
    )
    base = workers.bases.get(workers.position[0], 0)
    # A rank that only received the NaN from another is not where it began.
    origins = [(w.nan_origin, w.rank) for w in workers.main if w.nan_origin]
    origins.sort(key=lambda each: (each[0].step, each[0].made == "received NaN"))
    origin, origin_rank = origins[0] if origins else (None, None)
    alarm = attempt.dispatcher.alarm
    hides_exception = alarm and alarm.cause == "hang" and any(w.leaves_with for w in workers.main)
    return Evidence(
        exit_code=attempt.exit_status,
        alarm=None if hides_exception else alarm,
        endings=tuple(sorted(_endings(attempt), key=lambda ending: ending.time)),
        logs=(*attempt.log.since(last_step_at - 0.5), *own_logs),
        from_whole_log=whole,
        padding_sides=job.observed.padding_sides,
        nonfinite=_bad_last_steps(attempt.monitor, catalogue),
        climb=attempt.monitor.numerics.climb,
        rate=_highest_rate(workers),
        stale_padding=stale_padding(workers, job, ledger),
        left_early=_left_early(workers),
        oom_killed=_has_risen(attempt.oom_kills_before, oom_kills()),
        oom_killed_on_host=_has_risen(attempt.host_oom_kills_before, host_oom_kills()),
        installation=installation,
        health=health.check(),
        nan_origin=origin and origin._replace(step=base + origin.step),
        nan_rank=origin_rank,
        bad_index=next((worker.bad_index for worker in workers.main if worker.bad_index), None),
        labels_masked=_labels_masked(attempt.monitor),
    )


def _has_risen(before: int | None, now: int | None) -> bool | None:
    return None if before is None or now is None else now != before


def _endings(attempt: Attempt) -> list[Ending]:
    found = []
    exit_status = attempt.exit_status
    has_exit_code = any((w.status or 0) > 0 and not w.crash for w in attempt.workers.main)
    for worker in attempt.workers.main:
        status = None if worker.was_ended_by_job else worker.status
        status = exit_status if exit_status and worker.os_pid == attempt.tree.root else status
        rejection = worker.rejection if status else None
        text = worker.crash.traceback if worker.crash else worker.leaves_with or rejection
        if text or status or (worker.died_unseen and worker.rank is not None):
            when = min(worker.crashed_at, worker.leaves_at, worker.exited_at, worker.gone_at, 2**40)
            if has_exit_code and status == -signal.SIGTERM and not text:
                when = min(worker.gone_at, 2**40)  # the launcher may have cut a slow exit short
            ending = Ending(
                when,
                worker.rank,
                with_whole_assert(text or ""),
                status,
                stacks=worker.crash_stacks,
                asked=worker.crash.asked if worker.crash else "",
            )
            found.append(ending)
    if not found and exit_status and exit_status < 0:  # the launcher was killed
        found.append(Ending(0.0, None, status=exit_status))
    return found


def _tails(files: dict[Path, int]) -> list[bytes]:
    """Read the end of what the workers wrote to files instead of to mendrun."""
    tails = []
    for path, start in files.items():
        with suppress(OSError), path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - _OWN_LOG_BYTES))
            tails.append(file.read(_OWN_LOG_BYTES))
    return tails


def _bad_last_steps(monitor: Monitor, catalogue: Catalogue) -> Diagnosis | None:
    worker = monitor.numerics.first_bad
    step = monitor.numerics.first_bad_step
    if not (worker and worker.main and worker.main.bad_run.nonfinite):
        return None
    text = f"The loss was NaN or infinite from step {step}, and then the job failed."
    cure = catalogue.describe("nonfinite").cure
    return Diagnosis("nonfinite", text, cure, rank=worker.rank)


def _highest_rate(workers: Workers) -> float | None:
    rates = [rate for worker in workers.main[:1] if worker.main for rate in worker.main.rates]
    return max((rate for rate in rates if rate > 0), default=None)


def stale_padding(workers: Workers, job: Job, ledger: Ledger) -> StalePadding | None:
    wanted = job.remedies.live.padding_side
    reports = [w.first_update or w.crash for w in workers.main if w.is_mended]
    setups = [report.setup for report in reports if report and not report.setup.flips_padding]
    stale = [setup for setup in setups if setup.batch_sides and wanted not in setup.batch_sides]
    if not (wanted and stale):
        return None
    files = sorted({Path(file) for setup in stale for file in setup.padded_files})
    own = [file for file in files if ledger.owns(file)]
    others = [file for file in files if file not in own]
    side = stale[0].batch_sides[0]
    return StalePadding(side, tuple(map(display_path, own)), tuple(map(display_path, others)))


def _left_early(workers: Workers) -> int | None:
    """Find a rank that exited with 0 before another one's exception."""
    first_crash = min((worker.crashed_at for worker in workers.main if worker.crash), default=0)
    return next((w.rank for w in workers.ranks if w.exited_at < first_crash and not w.failed), None)


def _labels_masked(monitor: Monitor) -> LabelsMasked | None:
    """Return it only if it explains the bad steps, and the weights were left unharmed."""
    worker = monitor.numerics.first_bad or next(iter(monitor.workers.main), None)
    if not (worker and worker.labels_masked) or (worker.main and worker.main.nonfinite_at):
        return None
    return worker.labels_masked if worker.labels_masked.step >= worker.step - 1 else None


def matched_patterns(attempt: Attempt, evidence: Evidence, patterns: list[str]) -> frozenset[str]:
    tracebacks = [ending.traceback.encode(errors="replace") for ending in evidence.endings]
    texts = [*evidence.logs, *tracebacks]
    found = {p for p in patterns if any(re2.search(f"(?m){p}".encode(), text) for text in texts)}
    return frozenset(found | set(attempt.log.matched))
