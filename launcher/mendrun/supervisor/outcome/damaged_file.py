"""Finds out whether a job failed on a damaged file, and if so a checkpoint or an input."""

from dataclasses import replace
from pathlib import Path

from mendrun.checkpoints.choose import Wait
from mendrun.checkpoints.inputs import adopt_failed_resume
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.verdict import State
from mendrun.diagnosis.catalogue import Catalogue
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.evidence import Evidence
from mendrun.job.job import Job
from mendrun.probe.protocol import FileEvent
from mendrun.supervisor.outcome.resume_point import paths_in_settings
from mendrun.text import display_path

_INPUT_CURE = "Download, copy or build that file again. It is an input, so it was left where it is."


def with_damaged_file(
    diagnosis: Diagnosis,
    evidence: Evidence,
    job: Job,
    trained: bool,
    *,
    checkpoints: CheckpointManager,
    wait: Wait,
    catalogue: Catalogue,
    observe: bool,
) -> Diagnosis:
    """Loaders fail on a torn file in many words, so ask the file itself."""
    read = _suspect(checkpoints.ledger.reads, evidence, trained)
    if read is None or diagnosis.cause not in ("corrupt_checkpoint", "unknown", "user_error"):
        return diagnosis
    file = Path(read.path)
    part = checkpoints.layout.part_around(file)
    part.verdict = verdict = wait(checkpoints.verify(part), part.path)
    is_broken = verdict.state is State.BROKEN
    if not (is_broken or (diagnosis.cause == "corrupt_checkpoint" and read.other)):
        return diagnosis
    path, reason = (part.path, verdict.reason) if is_broken else (file, read.other.rstrip("."))
    text = f"The job could not load {display_path(path)}: {reason}."
    own = checkpoints.save_at(file)
    given = paths_in_settings(job, job.spellings.resume)
    given += [Path(job.resume.path)] if job.resume else []
    is_checkpoint = own is not None and own.main.in_place
    if is_broken and not (is_checkpoint or trained or observe):
        is_checkpoint = adopt_failed_resume(checkpoints, part, given, wait)
    if is_checkpoint or path in given:
        general = catalogue.describe("corrupt_checkpoint")
        return replace(general, explanation=text, evidence=diagnosis.evidence, rank=diagnosis.rank)
    return Diagnosis("user_error", text, _INPUT_CURE, diagnosis.evidence, rank=diagnosis.rank)


def _suspect(reads: list[FileEvent], evidence: Evidence, trained: bool) -> FileEvent | None:
    """Find the load whose error ended the job; or, before the first step, the last one."""
    tracebacks = "\n".join(ending.traceback for ending in evidence.endings)
    failed = [read for read in reads if read.action == "unreadable" and read.other in tracebacks]
    return next(reversed(failed or ([] if trained else reads)), None) if evidence.endings else None
