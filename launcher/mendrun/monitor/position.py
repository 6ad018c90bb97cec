"""Whether a resumed job's loop goes on from where it was, or has started again."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mendrun.checkpoints.save import Save, series, shape
from mendrun.job.job import Job
from mendrun.probe.protocol import LoopStart
from mendrun.remedies.resume import start_settings
from mendrun.text import display_path

_DEPTH = 4  # from a file up to its checkpoint's folder


@dataclass(frozen=True)
class WriteVerdict:
    """What a write shows of the loop's position."""

    is_next_save: bool = False  # it belongs to the same series as the resume point
    problem: str = ""
    is_redone: bool = False  # it is the resume point's own step or epoch again


def starts_at_first_epoch(job: Job, save: Save, now: LoopStart | None) -> bool:
    """Its loop is where a setting says, although the save is later. That setting can be changed."""
    saved = save.loop_start
    if not (saved and now and now.setting == saved.setting and now.value < saved.value):
        return False
    is_as_set = any((each.number or 0) == now.value for each in start_settings(job, saved))
    return is_as_set and not job.remedies.sets_start_epoch


def judge_write(
    save: Save, path: Path, counters: Mapping[str, int], past_paths: Mapping[str, int | None]
) -> WriteVerdict:
    """`past_paths` has the step of each earlier save, or None where the job reuses its path."""
    ours = {series(part.path) for part in save.essential}
    target = next((p for p in (path, *path.parents)[:_DEPTH] if series(p) in ours), None)
    # A name may have a loss or a date in it. With the same counters inside, it is a save like ours.
    is_alike = any(
        (path.parent, shape(path)) == (p.path.parent, shape(p.path)) for p in save.essential
    )
    if target is None and is_alike and counters and counters.keys() == save.counters.keys():
        target = path
    if target is None:
        return WriteVerdict()
    changes = [counters[key] - old for key, old in save.counters.items() if key in counters]
    if any(change > 0 for change in changes):
        return WriteVerdict(True)
    if any(change < 0 for change in changes):
        key = next(key for key, old in save.counters.items() if counters.get(key, old) < old)
        return WriteVerdict(True, f"it is about to save {key} {counters[key]} again")
    if changes and save.counters.keys() != {"epoch"}:  # an epoch may have several saves
        return WriteVerdict(True, is_redone=True)
    step = past_paths.get(str(target))
    if step is not None and step < save.step:
        return WriteVerdict(True, f"it is about to write {display_path(target)} again")
    is_only_path = len(past_paths) < 2
    return WriteVerdict(True, is_redone=step == save.step and not is_only_path)
