"""Finds a run's folders and reads them, whether their mendruns have ended, died or still write."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from mendrun.errors import UsageError
from mendrun.record.files import is_summary
from mendrun.record.folder import DEFAULT_ROOT, RunFolder, is_live, node_folders, owner_of
from mendrun.record.journal import Event
from mendrun.record.summary import NO_PART, Summary

# Not every shared filesystem shows one host's locks to another, so recent writes count there too.
QUIET_SECONDS = 600


@dataclass(frozen=True)
class NodeRecord:
    """What one node's mendrun wrote about the run."""

    folder: RunFolder
    summary: Summary
    events: list[Event]
    status: str  # the outcome, or "killed" where no mendrun is left to write one
    until: float  # the run's end, its last sign of life, or now

    @property
    def name(self) -> str:
        if self.folder.path != self.folder.root:
            return self.folder.path.name
        rank = owner_of(self.folder) or ""  # whichever node came first writes at the top
        return f"node-{rank if rank.isdecimal() else 0}"

    def events_of(self, *kinds: str, attempt: int | None = None) -> list[Event]:
        return [e for e in self.events if e.kind in kinds and attempt in (None, e.attempt)]

    def excerpt(self, attempt: int) -> list[str]:
        with suppress(OSError):
            return self.folder.excerpt(attempt).read_text("utf-8", "replace").splitlines()
        return []


def read_run(given: Path | None) -> list[NodeRecord]:
    """Each node's record, in order. A folder of runs stands for the newest of them."""
    run = find_run(given, "report")
    try:
        nodes = [read_node(folder) for folder in _recorded_nodes(run)]
        # A spare, or a node that was replaced, has seen only a part of the run.
        return sorted(nodes, key=_reach, reverse=True)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or run}: {error.strerror}") from None


def _reach(node: NodeRecord) -> tuple[int, int]:
    attempts = node.summary.attempts
    return len(attempts), sum(attempt.explanation != NO_PART for attempt in attempts)


def find_run(given: Path | None, command: str) -> Path:
    top = given or DEFAULT_ROOT
    try:
        run = top if RunFolder(top).summary.is_file() or _recorded_nodes(top) else _newest_run(top)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or top}: {error.strerror}") from None
    if run is None:
        raise UsageError(_why_no_run(given, command))
    return run


def first_node(run: Path) -> RunFolder:
    top = RunFolder(run)
    return top if top.summary.is_file() else next(iter(_recorded_nodes(run)), top)


def _recorded_nodes(run: Path) -> list[RunFolder]:
    top, *nodes = node_folders(run)
    # The job may have folders of these names, with summaries of its own.
    others = [f for f in nodes if f.events.exists() or is_summary(f.summary)]
    return [folder for folder in (top, *others) if folder.summary.is_file()]


def _newest_run(top: Path) -> Path | None:
    runs = [*top.glob("*/"), *(top / DEFAULT_ROOT).glob("*/")]
    written = [
        (folder.summary.stat().st_mtime, run)
        for run in runs
        for folder in _recorded_nodes(run)
        if folder.events.exists()  # other tools write a summary.json too
    ]
    return max(written)[1] if written else None


def _why_no_run(given: Path | None, command: str) -> str:
    if given is None:
        return f"there is no run in ./{DEFAULT_ROOT}; name its folder: mendrun {command} RUN_DIR"
    if not given.is_dir():
        return f"{given}: {'not a' if given.exists() else 'no such'} folder"
    return f"{given}: not a run folder, as it has no summary.json"


def read_node(folder: RunFolder) -> NodeRecord:
    # The lock is asked first, or a run that ends between the two would look killed.
    locked = is_live(folder.path)
    summary, events = _read_summary(folder.summary), _read_events(folder.events)
    times = [t for a in summary.attempts for t in (a.started, a.last_step_at, a.ended) if t]
    last_sign = max([*times, *(event.time for event in events)], default=0.0)
    if summary.outcome != "running":
        return NodeRecord(folder, summary, events, summary.outcome, last_sign)
    elsewhere = summary.host not in ("", socket.gethostname())
    if locked or (elsewhere and time.time() - last_sign < QUIET_SECONDS):
        return NodeRecord(folder, summary, events, "running", time.time())
    return NodeRecord(folder, summary, events, "killed", last_sign)


def _read_summary(path: Path) -> Summary:
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path}: not JSON ({error})") from None
    if not isinstance(data, dict) or not {"format", "outcome", "attempts"} <= data.keys():
        raise UsageError(f"{path}: not a summary that mendrun wrote")
    if data["format"] != Summary.format:
        raise UsageError(f"{path}: this mendrun reads format {Summary.format}; a newer one may")
    try:
        return TypeAdapter(Summary).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _read_events(path: Path) -> list[Event]:
    events = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):  # torn by a kill, or still being written
            events.append(Event.from_record(json.loads(line)))
    return events
