"""Sorts the ledger's entries into saves: which files belong together, and to which step."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mendrun.checkpoints.save import Save, name_shape, shape
from mendrun.checkpoints.save_list import SaveList
from mendrun.probe.protocol import FileEvent, Snapshot, has_tensor_suffix

# A process that writes more files between two steps is writing a data set.
_MOST_ALIKE = 512
_MOST_FILES = 4096
_MOST_FINGERPRINTS = 16  # of one rank
_IN_A_SAVE = ("tensors", "write", "copy", "symlink")


@dataclass
class Timeline:
    """How the attempt's own counts relate to the run's."""

    bases: dict[int, int] = field(default_factory=dict)  # the step that each model resumed at
    work: float = 0.0  # the seconds of training that the attempt began with
    first_step_at: float = 0.0
    helpers: list[int] = field(default_factory=list)  # processes whose saves are not the job's

    def work_at(self, moment: float) -> float:
        return self.work + (max(0.0, moment - self.first_step_at) if self.first_step_at else 0.0)


@dataclass
class _Batch:
    """What one process has written since its last update."""

    updates: int
    began: float
    files: dict[str, None] = field(default_factory=dict)
    tensors: set[str] = field(default_factory=set)
    shapes: Counter[str] = field(default_factory=Counter)
    save: Save | None = None
    # Once its next step is under way, its writes are no part of a save unless tensors follow them.
    later: list[FileEvent] | None = None


class SaveCollector:
    """Appends to the manager's list of saves, and calls back whenever one gains a file."""

    def __init__(self, saves: SaveList, grew: Callable[[Save, int | None], None]) -> None:
        self._saves = saves
        self._grew = grew
        self.timeline = Timeline()
        self.position: tuple[int, int] = (0, 0)  # the main model, and its step
        self.trainers: set[int] = set()
        self.tensors: dict[Save, set[Path]] = {}  # for the saves of this attempt
        self._writers: dict[Save, dict[int, int]] = {}  # each process, with its count of updates
        self._first_names: dict[Save, set[Path]] = {}  # of what was written in the background
        self._batches: dict[int, _Batch] = {}
        self._adopted: dict[int, Save] = {}  # by their counts of updates

    def begin_attempt(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.position = (0, 0)
        self.trainers = set()
        self.tensors = {}
        self._writers = {}
        self._batches = {}
        self._adopted = {}
        self._first_names = {}

    def adopt(self, save: Save) -> None:
        """Take up a save that was still being written when mendrun was killed."""
        for batch in self._batches.values():
            if batch.updates == save.updates and not save.parts:
                save.files = list(dict.fromkeys([*save.files, *map(Path, batch.files)]))
            batch.save = save if batch.updates == save.updates else batch.save
        self.tensors[save] = {file for file in save.files if has_tensor_suffix(file.name)}
        self._writers[save] = {}
        self._adopted[save.updates] = save

    def has_trained_past(self, save: Save) -> bool:
        """Say whether the ledger shows a write from after a later update than the save's."""
        return any(batch.updates > save.updates for batch in self._batches.values())

    def date_of(self, event: FileEvent) -> float:
        """What a process does at the step of a save, such as a rotation, belongs to that save."""
        batch = self._batches.get(event.pid)
        save = batch.save if batch and batch.updates == event.updates else None
        return save.began if save else event.time

    def forget(self, save: Save) -> None:
        self._adopted = {key: each for key, each in self._adopted.items() if each is not save}
        self.tensors.pop(save, None)
        self._writers.pop(save, None)
        self._first_names.pop(save, None)
        for batch in self._batches.values():
            batch.save = None if batch.save is save else batch.save

    def see(self, entry: FileEvent | Snapshot) -> None:
        if entry.pid in self.timeline.helpers:
            return
        if isinstance(entry, Snapshot):
            self._see_snapshot(entry)
        elif entry.action == "rename":
            self._follow_rename(entry)
        elif entry.background or not entry.updates:
            self._see_background(entry)
        elif entry.action == "trains":
            self._batch_of(entry).later = []
        elif entry.action in _IN_A_SAVE:
            self._see_write(entry)
        elif entry.action in ("mkdir", "folder"):
            self._batch_of(entry)

    def _batch_of(self, entry: FileEvent | Snapshot) -> _Batch:
        batch = self._batches.get(entry.pid)
        if batch is None or batch.updates != entry.updates:
            batch = self._batches[entry.pid] = _Batch(entry.updates, entry.time)
            batch.save = self._adopted.get(entry.updates)
        return batch

    def _see_snapshot(self, snapshot: Snapshot) -> None:
        batch = self._batch_of(snapshot)
        if batch.save is None or batch.save.model != snapshot.model:
            earlier = [] if batch.save else list(batch.files)
            batch.save = self._save_for(snapshot, batch.began)
            for path in earlier:
                self._add(batch.save, path, path in batch.tensors, snapshot.pid)
        save = batch.save
        save.took_state |= snapshot.took_state
        save.counters = save.counters or dict(snapshot.counters)
        save.loop_start = snapshot.loop_start or save.loop_start
        known = save.fingerprints.setdefault(snapshot.rank, [])
        new = {
            fingerprint.checksum: fingerprint for fingerprint in (*known, *snapshot.fingerprints)
        }
        known[:] = list(new.values())[-_MOST_FINGERPRINTS:]

    def _save_for(self, snapshot: Snapshot, began: float) -> Save:
        """Ranks that save the same model at the same step make one save."""
        step = self.timeline.bases.get(snapshot.model, 0) + snapshot.step
        for save in reversed(self._saves.own[-8:]):
            writers = self._writers.get(save)
            is_same = (save.model, save.step) == (snapshot.model, step) and writers is not None
            if is_same and (writers or {}).get(snapshot.pid, snapshot.updates) == snapshot.updates:
                break
        else:
            save = self._new_save(snapshot.model, step, began, snapshot.updates)
        self._writers[save][snapshot.pid] = snapshot.updates
        save.began = min(save.began, began)
        return save

    def _new_save(self, model: int, step: int, began: float, updates: int) -> Save:
        save = Save(step, began=began, model=model, updates=updates, took_state=False)
        save.work = self.timeline.work_at(began)
        # A state that was taken but never written, such as a copy in memory, is no save.
        for unwritten in [each for each in self._saves.own[:-2] if each in self.tensors]:
            if not self.tensors[unwritten]:
                self._saves.remove(unwritten)
                self.forget(unwritten)
        self._saves.add(save)
        self.tensors[save] = set()
        self._writers[save] = {}
        return save

    def _see_write(self, event: FileEvent) -> None:
        batch = self._batch_of(event)
        if batch.later is not None and event.action != "tensors":
            if len(batch.later) < _MOST_ALIKE:
                batch.later.append(event)
            return
        later, batch.later = batch.later or [], None
        for each in later:
            self._see_write(each)
        path = event.path
        if path not in batch.files:
            if len(batch.files) >= _MOST_FILES:
                return
            name = name_shape(path.rpartition("/")[2])
            batch.shapes[name] += 1
            if batch.shapes[name] > _MOST_ALIKE:
                return
        batch.files[path] = None
        is_tensors = event.action == "tensors" or (
            event.action == "copy" and has_tensor_suffix(path)
        )
        if is_tensors:
            batch.tensors.add(path)
        if batch.save:
            self._add(batch.save, path, is_tensors, event.pid)

    def _add(self, save: Save, path: str, is_tensors: bool, writer: int | None) -> None:
        file = Path(path)
        if len(save.files) < 2 * _MOST_FILES and file not in save.files[-_MOST_ALIKE:]:
            save.files.append(file)
        if is_tensors:
            self.tensors[save].add(file)
        if self.tensors[save]:
            self._grew(save, writer)

    def _see_background(self, event: FileEvent) -> None:
        """Another thread or process writes a state that a training process took earlier."""
        if event.action not in ("tensors", "write"):
            return
        file = Path(event.path)
        own = [save for save in self._saves.own[-4:] if save in self.tensors]
        is_tensors = event.action == "tensors"
        unwritten = [save for save in own if not self.tensors[save] and save.took_state]
        unwritten = [save for save in unwritten if save is own[-1] or not self.tensors[own[-1]]]
        growing = [save for save in own if save.in_background and self.tensors[save]]
        beside = [s for s in growing[-1:] if any(f.parent == file.parent for f in s.files[-64:])]
        is_next = beside and self._begins_next_save(file, beside[0], bool(unwritten))
        save = beside[0] if beside and not (unwritten and is_next) else None
        if is_tensors and unwritten and (save is None or is_next):
            save = self._claim(unwritten)
        elif is_tensors and event.pid in self.trainers and (save is None or is_next):
            is_now = save is not None and save.step == self.position[1]
            save = save if is_now else self._new_save(*self.position, event.time, event.updates)
        if save is not None and len(save.files) < _MOST_FILES:
            save.in_background = True
            self._first_names.setdefault(save, set()).add(file)
            self._add(save, event.path, is_tensors, None)

    def _begins_next_save(self, file: Path, last: Save, has_newer_state: bool) -> bool:
        """The last one has such a file already, or its files have had their final names."""
        first_names = self._first_names.get(last, set())
        was_renamed = not first_names.issuperset(last.files)
        is_repeat = shape(file) in map(shape, (*last.files, *first_names))
        return is_repeat or (was_renamed and has_newer_state)

    def _claim(self, unwritten: list[Save]) -> Save:
        """The writer may be behind, so the state of an earlier step also proves a resume."""
        *earlier, save = unwritten
        for other in earlier:
            for rank, fingerprints in other.fingerprints.items():
                save.fingerprints.setdefault(rank, [])[:0] = fingerprints
        return save

    def _follow_rename(self, event: FileEvent) -> None:
        """A save is often written under one name, and then given its own."""
        source = Path(event.path)
        target = Path(event.other)

        def renamed(file: Path) -> Path:
            return target / file.relative_to(source) if file.is_relative_to(source) else file

        batch = self._batches.get(event.pid)
        is_current = batch is not None and batch.updates == event.updates and not event.background
        if batch and is_current:
            inside = [path for path in batch.files if (path + "/").startswith(event.path + "/")]
            for path in inside if len(batch.files) < _MOST_ALIKE else ():
                del batch.files[path]
                batch.files[str(renamed(Path(path)))] = None
        for save in [each for each in self._saves.own[-2:] if each in self.tensors]:
            # A later rename is the job's rotation of its old saves.
            is_its_own = save.updates == event.updates or (save.in_background and not is_current)
            if is_its_own and len(save.files) < _MOST_FILES:
                files = list(dict.fromkeys(map(renamed, save.files)))
                if files != save.files:
                    save.files = files
                    self.tensors[save] = set(map(renamed, self.tensors[save]))
                    if self.tensors[save]:
                        self._grew(save, event.pid if batch and batch.save is save else None)
