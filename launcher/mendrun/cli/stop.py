"""`mendrun stop`: has a running job save, and then end as on SIGTERM."""

from collections.abc import Sequence

from mendrun.cli.requests import ask, last_answer, running_nodes
from mendrun.text import printable


def main(words: Sequence[str]) -> int:
    about = (
        "Have a running job save and then end, as on SIGTERM but with no requeue. Returns once it"
        " has ended. Ctrl-C takes the request back."
    )
    folders = running_nodes("stop", about, words)
    requests = [ask(folder, "stop") for folder in folders]
    try:
        last_answer(requests[0], folders[0])
    finally:
        for request in requests:
            request.withdraw()
    summary = folders[0].read_summary()
    has_ended = summary.get("outcome") not in (None, "running")
    lost = "The job's mendrun is gone, and has not said how the job ended."
    print(printable(str(summary.get("explanation")) if has_ended else lost))
    return 0 if has_ended else 1
