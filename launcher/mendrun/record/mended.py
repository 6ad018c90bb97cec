"""The edits that would make a job's remedies permanent, without those that only resume it."""

import re
from contextlib import suppress
from pathlib import Path

from mendrun.documents import read_text
from mendrun.errors import CannotApply, UsageError
from mendrun.job.configs.copies import Rewrite
from mendrun.job.configs.files import edited_text
from mendrun.job.job import Job
from mendrun.job.launchers import Launch
from mendrun.text import display_path


def command(job: Job, launched: Launch) -> list[str]:
    """Empty if it needs no change. For a script inside a wrapper, the script's own command."""
    args = Rewrite(job.remedies.edits).arguments(job.program.args)
    if job.launch.program != job.program.name:
        # A front end such as `trl sft ARGS` hands its last arguments on to the script.
        given, count = job.launch.command, len(job.program.args)
        is_front_end = count and given[-count:] == job.program.args
        head = given[:-count] if is_front_end else (job.program.name,)
        return [*head, *args] if args != job.program.args else []
    # Of the launcher's changes only this one lasts; a spare port or no restarts would not.
    launch, precision = job.launch, launched.precision
    if precision != launch.precision:
        return list(launch.with_precision(precision).with_args(args).command)
    return list(launch.with_args(args).command) if args != job.program.args else []


def config_diffs(job: Job) -> dict[str, str]:
    """A unified diff for each config that a remedy changes, by its path."""
    edits = [edit for edit in job.remedies.edits if edit.kind == "config"]
    diffs = {}
    for name in dict.fromkeys(edit.owner for edit in edits):
        original = Path(job.program.cwd, name).absolute()
        values = {edit.key: edit.value for edit in edits if edit.owner == name}
        # A config that has gone costs the report its diff, and must not cost the job its restart.
        with suppress(UsageError, CannotApply):
            shown = display_path(original)
            diffs[shown] = _unified_diff(shown, read_text(original), edited_text(original, values))
    return diffs


def _unified_diff(name: str, old: str, new: str) -> str:
    """In the form that `patch` takes: only a line feed ends a line, and a tab ends a name."""
    import difflib  # a healthy run has no need of it

    header = f"{name}\t" if " " in name else name
    before, after = (re.findall(r".*\n|.+", text) for text in (old, new))
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(before, after, header, header, n=2)
    )
