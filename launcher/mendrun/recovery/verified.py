"""Says what `verified` means, and how a run ends whose command has exited with 0."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mendrun import exits
from mendrun.checkpoints.save import Save
from mendrun.recovery.decide import interruption
from mendrun.recovery.types import AttemptResult, Stop
from mendrun.text import display_path

_MOST_NAMED = 5


@dataclass(frozen=True)
class FinalFiles:
    """Describes the files that a finished job has left."""

    last_save: Save | None = None
    unusable: Mapping[Path, str] = field(default_factory=dict)  # files of state, and why
    loaded_copy: Path | None = None  # one of mendrun's copies, which the job has loaded


def was_resumed_at_end(save: Save | None, has_read: bool, reached: int) -> bool:
    """Say whether an attempt had no step to make, as it loaded a sound save of the last one."""
    return save is not None and has_read and save.is_sound and save.step >= reached


def doubts(files: FinalFiles) -> Iterator[str]:
    """Warn of each file that keeps the run from being verified."""
    torn = files.last_save if files.last_save and files.last_save.is_bad else None
    if torn:
        path = display_path(torn.main.path)
        why = torn.verdict.reason
        yield f"The run is not verified: its last save, {path}, cannot be used: {why}."
    for file, why in list(files.unusable.items())[:_MOST_NAMED]:
        if not (torn and (torn.contains(file) or why == torn.verdict.reason)):
            yield f"The run is not verified: {display_path(file)} cannot be used: {why}."
    if files.loaded_copy:
        yield (
            f"The run is not verified: the job loaded {display_path(files.loaded_copy)}, which is"
            " mendrun's copy of a checkpoint. Have its search leave out `.mendrun*`."
        )


def is_verified(result: AttemptResult, files: FinalFiles, observe: bool) -> bool:
    """Say whether the losses and the final weights were seen to be sound, and no file is bad."""
    last = files.last_save
    has_final_save = last is not None and last.is_sound and last.step >= result.last_step
    has_final_weights = result.saw_final_weights or has_final_save
    return result.verified and has_final_weights and not (observe or any(doubts(files)))


def success(verified: bool, causes: Sequence[str | None], has_difference: bool) -> Stop:
    """End a run that has finished. `causes` has one item for each attempt."""
    text = "The job finished"
    if len(causes) > 1:
        text += f" on attempt {len(causes)}"
        if known := dict.fromkeys(cause for cause in causes if cause and cause != "unknown"):
            text += f", after {' and '.join(known)}"
    if verified:
        text += "; its loss and weights are finite."
    else:
        text += "; mendrun could not verify its training."
    if has_difference:
        text += " It is not exactly the undisturbed run: see the warnings."
    return Stop("succeeded", exits.SOUND, text, verified=verified)


def unwatched_end(result: AttemptResult, status: int | None) -> Stop:
    """End a run whose monitoring has failed, with its command's own status."""
    if result.signal:
        return interruption(result.signal)
    code = exits.of_status(1 if status is None else status)
    text = f"The command exited with {code}, unwatched."
    return Stop("stopped" if code else "succeeded", code, text)
