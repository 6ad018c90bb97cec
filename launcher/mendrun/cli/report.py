"""`mendrun report`: what happened to a run."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mendrun.cli.parser import SubcommandParser
from mendrun.errors import UsageError
from mendrun.redaction.redactor import Redactor, named_arguments
from mendrun.report import terminal
from mendrun.report.content import report_of
from mendrun.report.nodes import read_run
from mendrun.text import printable


def main(words: Sequence[str]) -> int:
    about = "Say what happened to a run, finished or not, and how to make its remedies permanent."
    parser = SubcommandParser("report", about, ["--mend-dir"])
    parser.add_run_folder()
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")
    options, given = parser.read(words)
    return run(given.folder or options.folder, given.html)


def run(folder: Path | None, html: Path | None) -> int:
    nodes = read_run(folder)
    report = report_of(nodes)
    redactor = Redactor([*os.environ.items(), *named_arguments(nodes[0].summary.command)])

    def clean(text: str) -> str:
        return redactor.text(printable(text))

    if html is None:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        text = terminal.render(report, clean, colour)
    else:
        from mendrun.report import page

        _write_page(html, page.render(report, nodes, clean))
        text = printable(f"Wrote {html}\n")
    print(text, end="", flush=True)
    return 0


def _write_page(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
