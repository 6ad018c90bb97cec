"""After an attempt: which save to go on from, and which ones stand in its way."""

import os
from collections import Counter
from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from mendrun.checkpoints.save import Save, series, shape, stamp_of_file
from mendrun.checkpoints.tracker import CheckpointTracker
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.probe.protocol import has_tensor_suffix

Wait = Callable[[Future[Verdict], Path], Verdict]


@dataclass
class CheckpointChoice:
    """The save to resume from, and those to set aside, each with the reason."""

    good: Save | None = None
    rejected: list[tuple[Save, str]] = field(default_factory=list)


def close_saves(tracker: CheckpointTracker, wait: Wait) -> list[Save]:
    """The job has ended, so whatever it was writing is as complete as it will get."""
    tracker.read_ledger()
    tracker.recheck()
    for save, check in list(tracker.rescues.checks.items()):
        wait(check, save.main.path)
        tracker.rescues.settle(save)
    unwritten = [save for save in tracker.saves if not tracker.collector.tensors.get(save)]
    tracker.forget([save for save in unwritten if not (save.parts or save in tracker.pending)])
    closed = sorted(tracker.pending, key=tracker.saves.index)
    for save in closed:
        pending = tracker.pending[save]
        checks = pending.checks
        if checks is None or (save.in_background and not (save.parts and save.main.is_steady)):
            tracker.reopen(save)
            checks = tracker.check(pending)
        for part, check in checks.items():
            wait(check, part.path)
        tracker.settle(pending)
        earlier = _earlier_in_series(save, tracker.saves)
        is_cut_short = pending.is_cut_short or bool(pending.writers)
        save.finished |= not is_cut_short and all(save.writers >= e.writers for e in earlier)
        save.lacks = "" if save.finished else _missing_file(save, earlier)
        if is_cut_short and not save.finished and _has_temporary_name(tracker, save):
            save.lacks = "it was given its name"
    return [save for save in closed if save.holds_state]


def _earlier_in_series(save: Save, saves: list[Save]) -> list[Save]:
    kinds = {series(part.path) for part in save.parts}
    whole = [s for s in saves if s is not save and s.files and s.ours and s.is_sound]
    same = [other for other in whole if series(other.main.path) in kinds]
    return ([other for other in same if other.finished] or same)[-2:]


def _has_temporary_name(tracker: CheckpointTracker, save: Save) -> bool:
    """Whether earlier saves were written under such a name, and then renamed."""
    others = [other for other in tracker.saves if other is not save and not other.lacks]
    earlier = [part.path for other in others for part in other.essential]
    temporary = {series(tracker.ledger.former_name(path)) for path in earlier}
    temporary -= set(map(series, earlier))
    return any(series(part.path) in temporary for part in save.essential)


def _missing_file(save: Save, earlier: list[Save]) -> str:
    """For a save whose writer was killed: a file of state that the last complete ones had.

    A format that says itself when it is complete has been judged by the verifier.
    """
    if not earlier or save.verdict.format in ("trainer", "deepspeed", "dcp"):
        return ""
    counts = [Counter(_needed_shapes(other)) for other in earlier]
    written = Counter(shape(file) for file in save.files)
    return next(iter((counts[0] & counts[-1]) - written), "")


def _needed_shapes(save: Save) -> list[str]:
    files = [p.path / n for p in save.essential for n in p.stamp if n not in p.unseen]
    return [shape(file) for file in files if has_tensor_suffix(file.name) or file.suffix == ".json"]


def forget_deleted(tracker: CheckpointTracker) -> None:
    """Before a rerun: what the user has deleted meanwhile must not come back."""
    ledger = tracker.ledger

    def is_deleted(save: Save) -> bool:
        files = [part.path / name for part in save.essential for name in part.stamp]
        gone = [file for file in files if not os.path.lexists(file)]
        is_rotated = all(map(ledger.was_removed_by_job, gone))
        home = next(each for each in save.main.path.parents if not ledger.was_removed_by_job(each))
        return not (is_rotated and home.exists())

    settled = [save for save in tracker.saves if save.parts and save not in tracker.pending]
    outputs = [save.rescue.output for save in tracker.rescues.saves if save.rescue]
    if any(map(is_deleted, settled)) or not all(map(os.path.isdir, outputs)):
        tracker.forget([s for s in settled if not all(part.in_place for part in s.essential)])
        tracker.rescues.keep_only([])


def choose(
    tracker: CheckpointTracker, before: int | None, wait: Wait, skip: Container[int] = ()
) -> CheckpointChoice:
    """`before` is the first step that went wrong, after a failure of the numbers."""
    choice = CheckpointChoice()
    saves = [save for save in tracker.saves if save.step not in skip and _has_files_left(save)]
    model = tracker.collector.position[0]
    any_optimizer = any(save.has_optimizer and _can_restore(tracker, save) for save in saves)
    fallbacks: list[Save] = []
    for save in reversed(saves):
        read_unread(tracker, save, wait)
        if not (save.step or save.files):  # its write was not seen, so only it can say
            save.step = save.verdict.step or 0
        is_late = before is not None and save.step >= before and save.model == model
        is_late = is_late and save.ours and not save.resumed_well
        if save.is_bad:
            choice.rejected.append((save, save.verdict.reason))
        elif save.is_sound and is_late and save.main.is_named_state:
            choice.rejected.append((save, "it was saved after the training had gone wrong"))
        elif not _can_restore(tracker, save):
            continue
        elif save.is_sound and save.main.is_named_state and save.has_optimizer >= any_optimizer:
            choice.good = save
            return choice
        elif not is_late and (save.is_sound or _is_unreadable_state(save)):
            fallbacks.append(save)
    choice.good = max(fallbacks, key=lambda save: save.main.is_named_state, default=None)
    return choice


def read_unread(tracker: CheckpointTracker, save: Save, wait: Wait) -> None:
    for part in save.parts:
        if part.verdict is None and not part.is_companion and part.is_steady:
            part.verdict = wait(tracker.verify(part), part.path)


def _is_unreadable_state(save: Save) -> bool:
    """In a format that mendrun cannot read, but the job took its state and finished writing."""
    return save.verdict.state is State.UNKNOWN and save.holds_state and save.finished and save.ours


def _has_files_left(save: Save) -> bool:
    """The job may have died while it removed a save. What is left can still stand in its way."""
    files = ((part.path / name, stamp) for part in save.parts for name, stamp in part.stamp.items())
    return save.available or any(stamp_of_file(file) == stamp for file, stamp in files)


def _can_restore(tracker: CheckpointTracker, save: Save) -> bool:
    """Whether its own bytes are still there, and no stranger's file has taken their place."""
    for part in save.essential:
        if part.in_place:
            continue
        if not (part.held and part.is_steady):
            return False
        for name in part.stamp.keys() - part.unseen:
            now = stamp_of_file(part.path / name)
            if now not in (None, part.stamp[name]) and not tracker.owns(part.path / name):
                return False
    return bool(save.parts)
