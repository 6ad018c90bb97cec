"""Follows a running job's saves: verifies each, and holds the last good one."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mendrun.checkpoints.collect import SaveCollector, Timeline
from mendrun.checkpoints.hold import CannotHold, HoldStore, has_room_for
from mendrun.checkpoints.keep import KeptFiles
from mendrun.checkpoints.last_writes import LastWrites
from mendrun.checkpoints.layout import Layout, part_at
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.outages import find_outage
from mendrun.checkpoints.pointers import pointers_to
from mendrun.checkpoints.rescue_store import RescueStore
from mendrun.checkpoints.save import Part, Save, merit, series, stamp_of_file
from mendrun.checkpoints.save_list import Origin, SaveList
from mendrun.checkpoints.side_files import SideFiles, SideVersion
from mendrun.checkpoints.trainings import Trainings
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.probe.protocol import FileEvent, TrailStep

_MOST_SAVES = 50  # remembered; older ones are of no use for a resume
_MOST_PAST_PATHS = 64
_MOST_WITH_TRAIL = 4
# While the verifier is behind, every save is held, up to these limits.
_MOST_WAITING = 32
_MOST_WAITING_BYTES = 2**30
_NOT_HELD = (
    "Checkpoints are not held, because {}: if the job rotates away or overwrites its last good"
    " checkpoint, mendrun cannot bring it back."
)


@dataclass
class StoredCheckpoints:
    """Holds what a rerun needs in order to go on with a run's saves."""

    saves: list[Save] = field(default_factory=list)
    ledger_offset: int = 0  # the saves account for the entries up to here
    timeline: Timeline = field(default_factory=Timeline)
    # The paths of the run's first saves, with their steps. None for a path that it used again.
    past_paths: dict[str, int | None] = field(default_factory=dict)
    rescues: list[Save] = field(default_factory=list)
    rescue_folders: list[Path] = field(default_factory=list)
    saving_callbacks: list[str] = field(default_factory=list)
    side_files: list[SideVersion] = field(default_factory=list)
    trainings: Trainings = field(default_factory=Trainings)
    refused_rescues: list[Save] = field(default_factory=list)


@dataclass
class Pending:
    """A save that is not yet known to be complete and verified."""

    save: Save
    writers: set[int] = field(default_factory=set)  # those that are still at it
    all_writers: set[int] = field(default_factory=set)
    is_cut_short: bool = False  # a writer died in the middle of it
    checks: dict[Part, Future[Verdict]] | None = None


