"""Lists all saves of a run on this node, each with its origin."""

from collections.abc import Iterable
from enum import Enum, auto

from mendrun.checkpoints.save import Save


class Origin(Enum):
    """Says where a save comes from, and so who may move or remove its files."""

    JOB = auto()  # it lies among the job's files, as a rescue also does once it is put there
    RESCUE = auto()  # mendrun had the job write it, into a folder of mendrun's
    REFUSED_RESCUE = auto()  # the job could not resume from it; it stays on disk for its user


class SaveList:
    """Holds the saves. Only `CheckpointManager` and its parts change it, and all others read it."""

    def __init__(self, own: Iterable[Save] = (), rescues: Iterable[Save] = ()) -> None:
        self._origins = dict.fromkeys(own, Origin.JOB) | dict.fromkeys(rescues, Origin.RESCUE)

    def of(self, origin: Origin) -> tuple[Save, ...]:
        """Return the saves of one origin, oldest first."""
        return tuple(save for save, each in self._origins.items() if each is origin)

    @property
    def own(self) -> tuple[Save, ...]:
        return self.of(Origin.JOB)

    @property
    def rescues(self) -> tuple[Save, ...]:
        return self.of(Origin.RESCUE)

    @property
    def candidates(self) -> tuple[Save, ...]:
        """Return those that a job may be resumed from: its own, and then the rescues."""
        return self.own + self.rescues

    def add(self, save: Save, origin: Origin = Origin.JOB) -> None:
        """Make a save the newest of that origin, whatever place and origin it had."""
        self._origins.pop(save, None)
        self._origins[save] = origin

    def remove(self, save: Save, origin: Origin = Origin.JOB) -> None:
        if self._origins.get(save) is origin:
            del self._origins[save]

    def replace(self, origin: Origin, saves: Iterable[Save]) -> None:
        """Make these the only saves of that origin, in this order."""
        others = {save: each for save, each in self._origins.items() if each is not origin}
        new = dict.fromkeys(saves, origin)
        self._origins = {save: each for save, each in others.items() if save not in new} | new
