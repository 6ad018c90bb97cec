"""Notes the files and variables that a job was launched with, and finds what has changed since."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mendrun.checkpoints.manager import CheckpointManager
from mendrun.job.job import Changes, Job
from mendrun.job.launchers.python import is_python
from mendrun.probe.protocol import Sources
from mendrun.record.variables import digests_by_name

_WHOLE_BYTES = 2**20
_SAMPLE_BYTES = 2**16


def note_sources(sources: Sources, job: Job, checkpoints: CheckpointManager) -> None:
    wrappers = [os.path.abspath(word) for word in job.launch.command[:2] if not is_python(word)]
    code = [path for path in (*sources.code, *wrappers) if os.path.isfile(path)]
    trainings = checkpoints.trainings
    trainings.code = list(dict.fromkeys(code))
    trainings.files = _digests(_not_written([*trainings.code, *sources.inputs], checkpoints))
    trainings.variables = digests_by_name(os.environ, trainings.seed)


def with_changes(job: Job, checkpoints: CheckpointManager) -> Job:
    """Between two attempts only the code is looked at, since the job may keep its inputs fresh."""
    trainings = checkpoints.trainings
    since = job.since_trail
    paths = _not_written(trainings.files if since.is_rerun else trainings.code, checkpoints)
    files = [path for path, now in _digests(paths).items() if trainings.files.get(path, now) != now]
    before = trainings.variables if since.is_rerun else {}
    now = digests_by_name(os.environ, trainings.seed) if before else {}
    variables = {name for name, _ in before.items() ^ now.items()}
    words = {word for path in paths for word in _words(path)} if variables else set()
    changes = Changes(
        since.is_rerun,
        since.is_forced,
        files=tuple(files),
        code=tuple(path for path in files if path in trainings.code),
        named_variables=tuple(sorted(variables & words)),
        has_other_variables=bool(variables),
    )
    return replace(job, since_trail=changes)


def _not_written(paths: Iterable[str], checkpoints: CheckpointManager) -> list[str]:
    """Nor a copy of a config that mendrun has written."""
    run_folder = checkpoints.ledger.path.parents[1]
    return [
        path
        for path in paths
        if not (checkpoints.ledger.wrote(Path(path)) or checkpoints.save_at(Path(path)))
        if not (path.startswith(f"{run_folder}/attempt-"))
    ]


def _digests(paths: Iterable[str]) -> dict[str, str]:
    """By content, since data that is copied to each new node gets a new date."""
    found = {}
    for path in filter(os.path.isfile, paths):
        with suppress(OSError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            places = [0, size // 2, size - _SAMPLE_BYTES] if size > _WHOLE_BYTES else [0]
            length = _SAMPLE_BYTES if size > _WHOLE_BYTES else size
            content = b"".join(os.pread(file.fileno(), length, place) for place in places)
            found[path] = f"{size}-{hashlib.sha256(content).hexdigest()[:16]}"
    return found


def _words(path: str) -> list[str]:
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _WHOLE_BYTES:
            return re.findall(r"\w+", Path(path).read_text(errors="replace"))
    return []
