"""After an attempt: whether a rescue is the resume point, and where it goes when the run ends."""

from dataclasses import replace
from pathlib import Path

from mendrun.checkpoints.choose import read_unread
from mendrun.checkpoints.rescue_folders import merit, move_home
from mendrun.checkpoints.save import Save
from mendrun.cluster.checkpoints import Candidate, Piece
from mendrun.errors import CannotApply
from mendrun.job.job import Job
from mendrun.recovery.decide import is_numeric
from mendrun.recovery.types import AttemptResult, Stop
from mendrun.remedies.resume import resume_from
from mendrun.supervisor.outcome.proposals import borrowed, job_folders, outside_job
from mendrun.supervisor.outcome.resume_point import point_of, waiter
from mendrun.supervisor.services import Services
from mendrun.text import display_path


def usable_rescues(result: AttemptResult, own: Save | None, services: Services) -> list[Save]:
    """This node's that are sound and better than the job's `own` checkpoint, newest first."""
    checkpoints, usable = services.checkpoints, []
    for save in checkpoints.rescues.saves[::-1]:
        if (own and merit(own) >= merit(save)) or not save.main.in_place:
            continue
        read_unread(checkpoints, save, waiter(services))
        if why := _objection(save, result, services):
            text = f"The rescue of step {save.step} is not used: {why}."
            services.journal.tell("not_rescued", text)
        else:
            usable.append(save)
    return usable


def _objection(save: Save, result: AttemptResult, services: Services) -> str:
    assert save.rescue
    is_from_failure = save.rescue.is_at_end and save.began >= services.journal.attempt.started
    is_padding = result.diagnosis is not None and result.diagnosis.cause == "padding_side"
    before = result.trouble_since if is_numeric(result) and save.model == result.model else None
    is_late = before is not None and save.step >= before and not save.resumed_well
    if is_late or (is_from_failure and (is_numeric(result) or is_padding)):
        return "it was saved after the training had gone wrong"
    if not save.is_sound:
        return save.verdict.reason or "it holds no weights"
    return "" if save.has_optimizer or save.verdict.lacks else "it holds no optimizer state"


def as_seen_here(best: Candidate, usable: list[Save], job: Job, services: Services) -> Save | None:
    """None if this node could not resume from another's rescue, or has found its share bad."""
    save, cluster = borrowed(best), services.cluster
    for own in services.checkpoints.rescues.saves:
        if (own.step, own.main.path.name) == (save.step, save.main.path.name):
            return own if own in usable else None
    folders = [*job_folders(job, services), *services.checkpoints.rescues.homes]
    home = Piece(best.rescue.home if best.rescue else "/")  # this node may move it there
    is_outside = outside_job(replace(best, pieces=(*best.pieces, home)), folders, cluster.name)
    return save if save.main.stamp and not is_outside else None


def give_up_rescues(job: Job, services: Services) -> None:
    """The job could not resume from one. Its files may be all there is of that training."""
    checkpoints = services.checkpoints
    for save in checkpoints.rescues.saves:
        if job.resume and save.contains(Path(job.resume.path)):
            checkpoints.rescues.leave_folder(save.main.path)
            checkpoints.rescues.refused[:] = [save]
    checkpoints.rescues.keep_only([])
    checkpoints.forget([save for save in checkpoints.saves if save.rescue])
    if job.resume:
        services.journal.warn(
            f"The job could not resume from the rescue {display_path(job.resume.path)}, which is"
            " left there for --mend-resume. This run makes no more rescues."
        )


def refuse_own_save(job: Job, services: Services) -> None:
    if job.resume and (save := services.checkpoints.save_at(Path(job.resume.path))):
        save.refused = "the job did not resume from it exactly"


def adopt_rescue(save: Save | None, own: Save | None, services: Services) -> None:
    """It is the resume point. With None the job's `own` is, and a rescue stays as a reserve."""
    rescues, journal = services.checkpoints.rescues, services.journal
    point = save or own
    earlier = [s for s in rescues.saves if point and s.is_sound and merit(s) < merit(point)]
    earlier = earlier if save else earlier[-1:]
    if save and save not in rescues.saves:
        rescues.saves.append(save)
    rescues.keep_only([*earlier, save])
    if save is None or save.rescue is None:
        return
    journal.event("checkpoint", path=save.main.path, step=save.step, state="sound", reason="")
    if save.rescue.leaves_out:
        journal.warn(
            f"Step {save.step} was rescued before {save.rescue.leaves_out} that was due at it had"
            " ended. A resumed run does not make up for that."
        )
    if save.rescue.uncalled:
        journal.warn(
            f"A rescue does not call on_save of {', '.join(save.rescue.uncalled)}, since that might"
            " upload it. If it adds state to a checkpoint, the rescue lacks that state."
        )
    if lost := save.rescue.without_random:
        ranks = f"rank {lost[0]}" if len(lost) == 1 else f"{len(lost)} ranks"
        journal.warn(
            f"The rescue of step {save.step} lacks the random state of {ranks}. Dropout and the"
            " like will differ from an undisturbed run's."
        )


def with_rescue_in_place(stop: Stop, job: Job, services: Services) -> Stop:
    """An unfinished run's newest rescue goes where its user will look for it."""
    checkpoints = services.checkpoints
    save = checkpoints.newest_good()
    if stop.outcome == "succeeded" or save is None or save not in checkpoints.rescues.saves:
        checkpoints.rescues.keep_only([])
        return stop
    if is_moved := move_home(save, checkpoints.ledger):
        checkpoints.saves.append(save)
        services.journal.event("put_back", path=save.main.path, step=save.step)
    checkpoints.rescues.keep_only([] if is_moved else [save])
    text = f"The training up to step {save.step} is saved in {display_path(save.main.path)}."
    if not stop.is_resumable:
        how = _how_to_resume(save, job, services)
        text += f" To go on from it, run the command again with --mend-resume, or {how}."
    return replace(stop, explanation=f"{stop.explanation}\n{text}")


def _how_to_resume(save: Save, job: Job, services: Services) -> str:
    assert save.rescue
    path = display_path(save.main.path)
    try:
        resume = resume_from(job, point_of(save), services.policy.checkpoints.resume).resume
    except CannotApply:
        resume = None
    for edit in resume.edits if resume else ():
        if edit.value == str(save.main.path):
            label = edit.label()
            return f"add {label} {path}" if label.startswith("-") else f"set {label} to {path}"
    return f"give the trainer that path as its {save.rescue.resume_parameter}"
