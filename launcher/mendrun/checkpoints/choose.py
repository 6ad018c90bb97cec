"""After an attempt: which save to go on from, and which ones stand in its way."""

import os
from collections import Counter
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Part, Save, series, shape, stamp_of_file
from mendrun.checkpoints.side_files import kind_of
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.probe.protocol import has_tensor_suffix

Wait = Callable[[Future[Verdict], Path], Verdict]

# These say by themselves when their own files are all there.
_COMPLETE_FORMATS = ("trainer", "deepspeed", "dcp")
_ONE_CALL_FORMATS = (*_COMPLETE_FORMATS, "lightning", "accelerate")
NO_WHOLE_STATE = "it held both weights and optimizer state"


@dataclass
class CheckpointChoice:
    """The save to resume from, and those to set aside, each with the reason."""

    good: Save | None = None
    rejected: list[tuple[Save, str]] = field(default_factory=list)
    # The resume point, where it is better than `good`.
    rescue: Save | None = field(default=None, kw_only=True)


def close_saves(manager: CheckpointManager, wait: Wait) -> list[Save]:
    """Close the saves of a job that has ended, which are as complete as they will get."""
    manager.read_ledger()
    manager.recheck()
    for save, check in list(manager.rescues.checks.items()):
        wait(check, save.main.path)
        manager.rescues.take_verdict(save)
    unwritten = [save for save in manager.saves.own if not manager.collector.tensors.get(save)]
    manager.forget([save for save in unwritten if not (save.parts or save in manager.pending)])
    closed = sorted(manager.pending, key=manager.saves.own.index)
    for save in closed:
        pending = manager.pending[save]
        checks = pending.checks
        is_steady = save.parts and all(
            p.is_steady for p in (save.main, *manager.sides.parts_of(save))
        )
        if checks is None or (save.in_background and not is_steady):
            manager.reopen(save)
            checks = manager.check(pending)
        for part, check in checks.items():
            wait(check, part.path)
        manager.take_verdicts(pending)
        earlier = _earlier_in_series(save, manager.saves.own)
        is_cut_short = pending.is_cut_short or bool(pending.writers)
        save.finished |= not is_cut_short and all(save.writers >= e.writers for e in earlier[-2:])
        save.lacks = "" if save.finished else _missing_file(save, earlier[-2:])
        if not (save.finished or save.lacks):
            save.lacks = _missing_side_file(manager, save, earlier)
        if is_cut_short and not save.finished:
            _doubt_first_save(manager, save, earlier)
        if is_cut_short and not save.finished and _has_temporary_name(manager, save):
            save.lacks = "it was given its name"
    return [save for save in closed if save.holds_state]


def _earlier_in_series(save: Save, saves: Sequence[Save]) -> list[Save]:
    kinds = {series(part.path) for part in save.parts}
    whole = [s for s in saves if s is not save and s.files and s.ours and s.is_sound]
    same = [other for other in whole if series(other.main.path) in kinds]
    return [other for other in same if other.finished] or same


def _has_temporary_name(manager: CheckpointManager, save: Save) -> bool:
    """Say whether earlier saves were written under such a name, and then renamed."""
    others = [other for other in manager.saves.own if other is not save and not other.lacks]
    earlier = [part.path for other in others for part in other.essential]
    temporary = {series(manager.ledger.former_name(path)) for path in earlier}
    temporary -= set(map(series, earlier))
    return any(series(part.path) in temporary for part in save.essential)


def _missing_file(save: Save, earlier: list[Save]) -> str:
    """Name a file of state that the last complete saves had, and a killed writer's lacks.

    A format that says itself when it is complete has been judged by the verifier.
    """
    if not earlier or save.verdict.format in _COMPLETE_FORMATS:
        return ""
    counts = [Counter(_needed_shapes(other)) for other in earlier]
    written = Counter(shape(file) for file in save.files)
    return next(iter((counts[0] & counts[-1]) - written), "")


def _missing_side_file(manager: CheckpointManager, save: Save, earlier: list[Save]) -> str:
    """Name a side file that came with every save, and that a killed writer's lacks."""
    written = set(map(kind_of, save.files))
    missing = _regular_kinds(manager, earlier) - written
    if not missing:
        return ""
    # One that the job has gone past, in the order of its last save, was left out on purpose.
    rest = takewhile(lambda file: kind_of(file) not in written, reversed(earlier[-1].files))
    return next((shape(file) for file in rest if kind_of(file) in missing), "")


def _regular_kinds(manager: CheckpointManager, saves: list[Save]) -> set[str]:
    """Find the kinds of side file that none of these saves has left out since their first."""
    known = manager.sides.kinds()
    seen: set[str] = set()
    skipped: set[str] = set()
    for save in saves:
        kinds = known.intersection(map(kind_of, save.files))
        skipped |= seen - kinds
        seen |= kinds
    return seen - skipped


def _doubt_first_save(manager: CheckpointManager, save: Save, earlier: list[Save]) -> None:
    """Trust only a whole state from a killed writer, if there is nothing to compare it with."""
    is_vouched_for = any(not other.may_lack_files or other.resumed_well for other in earlier)
    save.may_lack_files = not (is_vouched_for or save.verdict.format in _ONE_CALL_FORMATS)
    if not (save.may_lack_files and save.is_sound) or save.verdict.lacks:
        return
    others = [
        s for s in manager.saves.own if s is not save and s.model == save.model and s.is_sound
    ]
    has_weights = any(part.verdict and part.verdict.has_weights for part in save.parts)
    # Beside a fuller save, it is an export of the weights, and is not chosen.
    is_export = not save.has_optimizer and any(other.has_optimizer for other in others)
    if not (is_export or (has_weights and save.has_optimizer)):
        save.lacks = NO_WHOLE_STATE


