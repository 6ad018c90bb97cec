"""Writes the edited copies of a job's configs, and points the job at them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mendrun.job.arguments import edit_arguments, replace_path
from mendrun.job.configs.files import copy_path, write_copy
from mendrun.job.job import Job
from mendrun.job.settings import ARGUMENT_KINDS, Setting


@dataclass(frozen=True)
class Rewrite:
    """A job's edits, with each edited config replaced by its copy."""

    edits: tuple[Setting, ...] = ()
    copies: tuple[tuple[str, str], ...] = ()  # the path as written, and the copy's

    def arguments(self, args: Sequence[str]) -> tuple[str, ...]:
        result = tuple(args)
        for edit in self.edits:
            if edit.kind in ARGUMENT_KINDS:
                result = edit_arguments(result, edit)
        for old, new in self.copies:
            result = replace_path(result, old, new)
        return result

    def of_kind(self, kind: str) -> list[Setting]:
        return [edit for edit in self.edits if edit.kind == kind]


def write_copies(job: Job, folder: Path) -> Rewrite:
    def original(name: str) -> Path:
        return Path(job.program.cwd, name)

    edits = list(job.edits)
    copies: dict[str, str] = {}
    # A config that names a copied config needs a copy too, so the list grows as it is walked.
    for edit in edits:
        if edit.kind == "config" and edit.owner not in copies:
            copies[edit.owner] = copy = str(copy_path(original(edit.owner), folder))
            naming = [setting for setting in job.settings if setting.value == edit.owner]
            edits += [replace(setting, value=copy) for setting in naming]
    for name in copies:
        values = {e.key: e.value for e in edits if e.kind == "config" and e.owner == name}
        write_copy(original(name), values, folder)
    return Rewrite(tuple(edits), tuple(copies.items()))
