"""Leaves the output folder so that the job, or its owner, finds the good checkpoint first."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mendrun.checkpoints.choose import NO_WHOLE_STATE, CheckpointChoice
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.pointers import (
    name_in,
    names,
    number_in,
    read_pointer,
    targets,
    write_pointer,
)
from mendrun.checkpoints.save import Part, Save, series, stamp_of_file
from mendrun.checkpoints.side_files import kind_of
from mendrun.checkpoints.side_plan import SideChange, plan_side_files
from mendrun.probe.protocol import has_tensor_suffix

_MOST_POINTERS = 2000


@dataclass(frozen=True)
class SetAside:
    """A file or folder was moved out of the job's way."""

    path: Path
    to: Path
    reason: str
    step: int | None = None


@dataclass(frozen=True)
class PutBack:
    """A held checkpoint has returned to its path."""

    path: Path
    step: int


@dataclass(frozen=True)
class Repointed:
    """A pointer names the resume point again."""

    path: Path
    old: str
    new: str
    backup: Path


@dataclass(frozen=True)
class NotChanged:
    """The filesystem refused a move, as one on an object store may."""

    what: str
    reason: str


Move = SetAside | PutBack | Repointed | NotChanged


def restore(
    manager: CheckpointManager, choice: CheckpointChoice, goes_on: bool = True
) -> Iterator[Move]:
    """Restore the files, and yield each move once made. With `goes_on`, a relaunch follows."""
    good = choice.good
    known = [save for save in manager.saves.own if save.parts]
    # What the user started from is moved only to make way for something better.
    rejected = [(save, reason) for save, reason in choice.rejected if save.ours or good]
    # Weights alone may be all that the script meant to save, and the result of its run.
    rejected = [(s, reason) for s, reason in rejected if goes_on or s.lacks != NO_WHOLE_STATE]
    changes = plan_side_files(manager, replace(choice, rejected=rejected), goes_on)
    if good:
        yield from _tried(
            "put the files beside the checkpoint back", _replace_companions(manager, good)
        )
    for save, reason in rejected:
        yield from _tried(
            f"set the save of step {save.step} aside", _set_aside(manager, save, reason)
        )
    for change in changes:
        yield from _tried(f"take {change.path.name} back", _take_back(manager, change))
    if good:
        yield from _tried("clear an unfinished save away", _clear_later_folders(manager, good))
        for part in good.parts:
            yield from _put_back(manager, part, good.step)
        manager.forget(manager.saves.own[manager.saves.own.index(good) + 1 :])
        for older in manager.saves.own[:-1]:
            manager.release(older)
        manager.hold(good)
    removed = [save for save, _ in rejected if save.parts]
    pointers = _mend_pointers(manager, good, known, removed)
    yield from _tried("change the file that names the latest checkpoint", pointers)


def hand_over(manager: CheckpointManager, save: Save) -> Iterator[Move]:
    """The script's earlier trainings have run again, and may have saved under the same names."""
    if save in manager.saves.own[:-1]:
        manager.add_newest(save)
        for part in save.parts:
            yield from _tried("put the checkpoint back", _put_back(manager, part, save.step))


def _tried(what: str, moves: Iterator[Move]) -> Iterator[Move]:
    """The resume is still proven, so a job that then finds the wrong save is stopped."""
    try:
        yield from moves
    except FileNotFoundError:
        raise  # another node was first, which its caller expects
    except OSError as error:
        yield NotChanged(what, error.strerror or str(error))


def _set_aside(manager: CheckpointManager, save: Save, reason: str) -> Iterator[Move]:
    for part in save.essential:
        own = [name for name in part.stamp if _is_movable(manager, save, part, name)]
        if own and part.is_folder and _has_folder_to_itself(manager, save, part):
            inside = [f for f in manager.ledger.files_in(part.path, True) if manager.ledger.owns(f)]
            own = sorted({*own, *(str(file.relative_to(part.path)) for file in inside)})
        if own:
            target = manager.store.set_aside(part.path, own)
            _remove_if_empty(manager, part, own)
            yield SetAside(part.path, target, reason, save.step)
    manager.forget([save])


