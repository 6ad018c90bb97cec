"""A folder: every part that is recognised, and what its layout says must be there."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mendrun.checkpoints.formats import dcp, file, snapshot
from mendrun.checkpoints.formats.frameworks import accelerate, deepspeed, peft, sharded, trainer
from mendrun.checkpoints.formats.listing import Listing
from mendrun.checkpoints.formats.parts import combine
from mendrun.checkpoints.formats.reading import Meter
from mendrun.checkpoints.verdict import State, Verdict


@dataclass(frozen=True)
class Format:
    """One way to lay a checkpoint out in a folder."""

    name: str  # empty to name the folder after the format of its files
    recognises: Callable[[Listing], bool]
    # Says whether all is there, given the verdicts on the files and subfolders.
    check: Callable[[Listing, list[Verdict]], Verdict] | None = None
    # For a format whose files can be read only through its index: which they are, and the reader.
    owns: Callable[[str], bool] | None = None
    read: Callable[[Listing, Meter], Verdict] | None = None


# A folder can be in several of these formats. The first one names it, and knows its step best.
FORMATS = (
    Format("snapshot", snapshot.recognises, snapshot.check),
    Format("trainer", trainer.recognises, trainer.check),
    Format("accelerate", accelerate.recognises, accelerate.check),
    Format("deepspeed", deepspeed.recognises, deepspeed.check),
    Format("peft", peft.recognises, peft.check),
    Format("dcp", dcp.recognises, owns=dcp.owns, read=dcp.verify),
    Format("", sharded.recognises, sharded.check),
)


def verify(folder: Listing, meter: Meter, partial: bool) -> Verdict | None:
    """None if nothing in the folder is recognised. With `partial`, it may lack files."""
    reader = _FolderReader(meter)
    whole = reader.verify(folder)
    if not (partial and whole and whole.missing and reader.files):
        return whole
    share = combine(reader.files, whole.format)
    if share.state is State.BROKEN:
        return share
    return replace(share, world_size=whole.world_size, lacks=whole.missing)


class _FolderReader:
    """Reads a folder and its subfolders, and notes what each file shows by itself."""

    def __init__(self, meter: Meter) -> None:
        self.files: list[Verdict] = []
        self._meter = meter

    def verify(self, folder: Listing) -> Verdict | None:
        formats = [format for format in FORMATS if format.recognises(folder)]
        parts = [format.read(folder, self._meter) for format in formats if format.read]
        parts += self._files(folder, formats) + self._subfolders(folder)
        parts = [format.check(folder, parts) for format in formats if format.check] + parts
        if not parts:
            return None
        name = formats[0].name if formats else ""
        return combine(parts, name or _plain_format(parts))

    def _files(self, folder: Listing, formats: list[Format]) -> list[Verdict]:
        verdicts = []
        for name in folder.files:
            if any(format.owns and format.owns(name) for format in formats):
                unread = f"{name} cannot be read on this node alone"
                self.files.append(Verdict(State.UNKNOWN, unread))
            elif file.belongs(folder.path / name):
                verdict = file.verify(folder.path / name, self._meter)
                if verdict.state is State.NONFINITE:
                    verdict = replace(verdict, reason=f"{name}: {verdict.reason}")
                if accelerate.RANDOM_STATES.fullmatch(name):
                    verdict = replace(verdict, step=None)
                verdicts.append(verdict)
        self.files += verdicts
        return verdicts

    def _subfolders(self, folder: Listing) -> list[Verdict]:
        verdicts = []
        for name, inner in folder.folders.items():
            if verdict := self.verify(inner):
                reason = verdict.reason and f"{name}: {verdict.reason}"
                verdicts.append(replace(verdict, reason=reason))
        return verdicts


def _plain_format(parts: list[Verdict]) -> str:
    formats = {part.format for part in parts} - {""}
    return formats.pop() if formats in ({"safetensors"}, {"deepspeed"}, {"dcp"}) else "folder"
