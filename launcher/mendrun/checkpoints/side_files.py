"""The versions of the files of weights that a job keeps beside its checkpoints.

An EMA or a best.pt is never the point to resume from, but the resumed job may read it. It may be
written with every save, with some, or between them, so each path has a history of its own.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from mendrun.checkpoints.hold import HoldStore
from mendrun.checkpoints.save import Part, Save, name_shape, shape
from mendrun.checkpoints.save_list import SaveList
from mendrun.checkpoints.verdict import State, Verdict

_MOST_VERSIONS = 256


@dataclass(eq=False)
class SideVersion:
    """What one side file held from one step on."""

    part: Part
    model: int
    step: int
    began: float
    is_named: bool = True  # as best.pt is; any other is known by the weights in it
    removed_at: float | None = None  # by the job

    def is_of(self, save: Save) -> bool:
        return (self.model, self.step) == (save.model, save.step) and self.began >= save.began

    def is_after(self, save: Save) -> bool:
        """The time tells apart the scripts of one command, which each count from step 0."""
        return self.began > save.began and (self.model, self.step) > (save.model, save.step)

    def was_removed_by(self, save: Save) -> bool:
        return self.removed_at is not None and self.removed_at <= save.began

    @property
    def can_come_back(self) -> bool:
        return bool(self.part.held) and self.part.is_steady


class SideFiles:
    """The versions that a resume may need, oldest first."""

    def __init__(self, store: HoldStore, saves: SaveList) -> None:
        self.versions: list[SideVersion] = []
        self._store = store
        self._saves = saves

    def parts_of(self, save: Save) -> list[Part]:
        return [each.part for each in self.versions if each.is_named and each.is_of(save)]

    def by_path(self) -> dict[Path, list[SideVersion]]:
        histories: dict[Path, list[SideVersion]] = {}
        for version in sorted(self.versions, key=lambda each: each.began):
            histories.setdefault(version.part.path, []).append(version)
        return histories

    def note(self, save: Save, parts: list[Part]) -> None:
        """Take in a save's named side files. They replace what an earlier look at it found."""
        found = {part.path: part for part in parts}
        for version in [each for each in self.versions if each.is_named and each.is_of(save)]:
            path = version.part.path
            if path in found and found[path].stamp == version.part.stamp:
                del found[path]
            elif path in found or path not in save.files:
                self.drop([version])
        self.versions += [SideVersion(p, save.model, save.step, save.began) for p in found.values()]

    def note_removal(self, path: str, time: float) -> None:
        for version in self.versions:
            is_inside = f"{version.part.path}{os.sep}".startswith(path + os.sep)
            if is_inside and version.removed_at is None:
                version.removed_at = time

    def unnamed(self) -> list[tuple[SideVersion, Part]]:
        """New versions for the weights that lie beside a whole state, each with its source."""
        if not any(save.has_optimizer for save in self._saves.own):
            return []
        known = {(each.part.path, each.part.stamp["."]) for each in self.versions}
        return [
            (SideVersion(replace(part, held=None), save.model, save.step, save.began, False), part)
            for save in self._saves.own
            for part in save.parts
            if save.files and not part.is_folder and (part.path, part.stamp["."]) not in known
            if self._is_side_weights(save, part)
        ]

    def _is_side_weights(self, save: Save, part: Part) -> bool:
        verdict = part.verdict
        if verdict is None or verdict.state is not State.SOUND or verdict.has_optimizer:
            return False
        is_the_model = save.has_optimizer and shape(part.path) == shape(save.main.path)
        return not is_the_model and self._holds_weights(verdict) and part.is_steady

    def _holds_weights(self, verdict: Verdict) -> bool:
        """A plain list of tensors does if it has the model's shapes, which predictions do not."""
        if not verdict.weights_guessed:
            return verdict.has_weights
        states = [
            part.verdict for save in self._saves.own[-8:] for part in save.parts if part.verdict
        ]
        shapes = {s.largest_shape for s in states if s.has_optimizer or not s.weights_guessed}
        return bool(verdict.largest_shape) and verdict.largest_shape in shapes

    def kinds(self) -> set[str]:
        """Return the side files' paths, without their numbers."""
        return {kind_of(each.part.path) for each in self.versions if not each.part.is_companion}

    def flaw_of(self, part: Part) -> Verdict | None:
        """Say why a side file cannot be used, if it cannot."""
        verdict = part.verdict
        if verdict and verdict.state is State.NONFINITE and self._holds_weights(verdict):
            reason = f"{part.path.name}: {verdict.reason}"
            return replace(verdict, reason=reason, weights_guessed=False)
        is_torn = verdict and verdict.state is State.BROKEN and not is_marker(part.path, part.size)
        return verdict if is_torn else None

    def flaw_in(self, save: Save) -> Verdict | None:
        """A torn file shows nothing, so it counts if its name or its earlier versions say so."""
        kinds = self.kinds()
        others = [
            part
            for part in save.parts
            if part is not save.main and part.verdict
            if part.verdict.state is State.NONFINITE or kind_of(part.path) in kinds
        ]
        return next(filter(None, map(self.flaw_of, (*self.parts_of(save), *others))), None)

    def keep_for(self, saves: Iterable[Save]) -> None:
        """Keep what each file held at each of these saves and holds now, and its last good one."""
        needed: set[SideVersion] = set()
        for history in self.by_path().values():
            good = [each for each in history if not self.flaw_of(each.part)]
            for save in saves:
                earlier = [each for each in good if not each.is_after(save)]
                needed.update(each for each in earlier[-1:] if not each.was_removed_by(save))
            if history[-1].removed_at is not None:
                continue
            if os.path.lexists(history[-1].part.path):
                is_read = [each for each in good if each.part.verdict or each.part.is_companion]
                needed.update(history[-1:], is_read[-1:])
            else:  # the user wants its room back
                needed.difference_update(history)
        self.drop([each for each in self.versions if each not in needed])
        self.drop(self.versions[:-_MOST_VERSIONS])

    def drop(self, versions: list[SideVersion]) -> None:
        """Forget these versions. Their files stay where they are."""
        for version in list(versions):
            self._store.release(version.part)
            self.versions.remove(version)


def kind_of(path: Path) -> str:
    return name_shape(str(path))


def is_marker(path: Path, size: int) -> bool:
    """Say whether it is empty on purpose, as best.pt.lock is."""
    return not size and path.suffix in (".lock", ".done", ".ok", ".complete", ".metadata")
