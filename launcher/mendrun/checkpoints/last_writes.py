"""The files that an attempt wrote last, whether or not they became part of a save."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from mendrun.checkpoints.save import name_shape
from mendrun.probe.protocol import FileEvent, has_tensor_suffix

_MOST_WRITES = 256  # of files of tensors, and of others
_MOST_ALIKE = 16  # more files of one name than this, from one process, are a data set or a cache


@dataclass
class Write:
    """The last write to one path."""

    event: FileEvent
    holds_tensors: bool  # by its name, or by the call that wrote it
    is_by_library: bool = False  # torch.save or safetensors
    is_unfinished: bool = False  # that call raised, or never returned
    is_removed: bool = False


class LastWrites:
    """Follows the newest writes through renames and removals."""

    def __init__(self) -> None:
        # Apart, so that a flood of pictures does not push the model out.
        self._tensors: dict[str, Write] = {}
        self._others: dict[str, Write] = {}

    def see(self, event: FileEvent) -> None:
        action = event.action
        known = self._tensors.get(event.path)
        if not event.pid:
            return
        if action == "saving":
            self._add(event.path, Write(event, True, is_by_library=True, is_unfinished=True))
        elif action == "saved":
            self._finish(known)
        elif action == "rename":
            self._rename(event)
        elif action == "remove" and known:
            known.is_removed = True
        elif action in ("tensors", "write", "copy"):
            holds_tensors = action == "tensors" or has_tensor_suffix(event.path)
            self._add(event.path, Write(event, holds_tensors))

    def _add(self, path: str, write: Write) -> None:
        self._tensors.pop(path, None)
        self._others.pop(path, None)
        writes = self._tensors if write.holds_tensors else self._others
        writes[path] = write
        if len(writes) > _MOST_WRITES:
            del writes[next(iter(writes))]

    def _finish(self, write: Write | None) -> None:
        """A job that removes a failed save and then writes another has dealt with the error."""
        if write:
            write.is_unfinished = False
        for path in [path for path, each in self._tensors.items() if each.is_removed]:
            del self._tensors[path]

    def _rename(self, event: FileEvent) -> None:
        source = event.path
        for writes in (self._tensors, self._others):
            for path in [p for p in writes if p == source or p.startswith(source + "/")]:
                if write := writes.pop(path, None):
                    self._add(event.other + path[len(source) :], write)

    def since(self, time: float, first_step_at: float) -> dict[Path, Write]:
        """Return the writes from that time on, but none from before the script trained."""
        writes = {
            path: write
            for path, write in (*self._tensors.items(), *self._others.items())
            if write.event.time >= time
            if write.event.updates or 0 < first_step_at <= write.event.time
        }
        kinds = {path: _kind(path, write.event) for path, write in writes.items()}
        counts = Counter(kinds.values())
        return {Path(p): write for p, write in writes.items() if counts[kinds[p]] <= _MOST_ALIKE}


def _kind(path: str, event: FileEvent) -> tuple[str, int, int]:
    """A training thread that writes one such file for each step is saving."""
    return name_shape(path), event.pid, 0 if event.background else event.updates
