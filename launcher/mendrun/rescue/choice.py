"""Says whether a job may resume from a rescue, and which rescues are still needed."""

import math
from collections.abc import Collection, Iterator, Sequence

from mendrun.checkpoints.save import Save, merit
from mendrun.checkpoints.trainings import Trainings
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.job.job import Resume, ResumeWay
from mendrun.monitor.starts import BETTER_SAVE, RESUME_FAILED
from mendrun.probe.protocol import MOVE_THE_POSITION, FollowsSnapshot, Rescued, changed_aspects
from mendrun.recovery.decide import is_numeric
from mendrun.recovery.types import AttemptResult

_PROGRESS_STEPS = 10  # fewer do not refill the budget, or a job could limp on for ever
_RAISED = ("user_error", "unknown", "corrupt_checkpoint")


def is_progress(written: Rescued) -> bool:
    """Say whether it refills the budget. One that passes over its step's fault does not."""
    return written.step >= _PROGRESS_STEPS and written.is_step_over and not written.leaves_out


def has_proved_exact(own: Sequence[Save]) -> bool:
    """Say whether a resume from one of the job's own saves has. Only then do they all count."""
    return any(save.is_exact for save in own)


def better_than(
    own: Save | None, rescues: Sequence[Save], is_proved: bool = True, max_lost_work: float = 0.0
) -> list[Save]:
    """List the rescues that would be better than the job's `own` checkpoint, newest first.

    Few hand-written loops resume exactly by themselves. So until one has, a snapshot of the same
    step is better, and so is one in memory that redoes at most `max_lost_work` seconds more.
    """

    def is_better(save: Save) -> bool:
        repeated = _repeated_work(save)
        if own and repeated and own.work - save.work + repeated > max_lost_work:
            return False
        if own is None or merit(save) > merit(own):
            return True
        is_plain = save.is_snapshot and save.rescue and not save.rescue.resume_parameter
        is_cheap = save.is_in_memory and own.work - save.work <= max_lost_work
        is_near = save.model == own.model and (save.step == own.step or is_cheap)
        return bool(is_plain and is_near and not is_proved)

    return list(filter(is_better, reversed(rescues)))


def _repeated_work(save: Save) -> float:
    """Estimate the seconds of training that come before its loop. A resume runs those again."""
    steps = save.rescue.repeated_steps if save.rescue else 0
    return save.work * steps / max(save.step, steps, 1)


def objection(save: Save, result: AttemptResult, attempt_started: float) -> str:
    """Say why the job must not resume from this rescue, after an attempt that ended so."""
    assert save.rescue
    is_from_failure = save.rescue.is_at_end and save.began >= attempt_started
    is_padding = result.diagnosis is not None and result.diagnosis.cause == "padding_side"
    before = result.trouble_since if is_numeric(result) and save.model == result.model else None
    is_late = before is not None and save.step >= before and not save.resumed_well
    if is_late or (is_from_failure and (is_numeric(result) or is_padding)):
        return "it was saved after the training had gone wrong"
    if save.refused:
        return save.refused
    if not save.is_sound:
        return save.verdict.reason or "it holds no weights"
    return "" if save.has_optimizer or save.verdict.lacks else "it holds no optimizer state"


def avoidable_loss(save: Save, others: Sequence[Save], max_lost_work: float) -> str:
    """Say what a rescue lacks, if one of the `others` would redo little instead."""
    assert save.rescue
    earlier = (each.work for each in others if each.model == save.model and each.step < save.step)
    lacks = save.rescue.forgets
    start = -math.inf
    if save.is_snapshot and save.rescue.has_own_statistics:
        lacks = "rank 0's BatchNorm statistics"
        start = 0.0  # the check of its resume would send the job back there too
    is_cheap = save.work - max(earlier, default=start) <= max_lost_work
    return f"it lacks {lacks}" if lacks and is_cheap else ""


def with_replay_first(saves: list[Save], trainings: Trainings, max_lost_work: float) -> list[Save]:
    """Prefer the snapshot before the newest timed one, if no step was recorded after that.

    Only a replay shows what a snapshot has missed. On average, this costs a failure one step.
    """
    if len(saves) < 2:
        return saves
    newest, earlier, *rest = saves
    is_timed = newest.rescue and newest.is_snapshot and not newest.rescue.is_at_end
    is_near = earlier.model == newest.model and newest.work - earlier.work <= max_lost_work
    has_replay = earlier.is_snapshot and trainings.trail_length(earlier)
    is_safer = has_replay and not trainings.trail_length(newest)
    return [earlier, newest, *rest] if is_timed and is_near and is_safer else saves


