"""Whether a checkpoint is whole and finite, without torch and without running pickled code."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from mendrun.checkpoints.formats import file, folder
from mendrun.checkpoints.formats.listing import list_files, list_folder
from mendrun.checkpoints.formats.reading import Meter, Unverifiable, failure
from mendrun.checkpoints.formats.sharing import Share
from mendrun.checkpoints.verdict import State, Verdict

Progress = Callable[[int, int], None]


def verify(
    path: Path,
    progress: Progress | None = None,
    only: Collection[str] | None = None,
    partial: bool = False,
    share: Share | None = None,
) -> Verdict:
    """Return the verdict on a file or a folder. `progress` gets the bytes done and their total.

    `only` and `partial` are as for `Verifier`.
    """
    try:
        verdict = _verify(path, progress, only, partial, share or Share())
    except (Unverifiable, OSError) as error:
        verdict = failure(error, path.name)
    except Exception as error:  # a reader's own bug must not end a job or condemn its checkpoint
        verdict = Verdict(State.UNKNOWN, f"reading {path.name} raised {type(error).__name__}")
    return replace(
        verdict,
        # Names come from the file, and go to a terminal.
        reason="".join(letter if letter.isprintable() else "?" for letter in verdict.reason),
        step=verdict.optimizer_step if verdict.step is None else verdict.step,
    )


def _verify(
    path: Path, progress: Progress | None, only: Collection[str] | None, partial: bool, share: Share
) -> Verdict:
    if path.is_dir():
        listing = list_folder(path) if only is None else list_files(path, only)
        meter = Meter(listing.size, progress, share)
        nothing = Verdict(State.UNKNOWN, f"{path.name} holds no file in a known format", "folder")
        verdict = folder.verify(listing, meter, partial) or nothing
    else:
        meter = Meter(path.stat().st_size, progress, share)
        verdict = file.verify(path, meter)
    meter.finish()
    return verdict
