"""Copies a run's newest rescue to `rescue.dir`, in the background while the job trains."""

import json
import os
import secrets
import time
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mendrun.checkpoints.manager import CheckpointManager, StoredCheckpoints
from mendrun.checkpoints.save import Save, merit
from mendrun.record.journal import Journal
from mendrun.recovery.types import Stop
from mendrun.supervisor.nodes import Nodes
from mendrun.supervisor.remote.manifest import SAVE_FILES, STATE_FILES, Manifest, run_name
from mendrun.supervisor.remote.store import RemoteStore, StoreError
from mendrun.supervisor.state_file import StateFile, state_text
from mendrun.text import display_path

_RETRY_SECONDS = 60.0
_NAMED_SAVES = 3


@dataclass
class _Upload:
    """One rescue, on its way to the store or there."""

    save: Save
    run: str
    folder: str = field(default_factory=lambda: f"files-{secrets.token_hex(4)}")
    request: Future[Any] | None = None  # for its files, and then for each manifest
    checksums: dict[str, int] | None = None  # once the files are there
    described: object = None  # what its last manifest was written for
    is_whole: bool = False
    problem: str = ""
    failed_at: float = 0.0


class RescueUploads:
    """Does nothing without a store, or on a node that does not lead."""

    def __init__(
        self,
        store: RemoteStore | None,
        timeout: float,
        *,
        journal: Journal,
        checkpoints: CheckpointManager,
        state_file: StateFile,
        nodes: Nodes,
    ) -> None:
        self.store = store
        self._timeout = timeout
        self._journal = journal
        self._checkpoints = checkpoints
        self._state_file = state_file
        self._nodes = nodes
        self._upload: _Upload | None = None

    @property
    def _is_on(self) -> bool:
        return self.store is not None and self._nodes.cluster.leads

    def note_download(self, tracked: StoredCheckpoints) -> None:
        self._upload = _Upload(tracked.rescues[0], run_name(tracked.trainings), is_whole=True)

    def outcome(self, save: Save | None) -> tuple[str, bool] | None:
        """Say what has come of that rescue's copy, and whether it is good. None until it ends."""
        upload = self._upload
        if not (self.store and self._is_on and save and save in self._checkpoints.saves.rescues):
            return "", True
        if upload is None or upload.save is not save or not (upload.is_whole or upload.problem):
            return None
        if upload.is_whole:
            return f" It is copied to {self.store.name}.", True
        return f" It could not be copied to {self.store.name}: {upload.problem}.", False

    def poll(self, trouble_since: int | None) -> None:
        if self._is_on:
            self._drop_if_undone()
            self._advance(self._newest(trouble_since), is_resumable=True)

    def finish(self, stop: Stop) -> Stop:
        """Wait until the store has what the run has left, and say where that is."""
        if not (self.store and self._is_on):
            return stop
        if stop.outcome == "succeeded":
            return self._remove_run(self.store, stop)
        end = time.monotonic() + self._timeout
        save = self._newest(None)
        if self._upload and self._upload.problem and not self._upload.is_whole:
            self._upload = None  # it gets one more try
        while request := self._advance(save, stop.is_resumable):
            try:
                self.store.wait(request, max(1, round(end - time.monotonic())), is_last=True)
            except StoreError as error:
                if not request.done():
                    self._fail(str(error))
                    break
        if not (self._upload and self._upload.is_whole):
            return stop
        text = f"Step {self._upload.save.step} is in {self.store.name}, for any other machine."
        return replace(stop, explanation=f"{stop.explanation}\n{text}")

    def _remove_run(self, store: RemoteStore, stop: Stop) -> Stop:
        try:
            request = store.start("remove", run=run_name(self._checkpoints.trainings))
            store.wait(request, self._timeout, is_last=True)
        except StoreError as error:
            self._journal.warn(f"The finished run's rescue is still in {store.name}: {error}.")
        return stop

    def _newest(self, trouble_since: int | None) -> Save | None:
        saves = [
            save
            for save in self._checkpoints.saves.candidates
            if save.rescue and not (save.is_in_memory or save.rescue.is_node_share or save.refused)
            if save.is_sound and (trouble_since is None or save.step < trouble_since)
        ]
        return max(saves, key=merit, default=None)

    def _drop_if_undone(self) -> None:
        """The job has gone back to before the stored rescue, which must not be resumed from."""
        upload = self._upload
        first_step = self._journal.attempt.first_step
        is_earlier = upload and upload.save.began < self._journal.attempt.started
        is_same_run = upload and upload.run == run_name(self._checkpoints.trainings)
        if self.store and upload and is_earlier and is_same_run and first_step:
            is_gone = upload.save not in self._checkpoints.saves.candidates
            if is_gone and first_step <= upload.save.step:
                self.store.start("remove", run=upload.run)
                self._upload = None

    def _advance(self, save: Save | None, is_resumable: bool) -> Future[Any] | None:
        """Take the next step, and return the request that is under way."""
        upload = self._upload
        if upload and upload.request:
            if not upload.request.done():
                return upload.request
            self._take_answer(upload, upload.request)
        if upload and upload.checksums is not None and not upload.problem:
            # The steps that prove a resume are recorded after the save, so its manifest follows.
            trail = self._checkpoints.trainings.trail_length(upload.save)
            if upload.described != (trail, is_resumable):
                upload.described = (trail, is_resumable)
                upload.request = self._commit(upload, is_resumable)
                return upload.request
        may_retry = upload and upload.problem and not upload.is_whole
        is_due = upload and may_retry and time.monotonic() > upload.failed_at + _RETRY_SECONDS
        if save is None or (upload and upload.save is save and not is_due):
            return None
        self._upload = upload = _Upload(save, run_name(self._checkpoints.trainings))
        upload.request = self._put(upload)
        return upload.request

    def _take_answer(self, upload: _Upload, request: Future[Any]) -> None:
        upload.request = None
        try:
            answer = request.result()
        except StoreError as error:
            return self._fail(str(error))
        if upload.checksums is None:
            upload.checksums = answer
        elif not upload.is_whole:
            upload.is_whole = True
            self._journal.event("uploaded", step=upload.save.step)
        return None

    def _fail(self, problem: str) -> None:
        assert self._upload and self.store
        self._upload.problem = self._journal.redactor.text(problem)
        self._upload.failed_at = time.monotonic()
        if self._upload.save in self._checkpoints.saves.candidates:
            self._journal.warn(f"A rescue could not be copied to {self.store.name}: {problem}.")

    def _put(self, upload: _Upload) -> Future[Any]:
        assert self.store
        save = upload.save
        part = save.main
        files = [part.path / name for name in part.stamp]
        sources = {f"{SAVE_FILES}/{file.relative_to(part.path.parent)}": file for file in files}
        states = self._journal.folder.kept_states(self._checkpoints.trainings.seed)
        for file in states.glob(f"extra-*/{save.step}/*"):
            sources[f"{STATE_FILES}/{file.relative_to(states)}"] = file
        paths = {name: str(file) for name, file in sources.items()}
        return self.store.start("put", folder=f"{upload.run}/{upload.folder}", sources=paths)

    def _commit(self, upload: _Upload, is_resumable: bool) -> Future[Any]:
        assert self.store and self._state_file.job and upload.checksums is not None
        checkpoints = self._checkpoints
        tracked = StoredCheckpoints(
            rescues=[upload.save],
            saving_callbacks=checkpoints.rescues.callbacks,
            trainings=checkpoints.trainings,
        )
        own = [save for save in checkpoints.saves.own if save.parts and not save.rescue]
        paths = dict.fromkeys(display_path(save.main.path) for save in own if save.main.in_place)
        manifest = Manifest(
            format=1,
            run=upload.run,
            folder=upload.folder,
            checksums=upload.checksums,
            time=time.time(),
            working_folder=os.getcwd(),
            is_resumable=is_resumable,
            summary=self._journal.redacted(asdict(self._journal.summary)),
            state=json.loads(state_text(self._state_file.job, self._state_file.state, tracked)),
            left_behind=tuple(paths)[-_NAMED_SAVES:],
        )
        return self.store.start(
            "commit", run=upload.run, folder=upload.folder, manifest=vars(manifest)
        )

    def close(self) -> None:
        if self.store:
            self.store.close()
