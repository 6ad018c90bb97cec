"""`mendrun status`: what a running job is doing."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mendrun.cli.parser import SubcommandParser
from mendrun.redaction.redactor import Redactor, named_arguments
from mendrun.report.losses import loss_curve
from mendrun.report.nodes import find_run
from mendrun.report.status import Status, as_json, read_status
from mendrun.text import printable

_WATCH_SECONDS = 2.0


def main(words: Sequence[str]) -> int:
    about = "Show what a job is doing, and which rank holds it up. It needs only the run folder."
    parser = SubcommandParser("status", about, ["--mend-dir"])
    parser.add_run_folder()
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, with every rank"
    )
    parser.add_argument(
        "--watch", action="store_true", help="keep it up to date until the run ends"
    )
    options, given = parser.read(words)
    statuses = _follow(find_run(given.folder or options.folder, "status"), given.watch)
    if given.json:
        for status in statuses:
            print(json.dumps(as_json(status)), flush=True)
    else:
        _show(statuses, given.watch)
    return 0


def _follow(run: Path, watch: bool) -> Iterator[Status]:
    yield (status := read_status(run))
    while watch and status.outcome == "running":
        time.sleep(_WATCH_SECONDS)
        yield (status := read_status(run))


def _show(statuses: Iterator[Status], watch: bool) -> None:
    from rich.console import Console, Group

    from mendrun.report.status_view import render

    console = Console(markup=False, highlight=False, emoji=False)

    def view(status: Status) -> Group:
        redactor = Redactor([*os.environ.items(), *named_arguments(status.lead.summary.command)])
        curve = loss_curve(status.loss_folder, status.attempt) if watch else []
        return render(status, curve, lambda text: redactor.text(printable(text)), console)

    if watch and console.is_terminal and not console.is_dumb_terminal:
        from rich.live import Live

        with Live(console=console, auto_refresh=False) as live:
            for status in statuses:
                live.update(view(status), refresh=True)
    else:
        for status in statuses:
            console.print(view(status), end="\n\n" if watch else "\n")
