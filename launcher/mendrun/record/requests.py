"""`mendrun save` and `mendrun stop` reach a running job through files in its run folder."""

import json
import os
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from mendrun.record import files
from mendrun.record.folder import RunFolder

Kind = Literal["save", "stop"]


@dataclass(frozen=True)
class Answer:
    """What the job's mendrun has to say so far."""

    text: str
    has_succeeded: bool | None = None  # None while there is more to come


@dataclass(frozen=True)
class Request:
    """One command's file. It is in force until it has its last answer."""

    path: Path

    @classmethod
    def make(cls, folder: RunFolder, kind: Kind) -> "Request":
        """Raises OSError."""
        request = cls(_requests_in(folder) / f"{secrets.token_hex(8)}.{kind}")
        request.path.parent.mkdir(mode=0o700, exist_ok=True)
        files.open_private(request.path).close()
        return request

    @property
    def kind(self) -> str:
        return self.path.suffix[1:]

    def answer(self, answer: Answer) -> None:
        with suppress(OSError):
            spare = files.write_beside(self.path, json.dumps(asdict(answer)).encode())
            spare.replace(self.path.with_suffix(".answer"))
        if answer.has_succeeded is not None:
            with suppress(OSError):
                self.path.unlink()

    def read_answer(self) -> Answer | None:
        found = files.read_object(self.path.with_suffix(".answer"))
        return Answer(str(found["text"]), found.get("has_succeeded")) if "text" in found else None

    def withdraw(self) -> None:
        for path in (self.path, self.path.with_suffix(".answer")):
            with suppress(OSError):
                path.unlink()


def open_requests(folder: RunFolder) -> list[Request]:
    """Only those of the user whose job it is."""
    with suppress(OSError), os.scandir(_requests_in(folder)) as entries:
        named = (entry for entry in entries if entry.name.endswith((".save", ".stop")))
        own = (e for e in named if e.stat(follow_symlinks=False).st_uid == _owner(folder))
        return [Request(Path(entry.path)) for entry in own]
    return []


def is_owner(folder: RunFolder) -> bool:
    return _owner(folder) == os.geteuid()


def _owner(folder: RunFolder) -> int:
    return folder.private.stat().st_uid


def _requests_in(folder: RunFolder) -> Path:
    return folder.private / "requests"
