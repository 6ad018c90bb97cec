"""`mendrun save`: has a running job write a checkpoint now."""

from collections.abc import Sequence

from mendrun.cli.requests import ask, last_answer, running_nodes


def main(words: Sequence[str]) -> int:
    about = "Have a running job write a checkpoint. Exits 0 once that is verified, and 1 if not."
    folder = running_nodes("save", about, words)[0]
    request = ask(folder, "save")
    try:
        answer = last_answer(request, folder)
    finally:
        request.withdraw()
    if answer is None:
        print("Nothing was saved: the job ended first.")
    return 0 if answer and answer.has_succeeded else 1
