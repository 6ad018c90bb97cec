"""Finds the run that `--mend-resume` goes on with."""

import os
from contextlib import suppress
from pathlib import Path

from mendrun.errors import UsageError
from mendrun.record import files
from mendrun.record.folder import DEFAULT_ROOT, RunFolder, is_live, node_folders, owner_of


def open_last_run(chosen: Path | None, script: str, job: str, node: str | None) -> RunFolder:
    """The folder, claimed, of the script's last run here, which must not have finished.

    Of a script that was run with several sets of arguments, a run with these comes first.
    """
    roots = [chosen] if chosen else [path for path in DEFAULT_ROOT.glob("*") if path.is_dir()]
    folders = [folder for root in roots for folder in node_folders(root)]
    runs = [each for each in folders if owner_of(each) == node and _is_of(each, script, job)]
    runs = [each for each in runs if not is_live(each.path)]
    runs = [each for each in runs if each.read_summary().get("job") == job] or runs
    unfinished = [each for each in runs if each.read_summary().get("outcome") != "succeeded"]
    folder = max(unfinished, key=lambda each: each.summary.stat().st_mtime, default=None)
    if folder is None or not folder.claim(is_own=True):
        where = chosen or DEFAULT_ROOT
        raise UsageError(f"--mend-resume: {where} has no unfinished or failed run of {script}")
    return folder


def _is_of(folder: RunFolder, script: str, job: str) -> bool:
    summary = folder.read_summary()
    if not (summary.get("attempts") and files.is_state(folder.state)):
        return False
    words = [*summary.get("command", ())]
    with suppress(OSError, ValueError):
        words.append(files.read_object(folder.state).get("program", ""))
    return summary.get("job") == job or os.path.abspath(script) in map(os.path.abspath, words)
