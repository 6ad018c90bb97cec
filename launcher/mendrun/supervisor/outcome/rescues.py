"""Gathers the rescues that a job could resume from, and puts the last one where its user looks."""

from dataclasses import replace
from pathlib import Path

from mendrun.checkpoints.choose import Wait, read_unread
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Save
from mendrun.cluster.checkpoints import Candidate, Piece
from mendrun.errors import CannotApply
from mendrun.job.job import Job
from mendrun.record.journal import Journal
from mendrun.recovery.types import AttemptResult, Stop
from mendrun.remedies.resume import resume_from
from mendrun.rescue import choice
from mendrun.rescue.choice import unfit_for
from mendrun.supervisor.outcome.proposals import borrowed, job_folders, outside_job
from mendrun.supervisor.outcome.resume_point import AgreedChoice, point_of
from mendrun.text import display_path


def usable_rescues(
    result: AttemptResult,
    own: Save | None,
    checkpoints: CheckpointManager,
    wait: Wait,
    journal: Journal,
    max_lost_work: float,
) -> list[Save]:
    """List this node's that are sound and better than the job's `own` checkpoint, best first."""
    usable = []
    is_proved = choice.has_proved_exact(checkpoints.saves.own)
    for save in choice.better_than(own, checkpoints.saves.rescues, is_proved, max_lost_work):
        if not save.main.in_place:
            continue
        read_unread(checkpoints, save, wait)
        others = [each for each in (own, *checkpoints.saves.rescues) if each and each.is_sound]
        why = choice.objection(save, result, journal.attempt.started)
        if why := why or choice.avoidable_loss(save, others, max_lost_work):
            journal.tell("not_rescued", f"The rescue of step {save.step} is not used: {why}.")
        else:
            usable.append(save)
    return choice.with_replay_first(usable, checkpoints.trainings, max_lost_work)


def as_seen_here(
    best: Candidate, usable: list[Save], job: Job, checkpoints: CheckpointManager, node: str
) -> Save | None:
    """Find the proposed rescue. None if this node cannot reach it, or has found its share bad."""
    save = borrowed(best)
    for own in checkpoints.saves.rescues:
        if (own.step, own.main.path.name) == (save.step, save.main.path.name):
            return own if own in usable else None
    if best.rescue and best.rescue.is_node_share:
        return None
    folders = [*job_folders(job, checkpoints), *checkpoints.rescues.homes]
    home = Piece(best.rescue.home if best.rescue else "/")  # this node may move it there
    is_outside = outside_job(replace(best, pieces=(*best.pieces, home)), folders, node)
    return save if save.main.stamp and not is_outside else None


def give_up_rescues(job: Job, checkpoints: CheckpointManager, journal: Journal) -> None:
    """Drop them all, but leave the files of the one that failed: they may be all there is."""
    for save in checkpoints.saves.rescues:
        if job.resume and save.contains(Path(job.resume.path)):
            checkpoints.rescues.refuse(save)
    checkpoints.rescues.clear()
    checkpoints.forget([save for save in checkpoints.saves.own if save.rescue])
    if job.resume:
        journal.warn(
            f"The job could not resume from the rescue {display_path(job.resume.path)}, which is"
            " left there for --mend-resume. This run makes no more rescues."
        )


def give_up_snapshots(job: Job, checkpoints: CheckpointManager, journal: Journal) -> None:
    """Leave the job to its framework's checkpoints, and to that framework's own resume."""
    for save in checkpoints.saves.rescues:
        if not (job.resume and save.contains(Path(job.resume.path))):
            continue
        if save.is_snapshot:
            checkpoints.rescues.refuse(save)
        elif save.rescue:  # it had an extra state, which only a job that needs one follows
            save.rescue = replace(save.rescue, forgets="the state that its framework does not save")
    checkpoints.rescues.keep_only([s for s in checkpoints.saves.rescues if not s.is_snapshot])
    journal.tell("not_rescued", "This run takes no more snapshots, since one was of no use.")


def drop_unfit_snapshots(
    job: Job, nodes: int, choice: AgreedChoice, checkpoints: CheckpointManager, journal: Journal
) -> bool:
    """Drop them if the job's next remedy rules out the chosen one. Say whether it does."""
    why = choice.rescue and unfit_for(choice.rescue, job.remedy_marks(nodes))
    if choice.rescue and why:
        journal.tell(
            "not_rescued", f"The snapshot of step {choice.rescue.step} is not used: {why}."
        )
        checkpoints.rescues.keep_only([s for s in checkpoints.saves.rescues if not s.is_snapshot])
        choice.rescue = None
    return bool(why)


def adopt_rescue(
    save: Save | None, own: Save | None, checkpoints: CheckpointManager, journal: Journal
) -> None:
    """Make this rescue the resume point. With None, the job's `own` checkpoint is."""
    if save:
        checkpoints.rescues.add(save)
    checkpoints.rescues.keep_only(choice.needed_for_resume(checkpoints.saves.rescues, save, own))
    if save is None or save.rescue is None:
        return
    journal.event("checkpoint", path=save.main.path, step=save.step, state="sound", reason="")
    if steps := save.rescue.repeated_steps:
        text = f"To reach the snapshot, the script repeats or skips {steps} steps before its loop."
        journal.tell("repeats_steps", text, steps=steps)
    for text in choice.shortcomings(save):
        journal.warn(text)


def with_rescue_in_place(
    stop: Stop,
    job: Job,
    template: list[str] | None,
    checkpoints: CheckpointManager,
    journal: Journal,
) -> Stop:
    """Move an unfinished run's newest rescue to where its user will look for it, and say so."""
    save = checkpoints.newest_good()
    if stop.outcome == "succeeded" or save is None:
        checkpoints.rescues.clear()
        return stop
    if save not in checkpoints.saves.rescues:
        checkpoints.rescues.keep_only(choice.reserve_for(save, checkpoints.saves.rescues))
        return stop
    if checkpoints.rescues.keep_as_last(save, checkpoints.ledger):
        journal.event("put_back", path=save.main.path, step=save.step)
    if save.is_in_memory:
        checkpoints.rescues.clear()
        journal.warn(f"The snapshot of step {save.step} could not be written to disk.")
        return stop
    text = f"The training up to step {save.step} is saved in {display_path(save.main.path)}."
    if not stop.is_resumable:
        how = "" if save.is_snapshot else f", or {_how_to_resume(save, job, template)}"
        text += f" To go on from it, run the command again with --mend-resume{how}."
    return replace(stop, explanation=f"{stop.explanation}\n{text}")


def _how_to_resume(save: Save, job: Job, template: list[str] | None) -> str:
    assert save.rescue
    path = display_path(save.main.path)
    try:
        resume = resume_from(job, point_of(save), template).resume
    except CannotApply:
        resume = None
    for edit in resume.edits if resume else ():
        if edit.value == str(save.main.path):
            label = edit.label()
            return f"add {label} {path}" if label.startswith("-") else f"set {label} to {path}"
    return f"give the trainer that path as its {save.rescue.resume_parameter}"