def _take_back(manager: CheckpointManager, change: SideChange) -> Iterator[Move]:
    """Give a side file the content that it had at the resume point."""
    path = change.path
    is_moved = bool(change.reason) and manager.ledger.owns(path)
    if is_moved:
        yield SetAside(path, manager.store.set_aside(path, ["."]), change.reason)
    manager.sides.drop(change.undone)
    if change.wanted:
        change.wanted.removed_at = None
        yield from _put_back(manager, change.wanted.part, change.wanted.step)
    elif is_moved:
        _remove_if_empty(manager, Part(path, {".": (0, 0)}), ["."])
        yield from _mend_links(manager, path)


def _mend_links(manager: CheckpointManager, gone: Path) -> Iterator[Move]:
    """A link such as best.pt to best_25.pt leads to the version before it, or else goes too."""
    kin = [v.part.path for v in manager.sides.versions if kind_of(v.part.path) == kind_of(gone)]
    for link in manager.ledger.files_in(gone.parent)[-_MOST_POINTERS:]:
        old = os.readlink(link) if link.is_symlink() and manager.ledger.owns(link) else ""
        if gone not in targets(link, old):
            continue
        if kin:
            backup = manager.store.back_up(link)
            new = str(kin[-1]) if os.path.isabs(old) else os.path.relpath(kin[-1], link.parent)
            write_pointer(link, new)
            yield Repointed(link, old, new, backup)
        else:
            target = manager.store.set_aside(link, ["."])
            yield SetAside(link, target, "it names no checkpoint that is left")


def _is_movable(manager: CheckpointManager, save: Save, part: Part, name: str) -> bool:
    """Only the very bytes that were judged, and only if the job wrote or tried to resume them."""
    file = part.path / name
    ledger = manager.ledger
    was_written = ledger.wrote(file) or ledger.was_removed_by_job(file)  # it may have died at that
    is_ours = name not in part.unseen and (was_written or not save.ours)
    return is_ours and stamp_of_file(file) == part.stamp[name]


def _has_folder_to_itself(manager: CheckpointManager, save: Save, part: Part) -> bool:
    """Then the samples and logs that the job put in it go too."""
    others = [p.path for other in manager.saves.own if other is not save for p in other.parts]
    is_shared = any(path.is_relative_to(part.path) for path in others)
    use = manager.ledger.folder(part.path)
    is_new = use is not None and (use.first_time >= save.began - 0.001 or save.in_background)
    return is_new and not is_shared and manager.layout.is_first_used_by(save, part.path)


def _remove_if_empty(manager: CheckpointManager, part: Part, moved: list[str]) -> None:
    """A script that looks for its newest folder would otherwise find an empty one."""
    folders = {part.path / inner for name in moved for inner in Path(name).parents}
    parent = manager.ledger.folder(part.path.parent)
    if not part.is_folder and parent and parent.created and parent.first_updates:
        folders = {part.path.parent}  # made for a save
    for folder in sorted(folders, reverse=True):
        if not manager.layout.is_output_folder(folder):
            with suppress(OSError):
                folder.rmdir()
                manager.ledger.note_removed(folder)


def _clear_later_folders(manager: CheckpointManager, good: Save) -> Iterator[Move]:
    """The job may have made a later save's folder, and died before it wrote any tensors."""
    main = good.main
    ledger = manager.ledger
    earlier = manager.saves.own[: manager.saves.own.index(good) + 1]
    is_dated = main.is_folder and good.ours and good.began
    for path in ledger.made_in(main.path.parent, good.began) if is_dated else ():
        is_needed = any(part.path.is_relative_to(path) for save in earlier for part in save.parts)
        if is_needed or series(path) != series(main.path) or manager.layout.is_output_folder(path):
            continue
        own = [str(file.relative_to(path)) for file in ledger.files_in(path, nested=True)]
        own = [each for each in own if ledger.owns(path / each)]
        if all(each in main.stamp and not has_tensor_suffix(each) for each in own):
            if own:
                yield SetAside(path, manager.store.set_aside(path, own), "the save was cut short")
            _remove_if_empty(manager, Part(path, {}), [*own, *main.stamp])
        ledger.note_removed(path)  # whatever is left, the job will use the name afresh


