"""Reads the files that a finished job has left, for the verdict on the run."""

from pathlib import Path

from mendrun.checkpoints.choose import Wait, close_saves, read_unread
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Save
from mendrun.checkpoints.verifying.last_check import unusable_files
from mendrun.record.journal import Journal
from mendrun.recovery.verified import FinalFiles
from mendrun.supervisor.outcome.resume_point import reopen_grown


class FinalCheck:
    """Reads only the newest saves, since the user is waiting for the exit."""

    def __init__(self, checkpoints: CheckpointManager, wait: Wait, journal: Journal) -> None:
        self._checkpoints = checkpoints
        self._wait = wait
        self._journal = journal
        self._newest: set[Save] = set()
        self._closed: list[Save] = []

    def read_own_share(self, has_other_nodes: bool) -> None:
        """Verify what this node wrote. Every node has exited, so it is as whole as it will get."""
        checkpoints = self._checkpoints
        if has_other_nodes:
            reopen_grown(checkpoints)
        written = [s for s in checkpoints.saves.own if s.parts or s in checkpoints.pending]
        with_state = [save for save in written if save.took_state or save.holds_state]
        self._newest = {*written[-1:], *with_state[-1:]}
        checkpoints.forget([save for save in checkpoints.pending if save not in self._newest])
        self._closed = close_saves(checkpoints, self._wait)

    def read_the_rest(self) -> FinalFiles:
        """Verify what no node has, once the nodes have told each other what they read."""
        checkpoints = self._checkpoints
        for save in [save for save in checkpoints.saves.own if save in self._newest]:
            read_unread(checkpoints, save, self._wait)
        for save in self._closed:
            self._journal.event(
                "checkpoint",
                path=save.main.path,
                step=save.step,
                state=save.verdict.state.value,
                reason=save.verdict.reason,
            )
        written = [save for save in checkpoints.saves.own if save.files and save.holds_state]
        # A search by another program, such as `find`, is not kept from mendrun's copies.
        loaded = (Path(read.path) for read in checkpoints.ledger.reads)
        return FinalFiles(
            last_save=written[-1] if written else None,
            unusable=unusable_files(checkpoints, self._wait),
            loaded_copy=next(filter(checkpoints.store.contains, loaded), None),
        )
