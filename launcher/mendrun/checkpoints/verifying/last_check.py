"""At the end of a run: the files of state that it has left unusable, outside its last save."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mendrun.checkpoints.choose import Wait, read_parts
from mendrun.checkpoints.last_writes import Write
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import stamp_of_file
from mendrun.checkpoints.verdict import State

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_DATA_SUFFIXES = (".bin", ".pkl", ".tar")
_TEMPORARY_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".incomplete")


def unusable_files(manager: CheckpointManager, wait: Wait) -> dict[Path, str]:
    """Find the unusable files, with reasons. One that a later good save replaces is left out."""
    return dict([*_cut_short(manager, wait), *_bad_side_files(manager, wait)])


def _bad_side_files(manager: CheckpointManager, wait: Wait) -> Iterator[tuple[Path, str]]:
    histories = manager.sides.by_path()
    newest = [history[-1].part for history in histories.values()]
    # A bad file of another name than best or ema has become no version.
    newest += [part for save in manager.saves.own for part in save.parts if part.path in histories]
    parts = [part for part in newest if part.in_place]
    read_parts(manager, parts, wait)
    for part in parts:
        if flaw := manager.sides.flaw_of(part):
            yield part.path, flaw.reason


def _cut_short(manager: CheckpointManager, wait: Wait) -> Iterator[tuple[Path, str]]:
    since = max((save.began for save in manager.usable()[-1:]), default=0.0)
    parts = [part for save in manager.saves.own for part in save.parts]
    parts += [version.part for version in manager.sides.versions]
    sound = [p for p in parts if p.verdict and p.verdict.state is State.SOUND and not p.is_folder]
    stamps = {(part.path, part.stamp["."]) for part in sound}
    writes = manager.last_writes.since(since, manager.collector.timeline.first_step_at)
    for path, write in writes.items():
        is_read = (path, stamp_of_file(path)) in stamps
        reason = "" if is_read else _damage(manager, path, write, wait)
        if reason := reason or _unfinished(path, write):
            yield path, reason


def _damage(manager: CheckpointManager, path: Path, write: Write, wait: Wait) -> str:
    head = _head(path) if manager.ledger.wrote(path) else None
    if head == b"":
        return f"{path.name} is empty" if _was_meant_for_state(manager, path, write) else ""
    # The starts of a zip, a pickle and a safetensors file.
    if head is None or not (head.startswith((b"PK", b"\x80")) or head[8:] == b"{"):
        return ""
    # Predictions may be large and hold NaN, so the values are left unread.
    verdict = wait(manager.verifier.submit(path, unread=["."]), path)
    return verdict.reason if verdict.state is State.BROKEN else ""


def _unfinished(path: Path, write: Write) -> str:
    if write.is_unfinished:
        return "the call that saves it failed, or was cut off"
    if write.holds_tensors and path.suffix in _TEMPORARY_SUFFIXES and _head(path):
        return "it was never given its final name"
    return ""


def _was_meant_for_state(manager: CheckpointManager, path: Path, write: Write) -> bool:
    """An empty file may also be a lock, a marker or a list of no errors."""
    took_state = any(save.took_state and path in save.files for save in manager.saves.own)
    is_named = path.suffix in _CHECKPOINT_SUFFIXES or (took_state and path.suffix in _DATA_SUFFIXES)
    return write.is_by_library or is_named


def _head(path: Path) -> bytes | None:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(9)
    return None
