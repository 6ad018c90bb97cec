"""What `mendrun save` and `mendrun stop` share: finding the running job, and waiting for it."""

import time
from collections.abc import Sequence
from pathlib import Path

from mendrun.cli.parser import SubcommandParser
from mendrun.errors import UsageError
from mendrun.record.folder import RunFolder, is_live
from mendrun.record.requests import Answer, Kind, Request, is_owner
from mendrun.report.nodes import find_run, read_run
from mendrun.text import display_path, printable

_POLL_SECONDS = 0.1


def running_nodes(kind: Kind, about: str, words: Sequence[str]) -> list[RunFolder]:
    parser = SubcommandParser(kind, about, ["--mend-dir"])
    parser.add_run_folder("if one of them is running")
    options, given = parser.read(words)
    top = given.folder or options.folder
    nodes = read_run(find_run(_only_running(top), kind))
    running = [node.folder for node in nodes if node.status == "running"]
    if not running:
        raise UsageError(f"{display_path(nodes[0].folder.root)}: the job is not running")
    if not all(map(is_owner, running)):
        raise UsageError(f"{display_path(running[0].root)}: the job is another user's")
    return running


def _only_running(top: Path | None) -> Path | None:
    """Of several runs, the newest may not be the one that is meant."""
    root = top or Path()
    if top and RunFolder(top).events.exists():
        return top
    inside = [*(root.glob("*/") if top else ()), *root.glob(".mendrun/*/")]
    live = sorted(run for run in inside if not run.name.startswith("node-") and is_live(run))
    if len(live) > 1:
        raise UsageError(f"{len(live)} jobs are running; name one: {', '.join(map(str, live))}")
    return live[0] if live else top


def ask(folder: RunFolder, kind: Kind) -> Request:
    try:
        return Request.make(folder, kind)
    except OSError as error:
        raise UsageError(f"cannot write in {folder.private}: {error.strerror}") from None


def last_answer(request: Request, folder: RunFolder) -> Answer | None:
    """Prints each answer as it comes. None if the job's mendrun ends first."""
    shown = None
    while True:
        is_running = is_live(folder.path)
        answer = request.read_answer()
        if answer and answer != shown:
            print(printable(answer.text), flush=True)
            shown = answer
        if answer and answer.has_succeeded is not None:
            return answer
        if not is_running:
            return None
        time.sleep(_POLL_SECONDS)
