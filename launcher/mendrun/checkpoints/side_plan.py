"""Decides what each side file must hold again when the job goes back to a save."""

import os
from dataclasses import dataclass
from pathlib import Path

from mendrun.checkpoints.choose import CheckpointChoice
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Save, series
from mendrun.checkpoints.side_files import SideVersion

_LATER = "it was written after the checkpoint that the job goes back to"


@dataclass(frozen=True)
class SideChange:
    """One side file's way back."""

    path: Path
    reason: str  # why the file that is there must go; empty if there is none
    wanted: SideVersion | None
    undone: list[SideVersion]


def plan_side_files(
    manager: CheckpointManager, choice: CheckpointChoice, goes_on: bool
) -> list[SideChange]:
    """Where the job is not launched again, a sound best.pt is left: it may be the run's result."""
    histories = manager.sides.by_path().items()
    planner = _Planner(manager, choice, goes_on)
    own = [
        history for path, history in histories if not (choice.good and choice.good.contains(path))
    ]
    return list(filter(None, map(planner.change, own)))


class _Planner:
    """Judges the versions of side files against one choice."""

    def __init__(self, manager: CheckpointManager, choice: CheckpointChoice, goes_on: bool) -> None:
        self._manager = manager
        self._good = choice.good
        self._points = [save for save in (choice.good, choice.rescue) if save]
        self._rejected = [save for save, _ in choice.rejected if save.files]
        self._goes_on = goes_on

    def change(self, history: list[SideVersion]) -> SideChange | None:
        path = history[0].part.path
        undone = [each for each in history if self._objection(each) or self._is_ahead(each)]
        wanted = next((each for each in reversed(history) if each not in undone), None)
        if wanted and any(map(wanted.was_removed_by, self._points)):
            wanted = None
        if wanted and wanted.part.in_place:
            return None
        restorable = wanted if wanted and wanted.can_come_back else None
        if not self._manager.ledger.owns(path):
            is_rotated = self._manager.ledger.was_removed_by_job(path) and not os.path.lexists(path)
            is_due = is_rotated and wanted is not None and self._goes_back_for(wanted)
            return SideChange(path, "", restorable if is_due else None, undone)
        objection = self._objection(history[-1]) if history[-1].part.in_place else ""
        if objection:
            return SideChange(path, objection, restorable, undone)
        if wanted and not restorable:
            return None  # a sound later version is better than none
        is_unknown = not history[-1].part.in_place  # such as a torn write, which became no version
        if history[-1] in undone or (is_unknown and wanted and self._goes_back_for(wanted)):
            return SideChange(path, _LATER, restorable, undone)
        return None

    def _objection(self, version: SideVersion) -> str:
        if flaw := self._manager.sides.flaw_of(version.part):
            return flaw.reason
        is_later = version.is_named and all(map(version.is_after, self._points))
        is_spoilt = is_later and any(_follows(version, save) for save in self._rejected)
        return "it was written with or after a save that cannot be used" if is_spoilt else ""

    def _is_ahead(self, version: SideVersion) -> bool:
        """Numbered exports of the weights are in nobody's way."""
        path = version.part.path
        is_in_the_way = version.is_named or series(path) == str(path)
        is_later = all(map(version.is_after, self._points))
        return is_in_the_way and is_later and self._goes_back_for(version)

    def _goes_back_for(self, version: SideVersion) -> bool:
        """Say whether the job will do again the steps that changed this file."""
        point = self._points[-1] if self._points else None
        if point is None or not point.ours or point.ends_stage or point.model != version.model:
            return False
        is_its_own = self._good is not None and version.part.path in self._good.files
        was_cut = is_its_own and not self._manager.saves.own[-1].finished
        return self._goes_on or bool(self._rejected) or was_cut


def _follows(version: SideVersion, save: Save) -> bool:
    return version.model == save.model and (version.is_of(save) or version.is_after(save))
