"""Undoes mendrun's own wrong guesses about a script's arguments. These restarts are free."""

from contextlib import suppress
from dataclasses import replace

from mendrun.errors import CannotApply
from mendrun.job.job import Job, Remedies
from mendrun.policy.schema import Policy
from mendrun.recovery.resume import resuming
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Restart, ResumeOptions
from mendrun.remedies.resume import told_latest


def correct_guess(
    policy: Policy, job: Job, result: AttemptResult, checkpoints: ResumeOptions, state: RunState
) -> Restart | None:
    """Restart with a better guess. None if the failure is not about a guess of mendrun's."""
    diagnosis = result.diagnosis
    resume = job.resume
    if diagnosis and "several_trainings" in diagnosis.details and resume and resume.edits:
        with suppress(CannotApply):
            job = replace(job, observed=replace(job.observed, trainings=2))
            job = resuming(policy, job, checkpoints, result.work)
            if not (job.resume and job.resume.edits):  # as a template of the policy's makes again
                return Restart(job, state, "the script gives its resume option to every model")
    if result.trained or diagnosis is None or diagnosis.cause not in ("user_error", "unknown"):
        return None
    if "bad_argument" in diagnosis.details:
        return _revert(job, state, diagnosis.explanation)
    if "first_epoch_again" in diagnosis.details and resume:
        with suppress(CannotApply):
            job = job.with_remedies(sets_start_epoch=True)
            job = resuming(policy, job, checkpoints, result.work, resume.form)
            return Restart(job, state, "the script must be told its epoch")
    if "left_at_once" in diagnosis.details and resume and (latest := told_latest(resume)):
        return Restart(replace(job, resume=latest), state, "the job may want `latest`, not a path")
    if not (resume and resume.other_forms and checkpoints.point):
        return None
    # It ignored the path or fell over it: perhaps it wants the folder, and not the file.
    blames_path = any(str(edit.value) in " ".join(diagnosis.evidence) for edit in resume.edits)
    if "not_resumed" in diagnosis.details or blames_path:
        with suppress(CannotApply):
            other = resuming(policy, job, checkpoints, result.work, resume.form + 1)
            return Restart(other, state, "the job did not take the resume point in that form")
    return None


def _revert(job: Job, state: RunState, complaint: str) -> Restart | None:
    before = state.last_accepted.remedies if state.last_accepted else Remedies()
    guesses = [edit for edit in job.remedies.edits if edit not in before.edits and edit.is_parsed]
    resume = job.resume
    is_named = resume and any(edit.key[-1] in complaint for edit in resume.edits)
    if resume and resume.edits and (is_named or not guesses):
        untold = resume.without_edits()
        return Restart(replace(job, resume=untold), state, "the script rejected the resume setting")
    if not guesses:
        return None
    kept = [edit for edit in job.remedies.edits if edit not in guesses]
    restored = [edit for edit in before.edits if edit.address in {g.address for g in guesses}]
    job = job.with_remedies(edits=(*kept, *restored), micro_batch=before.micro_batch)
    reverted = ", ".join(guess.label() for guess in guesses)
    return Restart(job.noting(f"reverted {reverted}"), state, "the script rejected mendrun's edit")