def _needed_shapes(save: Save) -> list[str]:
    files = [p.path / n for p in save.essential for n in p.stamp if n not in p.unseen]
    return [shape(file) for file in files if has_tensor_suffix(file.name) or file.suffix == ".json"]


def forget_deleted(manager: CheckpointManager) -> None:
    """Forget what the user has deleted before a rerun, so that it does not come back."""
    ledger = manager.ledger

    def is_deleted(save: Save) -> bool:
        files = [part.path / name for part in save.essential for name in part.stamp]
        gone = [file for file in files if not os.path.lexists(file)]
        is_rotated = all(map(ledger.was_removed_by_job, gone))
        home = next(each for each in save.main.path.parents if not ledger.was_removed_by_job(each))
        return not (is_rotated and home.exists())

    settled = [save for save in manager.saves.own if save.parts and save not in manager.pending]
    outputs = [save.rescue.output for save in manager.saves.rescues if save.rescue]
    if any(map(is_deleted, settled)) or not all(map(os.path.isdir, outputs)):
        manager.forget([s for s in settled if not all(part.in_place for part in s.essential)])
        manager.rescues.clear()


def choose(
    manager: CheckpointManager, before: int | None, wait: Wait, skip: Container[int] = ()
) -> CheckpointChoice:
    """Choose the save to resume from. `before` is the first step whose numbers went wrong."""
    choice = CheckpointChoice()
    saves = [save for save in manager.saves.own if save.step not in skip and _has_files_left(save)]
    model = manager.collector.position[0]
    any_optimizer = any(save.has_optimizer and _can_restore(manager, save) for save in saves)
    fallbacks: list[Save] = []
    for save in reversed(saves):
        read_unread(manager, save, wait)
        if not (save.step or save.files):  # its write was not seen, so only it can say
            save.step = save.verdict.step or 0
        is_late = before is not None and save.step >= before and save.model == model
        is_late = is_late and save.ours and not save.resumed_well
        if save.is_bad or save.refused:
            choice.rejected.append((save, save.refused or save.verdict.reason))
        elif save.is_sound and is_late and save.main.is_named_state:
            choice.rejected.append((save, "it was saved after the training had gone wrong"))
        elif not _can_restore(manager, save):
            continue
        elif save.is_sound and save.main.is_named_state and save.has_optimizer >= any_optimizer:
            choice.good = save
            break
        elif not is_late and (save.is_sound or _is_unreadable_state(save)):
            fallbacks.append(save)
    fallback = max(fallbacks, key=lambda save: save.main.is_named_state, default=None)
    choice.good = choice.good or fallback
    read_parts(manager, [version.part for version in manager.sides.versions], wait)
    return choice


def read_unread(manager: CheckpointManager, save: Save, wait: Wait) -> None:
    if read_parts(manager, manager.parts_with_sides(save), wait):
        manager.judge_side_files(save)


def read_parts(manager: CheckpointManager, parts: list[Part], wait: Wait) -> bool:
    """Get the verdicts that are still missing. Returns whether any was."""
    unread = [p for p in parts if p.verdict is None and not p.is_companion and p.is_steady]
    for part in unread:
        part.verdict = wait(manager.verify(part), part.path)
    return bool(unread)


def _is_unreadable_state(save: Save) -> bool:
    """Recognise a save that mendrun cannot read, but that the job has finished writing."""
    return save.verdict.state is State.UNKNOWN and save.holds_state and save.finished and save.ours


def _has_files_left(save: Save) -> bool:
    """The job may have died while it removed a save. What is left can still stand in its way."""
    files = ((part.path / name, stamp) for part in save.parts for name, stamp in part.stamp.items())
    return save.available or any(stamp_of_file(file) == stamp for file, stamp in files)


def _can_restore(manager: CheckpointManager, save: Save) -> bool:
    """Say whether its own bytes are still there, and no stranger's file has taken their place."""
    for part in save.essential:
        if part.in_place:
            continue
        if not (part.held and part.is_steady):
            return False
        for name in part.stamp.keys() - part.unseen:
            now = stamp_of_file(part.path / name)
            if now not in (None, part.stamp[name]) and not manager.owns(part.path / name):
                return False
    return bool(save.parts) and not _has_lost_side_file(manager, save)


def _has_lost_side_file(manager: CheckpointManager, save: Save) -> bool:
    """Say whether a file that comes with every save is written over, and no copy is held."""
    later = manager.saves.own[manager.saves.own.index(save) + 1 :]
    rewritten = {file for other in later for file in other.files}.intersection(save.files)
    kept = [part for part in manager.parts_with_sides(save) if part.is_steady]
    lost = rewritten - {part.path for part in kept}
    if not lost:
        return False
    own = [*_earlier_in_series(save, manager.saves.own), save]
    # One that is also written between saves is a best.pt, which the training does not build on.
    alone = {kind_of(file) for other in later if not other.parts for file in other.files}
    regular = _regular_kinds(manager, sorted(own, key=manager.saves.own.index)) - alone
    return not regular.isdisjoint(map(kind_of, lost))