def _replace_companions(manager: CheckpointManager, good: Save) -> Iterator[Move]:
    """A file such as scheduler.pt, if a later save wrote over it, must match the weights again."""
    later = manager.saves.own[manager.saves.own.index(good) + 1 :]
    rewritten = {file for save in later for file in save.files}
    for part in good.parts:
        is_stale = part not in good.essential and part.path in rewritten and not part.in_place
        if is_stale and part.held and part.is_steady and manager.ledger.owns(part.path):
            target = manager.store.set_aside(part.path, ["."])
            yield SetAside(part.path, target, "it belongs to a later save")
        elif part not in good.essential and os.path.lexists(part.path) and not part.in_place:
            manager.store.release(part)


def _put_back(manager: CheckpointManager, part: Part, step: int) -> Iterator[Move]:
    if part.in_place or not (part.held and part.is_steady):
        return
    changed = [name for name, s in part.stamp.items() if stamp_of_file(part.path / name) != s]
    if in_the_way := [name for name in changed if manager.owns(part.path / name)]:
        target = manager.store.set_aside(part.path, in_the_way)
        yield SetAside(part.path, target, "it took the last good one's place")
    for name in changed:
        file = part.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # another node's, which that node puts back
            manager.store.put_back(part, name)
            if name not in part.unseen:
                manager.ledger.note_written(file, part.stamp[name])
    yield PutBack(part.path, step)


def _mend_pointers(
    manager: CheckpointManager, good: Save | None, known: list[Save], removed: list[Save]
) -> Iterator[Move]:
    """A pointer gets the text with which it named the good save, and never a guess."""
    recorded = {Path(path) for save in known for path in save.pointers}
    refuted = {Path(path) for save in known for path, text in save.pointers.items() if not text}
    homes = {home for save in known[-8:] for home in list(save.main.path.parents)[:2]}
    nearby = [file for home in homes for file in manager.ledger.files_in(home)[-_MOST_POINTERS:]]
    others = known[known.index(good) + 1 :] if good else removed
    # The job died after the good save, perhaps before it had moved its pointers on.
    previous = known[: known.index(good)][-1:] if good and not good.finished else []
    for pointer in sorted({*recorded, *nearby} - refuted):
        old = read_pointer(pointer) if manager.ledger.owns(pointer) else None
        if old is None or (good and (good.contains(pointer) or names(good, pointer, old))):
            continue
        is_known = pointer in recorded
        named = [s for s in others if (names if is_known else name_in)(s, pointer, old)]
        named = named or [s for s in previous if s.pointers.get(str(pointer)) == old]
        if good and not named and (is_known or not good.finished):
            named = _rotated_away(manager, good, pointer, old)
        if not (named or (is_known and not old.strip())):  # the job may die while it writes one
            continue
        # A link such as `best` says something else than "the newest", so it is only moved.
        is_newest = good is not None and not manager.layout.is_side_file(pointer)
        new = _text_for(good, pointer, old, named) if good and is_newest else None
        if new is not None:
            backup = manager.store.back_up(pointer)
            write_pointer(pointer, new)
            if not pointer.is_symlink() and (stamp := stamp_of_file(pointer)):
                manager.ledger.note_written(pointer, stamp)
            yield Repointed(pointer, old.strip(), new.strip(), backup)
        elif not named or named[-1] in removed:
            target = manager.store.set_aside(pointer, ["."])
            yield SetAside(pointer, target, "it names no checkpoint that is left")


def _rotated_away(manager: CheckpointManager, good: Save, pointer: Path, text: str) -> list[Save]:
    """Find the save that the text names, if the job removed it before mendrun looked at it."""
    paths = [path for path in targets(pointer, text) if series(path) == series(good.main.path)]
    gone = [path for path in paths if manager.ledger.was_removed_by_job(path)]
    return [Save(0, parts=[Part(path, {})]) for path in gone if not path.exists()]


def _text_for(good: Save, pointer: Path, old: str, named: list[Save]) -> str | None:
    if str(pointer) in good.pointers:
        return good.pointers[str(pointer)]
    name = name_in(named[-1], pointer, old) if named else None
    new = good.main.path.name.join(old.rsplit(name, 1)) if name else ""
    if old.strip().isdecimal() and not name and (pointer in good.files or not good.finished):
        new = old.replace(old.strip(), number_in(good))
    return new if names(good, pointer, new) else None