def unfit_for(save: Save, remedies: Collection[str]) -> str:
    """Say why a job with these remedies cannot go on from this rescue, if it cannot."""
    assert save.rescue
    aspects = changed_aspects(save.rescue.remedies, remedies) if save.is_snapshot else frozenset()
    changed = (name for aspect, name in MOVE_THE_POSITION.items() if aspect in aspects)
    return next((f"its place in the data does not hold with other {name}" for name in changed), "")


def needed_while_running(
    rescues: Sequence[Save],
    unread: Collection[Save],
    own: Sequence[Save],
    trouble_since: int | None,
) -> list[Save]:
    """Choose the newest good save, and the newest from before the loss went wrong.

    A rescue is not needed once one of the job's `own` good saves does as well, which they do
    only if one has proved exact. One in memory never displaces one on disk.
    """
    good = [*(own if has_proved_exact(own) else ()), *(save for save in rescues if save.is_sound)]
    needed = [save for save in rescues if save in unread]
    needed += sorted((save for save in good if not save.is_in_memory), key=merit)[-1:]
    for limit in {None, trouble_since}:
        if earlier := [save for save in good if limit is None or save.step < limit]:
            needed.append(max(earlier, key=merit))
    return list(dict.fromkeys(needed))


def needed_for_resume(rescues: Sequence[Save], chosen: Save | None, own: Save | None) -> list[Save]:
    """Choose those to keep beside the resume point: the `chosen` rescue, or else the job's `own`.

    Behind the job's own checkpoint, one rescue stays as a reserve.
    """
    point = chosen or own
    earlier = [save for save in rescues if point and save.is_sound and merit(save) < merit(point)]
    return [*earlier, chosen] if chosen else earlier[-1:]


def reserve_for(own: Save, rescues: Sequence[Save]) -> list[Save]:
    """Choose the rescue that ended a run, if the job saved at about that step too."""
    ending = [save for save in rescues if save.rescue and save.rescue.is_at_end and save.is_sound]
    return [save for save in ending if save.model == own.model and save.step >= own.step - 1][-1:]


def shortcomings(save: Save) -> Iterator[str]:
    """Say what a run that resumes from this rescue will lack."""
    assert save.rescue
    if save.rescue.leaves_out:
        yield (
            f"Step {save.step} was rescued before {save.rescue.leaves_out} that was due at it had"
            " ended. A resumed run does not make up for that."
        )
    if save.rescue.uncalled:
        yield (
            f"A rescue does not call on_save of {', '.join(save.rescue.uncalled)}, since that might"
            " upload it. If it adds state to a checkpoint, the rescue lacks that state."
        )
    if lost := save.rescue.without_random:
        ranks = f"rank {lost[0]}" if len(lost) == 1 else f"{len(lost)} ranks"
        yield (
            f"The rescue of step {save.step} lacks the random state of {ranks}. Dropout and the"
            " like will differ from an undisturbed run's."
        )


def could_not_load(
    resume: Resume | None, diagnosis: Diagnosis, has_loop_begun: bool, is_new_error: bool = False
) -> bool:
    """Say whether a rescue failed its proof, or the script raised before its loop began.

    A snapshot is also to blame for a new error in the first step after it.
    """
    if resume is None or resume.way is not ResumeWay.BY_PROBE or diagnosis.echo:
        return False
    if BETTER_SAVE in diagnosis.details:
        return False
    is_early = not has_loop_begun or (resume.is_snapshot and is_new_error)
    return RESUME_FAILED in diagnosis.details or (diagnosis.cause in _RAISED and is_early)


def could_not_follow(
    followed: FollowsSnapshot | None, diagnosis: Diagnosis, is_new_error: bool
) -> bool:
    """Say whether a framework failed from a snapshot. `is_new_error` came before any step."""
    if followed is None or diagnosis.echo:
        return False
    is_raised = diagnosis.cause in _RAISED and (is_new_error or not followed.has_arrived)
    is_refused = RESUME_FAILED in diagnosis.details and BETTER_SAVE not in diagnosis.details
    return is_refused or (is_raised and not diagnosis.details)