class CheckpointManager:
    """Owns the list of one run's saves on this node, and makes every change to it."""

    def __init__(
        self,
        ledger: Ledger,
        layout: Layout,
        store: HoldStore,
        verifier: Verifier,
        warn: Callable[[str], None],
        holding: bool = True,
    ) -> None:
        self.ledger = ledger
        self.layout = layout
        self.store = store
        self.verifier = verifier
        store.folder_around = layout.folder_around
        self.saves = SaveList()
        self.pending: dict[Save, Pending] = {}
        self.past_paths: dict[str, int | None] = {}
        self.collector = SaveCollector(self.saves, self._grew)
        self.kept = KeptFiles(ledger, layout, store)
        self.rescues = RescueStore(self.saves)
        self.trainings = Trainings()
        self.awaited: Save | None = None  # the resume point, while earlier trainings run again
        self.inherited: list[Save] = []  # those of the node whose place this one has taken
        self.abandoned: list[Save] = []  # those from before a start from step 0
        self.sides = SideFiles(store, self.saves)
        self.last_writes = LastWrites()
        self.holding = holding
        self._warn = warn

    @property
    def state(self) -> StoredCheckpoints:
        own = self.saves.own
        return StoredCheckpoints(
            # The newest may have had its state taken, and be about to get its files.
            saves=[save for save in own if save.files or save.parts or save is own[-1]],
            ledger_offset=self.ledger.offset,
            timeline=self.collector.timeline,
            past_paths=self.past_paths,
            rescues=list(self.saves.rescues),
            rescue_folders=self.rescues.folders,
            saving_callbacks=self.rescues.callbacks,
            side_files=self.sides.versions,
            trainings=self.trainings,
            refused_rescues=list(self.saves.of(Origin.REFUSED_RESCUE)),
        )

    def outage(self) -> str:
        """Say which of the run's files the storage fails on now, if any."""
        newest = [part.path for save in self.saves.own[-1:] for part in save.parts[:1]]
        return find_outage([self.ledger.path, *newest])

    def expect_other_nodes(self) -> None:
        """They write into the same checkpoint folders, on this disk or on their own."""
        self.layout.has_other_nodes = True
        self.verifier.partial = True

    def continue_from(self, state: StoredCheckpoints) -> None:
        """Take an unfinished run up again. Its ledger may go further than its state does."""
        self.collector.begin_attempt(state.timeline)
        for entry in self.ledger.new_entries(until=state.ledger_offset):
            if isinstance(entry, FileEvent):
                self.kept.see(entry)
                if 0 < state.timeline.first_step_at <= entry.time:
                    self.collector.see(entry)  # a save may have begun; no snapshot, so none is made
        self.saves.replace(Origin.JOB, state.saves)
        self.saves.replace(Origin.RESCUE, state.rescues)
        self.saves.replace(Origin.REFUSED_RESCUE, state.refused_rescues)
        self.past_paths = state.past_paths
        self.rescues.folders[:] = state.rescue_folders
        self.rescues.callbacks[:] = state.saving_callbacks
        self.trainings = state.trainings
        self._take_up_side_files(state.side_files)
        for save in self.saves.own:
            self._seal(save, [p for p in save.parts if not self.ledger.was_removed_by_job(p.path)])
            is_read = save.finished or any(part.verdict for part in save.parts)
            if not is_read and (save.files or not save.parts):
                self._take_up(save)
        self.read_ledger()
        for save in self.pending:
            save.finished |= not save.in_background and self.collector.has_trained_past(save)

    def _take_up_side_files(self, versions: list[SideVersion]) -> None:
        self.sides.versions[:] = versions
        for part in self._all_parts():
            self.store.count_links(part)
        for path, (*_, newest) in self.sides.by_path().items():
            is_rewritten = any(s.began > newest.began and path in s.files for s in self.saves.own)
            if newest.removed_at is None and not is_rewritten:
                self.ledger.seal(path, newest.part.stamp["."])

    def _all_parts(self) -> list[Part]:
        own = [part for save in self.saves.own for part in save.parts]
        return own + [version.part for version in self.sides.versions]

    def _take_up(self, save: Save) -> None:
        """It was not yet verified when mendrun was killed, and may have grown since."""
        self.collector.adopt(save)
        if save.parts and not save.in_background:
            self.pending[save] = Pending(save, checks=self._verify_parts(save))
        elif save.files:
            self.pending[save] = Pending(save, is_cut_short=True)

    def begin_attempt(self, timeline: Timeline) -> None:
        self.read_ledger()
        self.ledger.reads.clear()
        self.last_writes = LastWrites()
        self.verifier.hurry(False)
        self.forget([save for save in self.saves.own if not (save.parts or save in self.pending)])
        self.collector.begin_attempt(timeline)
        self.trainings.begin_attempt()

    def read_ledger(self) -> None:
        for entry in self.ledger.new_entries():
            if isinstance(entry, TrailStep):
                saves = [
                    *self.saves.own[-_MOST_WITH_TRAIL:],
                    *self.saves.rescues,
                    *self.saves.of(Origin.REFUSED_RESCUE),
                ]
                saves += [save for save in self.saves.own if any(part.held for part in save.parts)]
                self.trainings.see(entry, self.collector.timeline, {save.step for save in saves})
                continue
            self.collector.see(entry)
            if isinstance(entry, FileEvent):
                self.kept.see(entry)
                self.last_writes.see(entry)
                if entry.pid and entry.action in ("remove", "rename"):
                    self.sides.note_removal(entry.path, self.collector.date_of(entry))

    def _grew(self, save: Save, writer: int | None) -> None:
        pending = self.reopen(save)
        save.parts = []  # or a rerun would take them for all of it
        if writer is not None:
            pending.writers.add(writer)
            pending.all_writers.add(writer)

    def reopen(self, save: Save) -> Pending:
        """Mark a save as one whose files have to be looked at again."""
        pending = self.pending.setdefault(save, Pending(save))
        for check in (pending.checks or {}).values():
            check.cancel()
        pending.checks = None
        self.release(save)
        return pending

    def finished_writing(self, writer: int, died: bool = False) -> None:
        """Hold what is complete now, since the job may be about to rotate or overwrite it."""
        self.read_ledger()
        for pending in self.pending.values():
            pending.is_cut_short |= died and writer in pending.writers
            pending.writers.discard(writer)
        self._check_complete()

    @property
    def is_saving(self) -> bool:
        return any(pending.writers for pending in self.pending.values())

    def _check_complete(self) -> None:
        for pending in self.pending.values():
            if pending.checks is None and not pending.writers:
                self.check(pending)

    def check(self, pending: Pending) -> dict[Part, Future[Verdict]]:
        save = pending.save
        if save.files:
            save.parts = self._parts_now(save)
            self.sides.note(save, self._side_parts_now(save))
        save.writers = max(save.writers, len(pending.all_writers))
        # A file that another process is still writing must keep its inode, so it is not linked.
        if not save.in_background:
            self._seal(save, self.parts_with_sides(save))
            self.hold(save)
        self._note_pointers(save)
        pending.checks = self._verify_parts(save)
        return pending.checks

    def _verify_parts(self, save: Save) -> dict[Part, Future[Verdict]]:
        parts = self.parts_with_sides(save)
        return {part: self.verify(part) for part in parts if not part.is_companion}

    def parts_with_sides(self, save: Save) -> list[Part]:
        return [*save.parts, *self.sides.parts_of(save)]

    def _side_parts_now(self, save: Save) -> list[Part]:
        rewritten = self._written_after(save)
        parts = self.layout.side_parts_of(save, self.collector.tensors.get(save, set()))
        return [part for part in parts if part.path not in rewritten]

    def judge_side_files(self, save: Save) -> None:
        """Its parts have been read, which also shows the side files that have other names."""
        for version, source in self.sides.unnamed():
            self.sides.versions.append(version)
            with suppress(CannotHold):
                if source.held:
                    self.store.hold(version.part, source=source.held)
        save.side_flaw = self.sides.flaw_in(save) or (
            None if save.in_background else save.side_flaw
        )

    def _note_pointers(self, save: Save) -> None:
        rewritten = self._written_after(save)
        files = [file for file in save.files if save.parts and file not in rewritten]
        found = pointers_to(save, files, self.saves.own[-4:])
        save.pointers |= found
        for pointer in (Path(path) for path, text in found.items() if text):
            if not pointer.is_symlink() and (stamp := stamp_of_file(pointer)):
                self.ledger.seal(pointer, stamp)

    def _written_after(self, save: Save) -> set[Path]:
        return {
            file
            for later in self.saves.own[self.saves.own.index(save) + 1 :]
            for file in later.files
        }

    def _parts_now(self, save: Save) -> list[Part]:
        """List a save's parts, unless a later save has written over its tensors."""
        if not self._written_after(save).isdisjoint(self.collector.tensors.get(save, ())):
            return []
        return self.layout.parts_of(save, self.collector.tensors.get(save, set()))

    def verify(self, part: Part, is_urgent: bool = False) -> Future[Verdict]:
        only = part.stamp if part.is_folder else None
        return self.verifier.submit(part.held or part.path, only, part.unread, is_urgent)

    def _seal(self, save: Save, parts: list[Part]) -> None:
        rewritten = self._written_after(save)
        for part in parts if save.ours else ():
            for name, stamp in part.stamp.items():
                if name not in part.unseen and part.path / name not in rewritten:
                    self.ledger.seal(part.path / name, stamp)

    def advance(self, is_past: Callable[[Save], bool], trouble_since: int | None) -> list[Save]:
        """Move saves along. `is_past` says whether the loss after a save is known on every rank.

        Returns the newly verified ones.
        """
        self.read_ledger()
        self._check_complete()
        settled = []
        for save, pending in list(self.pending.items()):
            save.finished |= not (pending.writers or save.in_background) and is_past(save)
            is_read = pending.checks is not None and all(c.done() for c in pending.checks.values())
            if is_read and is_past(save):
                settled.append(self.take_verdicts(pending))
        self._thin_out()
        if settled:
            self._tidy(trouble_since)
        # One that is written in the background may only be unfinished.
        return [s for s in settled if s.holds_state and (s.is_sound or not s.in_background)]

    def take_verdicts(self, pending: Pending) -> Save:
        save = self.pending.pop(pending.save).save
        for part, check in (pending.checks or {}).items():
            # What changed under the reader has to be read again before it is trusted or blamed.
            part.verdict = check.result() if part.is_steady else None
        self.judge_side_files(save)
        if not save.parts:
            is_whole = all(part.is_state for part in self.sides.parts_of(save) if part.verdict)
            if save.in_background and is_whole and not save.side_flaw:
                self.hold(save)
            return save
        known = {series(other.main.path) for other in self.saves.own[-8:] if other.is_sound}
        save.took_state |= series(save.main.path) in known
        if save.in_background and save.is_sound:
            save.finished = True
            self._seal(save, self.parts_with_sides(save))
            self.hold(save)
        if save.is_sound and save.ours:
            self._note_path(save)
        return save

    def _note_path(self, save: Save) -> None:
        path = str(save.main.path)
        if path in self.past_paths and self.past_paths[path] != save.step:
            self.past_paths[path] = None
        elif len(self.past_paths) < _MOST_PAST_PATHS:
            self.past_paths[path] = save.step

    def recheck(self) -> None:
        """A save from another thread or process may still have been growing when it was read."""
        for save in self.saves.own[-2:]:
            is_known = save.is_sound or (save.parts and save.verdict.state is State.NONFINITE)
            if save.in_background and save not in self.pending and not is_known:
                now = [*self._parts_now(save), *self._side_parts_now(save)]
                if [part.stamp for part in now] != [p.stamp for p in self.parts_with_sides(save)]:
                    self.reopen(save)

    def _thin_out(self) -> None:
        """If the job saves faster than the verifier reads, skip saves rather than fill the disk."""
        checked = [(pending, pending.checks or {}) for pending in self.pending.values()]
        reading = [p for p, checks in checked if not all(c.done() for c in checks.values())]
        size = sum(part.size for pending in reading for part in pending.save.parts)
        for pending in reading[1:-1] if size > _MOST_WAITING_BYTES else reading[1:-_MOST_WAITING]:
            self.reopen(pending.save)
            del self.pending[pending.save]
            pending.save.finished = True

    def hold(self, save: Save) -> None:
        try:
            sides = [part for part in self.sides.parts_of(save) if part.in_place]
            for part in (*save.parts, *sides) if self.holding else ():
                if not part.held:
                    self.store.hold(part)
        except CannotHold as reason:
            self._warn(_NOT_HELD.format(reason))
            self.release_all()

    def make_room(self) -> None:
        """Holding must never take the room that the job needs for its next save."""
        held = [part for part in self._all_parts() if part.held]
        if held and not has_room_for(max(held, key=lambda part: part.size)):
            self._warn(_NOT_HELD.format("the disk is nearly full"))
            for save in self.saves.own:
                if save in self.pending and any(part.held for part in self.parts_with_sides(save)):
                    self.reopen(save)
            self.release_all()
            for _ in self.kept.take_changed():
                pass

    def release(self, save: Save) -> None:
        for part in save.parts:
            self.store.release(part)

    def release_all(self) -> None:
        for part in self._all_parts():
            self.store.release(part)

    def forget(self, saves: Iterable[Save]) -> None:
        """Take saves of the job's own off the list. Their files stay where they are."""
        for save in list(saves):
            self.reopen(save)
            del self.pending[save]
            self.collector.forget(save)
            self.saves.remove(save)

    def refuse(self, file: Path, why: str) -> None:
        """Keep the save with this file from being chosen again."""
        if save := self.save_at(file):
            save.refused = why

    def refuse_abandoned(self, model: int, why: str) -> None:
        """List a training's abandoned saves again, so that they are set aside."""
        saves = [save for save in self.abandoned if save.model == model and save.main.in_place]
        for save in saves:
            save.refused = why
        self.add_oldest(saves)
        self.abandoned = []

    def keep_saves(self) -> None:
        """The job is about to write over its earlier saves."""
        own = [save for save in self.saves.own if save.ours and save.files and save.holds_state]
        self.kept.keep(part for save in own for part in save.parts)

    def start_over(self) -> None:
        """Training begins again at step 0."""
        self.keep_saves()
        self.abandoned += [save for save in self.saves.own if save.ours and save.parts]
        self.forget(self.saves.own)
        self.rescues.clear()

    def started_from(self, save: Save) -> None:
        """Add the checkpoint that the job has resumed from by itself, which is a candidate too."""
        self.add_oldest([save])
        self.reopen(save)

    def add_oldest(self, saves: Iterable[Save]) -> None:
        self.saves.replace(Origin.JOB, [*saves, *self.saves.own])

    def add_newest(self, save: Save) -> None:
        """Make a save the job's newest: one whose write was not seen, or one that is put back."""
        self.saves.add(save)

    def add_by_step(self, save: Save) -> None:
        saves = sorted([*self.saves.own, save], key=lambda each: (each.model, each.step))
        self.saves.replace(Origin.JOB, saves)

    def add_borrowed(self, save: Save) -> None:
        """Make another node's save this node's resume point too, once it has been put in place."""
        self.forget([s for s in self.saves.own if (s.model, s.step) >= (save.model, save.step)])
        self.saves.add(save)
        for part in save.parts:
            part.stamp = part_at(part.path).stamp
        for same in self.inherited:  # it knows the weights of this node's ranks
            if same.main.path == save.main.path and same.main.in_place:
                save.fingerprints = save.fingerprints | same.fingerprints

    def usable(self, before: int | None = None) -> list[Save]:
        """List the sound saves, oldest first. Weights alone count if there is nothing fuller."""
        sound = [save for save in self.saves.own if save not in self.pending and save.is_sound]
        sound = [s for s in sound if before is None or s.step < before or s.resumed_well]
        named = [save for save in sound if save.main.is_named_state]
        return [save for save in sound if save.has_optimizer] or named or sound

    def newest_good(self, before: int | None = None) -> Save | None:
        """Return the best of the job's own saves and the rescues."""
        rescues = [s for s in self.saves.rescues if before is None or s.step < before]
        sound = [*self.usable(before)[-1:], *(save for save in rescues if save.is_sound)]
        return max(sound, key=merit, default=None)

    def _tidy(self, trouble_since: int | None) -> None:
        """Hold the newest good save, and the newest from before the loss went wrong."""
        needed = {*self.usable()[-1:], *self.usable(trouble_since)[-1:], *self.pending}
        needed.update(filter(None, [self.awaited]))
        self.sides.keep_for([*needed, *self.saves.rescues])
        for age, save in enumerate(self.saves.own[::-1]):
            if save in needed or not (save.parts or age > 2):
                continue
            self.release(save)
            is_growing = save.in_background and age <= 2
            is_recent = age < _MOST_SAVES or save.is_bad
            exists = save.holds_state and any(part.path.exists() for part in save.parts)
            if not (is_growing or (exists and is_recent)):
                self.forget([save])

    def owns(self, file: Path) -> bool:
        """Say whether a file is the job's, as is the rest of a save that it died removing."""
        if not self.ledger.was_removed_by_job(file):
            return self.ledger.owns(file)
        parts = [part for save in self.saves.own if save.ours for part in save.parts]
        names = ((part, os.path.relpath(file, part.path)) for part in parts)
        stamps = [part.stamp[n] for part, n in names if n in part.stamp and n not in part.unseen]
        return stamp_of_file(file) in stamps

    def save_at(self, file: Path) -> Save | None:
        return next((save for save in reversed(self.saves.candidates) if save.contains(file)), None)

    def close(self) -> None:
        self.verifier.close()
