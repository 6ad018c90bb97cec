"""Does the work that the rules of a rescue ask for: commands, signals, folders and the record."""

import json
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mendrun.checkpoints.hold import shared_folder
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.rescue_store import existing_folder, rescue_part
from mendrun.checkpoints.save import RescueDetails, Save, stamp_of
from mendrun.checkpoints.space import free_bytes
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.monitor.actions import Alarm
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.workers import Worker
from mendrun.probe import protocol
from mendrun.probe.protocol import Message, RescueCommand, Rescued
from mendrun.process.launched_job import LaunchedJob
from mendrun.record.journal import Journal
from mendrun.rescue.choice import is_progress
from mendrun.rescue.messages import RescueOrder, RescueReport
from mendrun.rescue.work import Written
from mendrun.supervisor.attempt.dispatch import Dispatcher
from mendrun.supervisor.attempt.rank_copies import RankCopies
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.attempt.timed_saves import has_spare_memory
from mendrun.supervisor.nodes import Nodes


class AttemptRescueWork:
    """Implements `RescueWork` for a running attempt."""

    def __init__(
        self,
        launched: LaunchedJob,
        monitor: Monitor,
        dispatcher: Dispatcher,
        saves: AttemptSaves,
        *,
        journal: Journal,
        checkpoints: CheckpointManager,
        nodes: Nodes,
        remedies: tuple[str, ...],
        has_rescue_dir: bool,
    ) -> None:
        self._launched = launched
        self._monitor = monitor
        self._dispatcher = dispatcher
        self._saves = saves
        self._journal = journal
        self._checkpoints = checkpoints
        self._nodes = nodes
        self._remedies = remedies
        self._has_rescue_dir = has_rescue_dir
        self._rescues = checkpoints.rescues
        self._paused: list[Worker] = []
        # Each rank's number and file. These are held open, as they go with the last process.
        self._random_files: dict[Worker, tuple[int, int]] = {}
        self._copies: RankCopies | None = None

    def on_message(self, worker: Worker, message: Message) -> None:
        match message:
            case protocol.Rescuable() if not worker.is_helper:
                self._close_random_file(worker)
                self._open_random_file(worker, message.rank)
            case protocol.LoopEnded(is_gone=True):
                self._close_random_file(worker)
            case protocol.SavingCallback() if message.name not in self._rescues.callbacks:
                self._rescues.callbacks.append(message.name)

    def copy_ranks(self, loop: protocol.Rescuable | None) -> None:
        """Keep the ranks' files on the shared disk too, once a lost node could be replaced."""
        cluster = self._nodes.cluster
        if self._copies is None and loop and loop.is_replicated and cluster.may_replace_node:
            name = f"ranks-{cluster.session}-{len(self._journal.summary.attempts)}"
            self._copies = RankCopies(shared_folder(Path(loop.folder), name))
            self._rescues.use_rank_copies(self._copies.folder)
            for rank, file in self._random_files.values():
                self._copies.follow(rank, file)

    def add_lost_ranks(self, folder: Path, world_size: int) -> None:
        if self._copies:
            self._copies.add_missing(folder, world_size)

    def close(self) -> None:
        if self._copies:
            self._copies.close()
        for worker in list(self._random_files):
            self._close_random_file(worker)
        self._rescues.memory.stop_reuse()

    # The other nodes, the ranks and the user.

    @property
    def has_other_nodes(self) -> bool:
        return self._nodes.cluster.rendezvous is not None

    def exchange(self, report: RescueReport) -> RescueOrder:
        return self._nodes.cluster.exchange_rescue(report)

    def send(self, worker: Worker, command: RescueCommand) -> None:
        self._dispatcher.connections.send(worker, command)

    def tell(self, event: str, text: str) -> None:
        self._journal.tell(event, text)

    def raise_alarm(self, diagnosis: Diagnosis) -> None:
        self._dispatcher.perform([Alarm(diagnosis)])

    def pause_launchers(self, ranks: Sequence[Worker]) -> None:
        above = {pid for worker in ranks for pid in worker.ancestors}
        self._paused = [w for w in self._monitor.workers.all if w.is_launcher and w.os_pid in above]
        self._dispatcher.connections.signal(self._paused, signal.SIGSTOP)

    def resume_launchers(self) -> None:
        paused = self._paused
        self._paused = []
        self._dispatcher.connections.signal(paused, signal.SIGCONT)

    # The folder.

    def make_folder(self, output: Path, name: str) -> Path:
        folder = self._checkpoints.store.rescue_folder(output, name, self.has_other_nodes)
        self._rescues.folders.append(folder)
        self._rescues.homes |= {folder.parent, output}
        return folder

    def make_folder_in_memory(self, name: str, ranks: Sequence[int]) -> Path:
        run_folder = self._journal.folder.path
        folder = self._checkpoints.store.rescue_folder(run_folder, name, is_shared=False)
        self._rescues.folders.append(folder)
        names = [file for rank in ranks for file in protocol.snapshot_files(rank)]
        self._rescues.memory.make(folder / protocol.SNAPSHOT_NAME, names)
        if self.has_other_nodes:
            share = folder / protocol.SNAPSHOT_NAME / protocol.SNAPSHOT_SHARE
            share.write_text(json.dumps({"ranks": list(ranks)}))
        return folder

    def has_spare_memory(self, estimate: int) -> bool:
        return has_spare_memory(self._rescues, estimate)

    def can_restart_from_memory(self) -> bool:
        is_in_use = any(save.is_in_memory for save in self._checkpoints.saves.rescues)
        is_for_here = not (self.has_other_nodes or self._has_rescue_dir)
        return is_in_use and is_for_here and self.has_spare_memory(0)

    def free_bytes(self, folder: Path) -> int | None:
        return free_bytes(folder)

    def copy_random_states(self, folder: Path, ranks: Sequence[Worker]) -> None:
        for rank, file in (self._random_files[w] for w in ranks if w in self._random_files):
            states = os.pread(file, protocol.MOST_RANK_FILE_BYTES, 0)
            Path(protocol.random_file(str(folder), rank)).write_bytes(states)

    def _open_random_file(self, worker: Worker, rank: int) -> None:
        with suppress(OSError):
            if channel := self._launched.channel:
                file = os.open(protocol.random_file(channel.folder, rank), os.O_RDONLY)
                self._random_files[worker] = (rank, file)
                if self._copies:
                    self._copies.follow(rank, file)

    def _close_random_file(self, worker: Worker) -> None:
        if worker in self._random_files:
            _, file = self._random_files.pop(worker)
            os.close(file)

    # The list of saves.

    def own_saves(self) -> Sequence[Save]:
        return self._checkpoints.usable()

    def saving_callbacks(self) -> tuple[str, ...]:
        return tuple(self._rescues.callbacks)

    def register(self, written: Written) -> Save | None:
        answers = written.answers
        files = {file for answer in answers.values() for file in answer.files}
        if not files:
            self._rescues.leave_folder(written.folder)
            return None
        first = answers[min(answers)]
        order = written.order
        is_shared = self.has_other_nodes and order.writer is None and not order.in_memory
        part = rescue_part(written.folder / first.name, files if is_shared else None)
        if order.in_memory:
            part.stamp |= stamp_of(part.path, os.listdir(part.path))
        step = self._monitor.workers.bases.get(first.model, 0) + first.step
        save = Save(
            step=step,
            files=[part.path / name for name in part.stamp if name not in part.unseen],
            began=time.time() - written.seconds_since_order,
            parts=[part],
            finished=True,
            work=self._saves.timeline.work_at(self._saves.last_step_at),
            model=first.model,
            fingerprints={rank: list(answer.fingerprints) for rank, answer in answers.items()},
            baseline=self._monitor.numerics.baseline(first.model, step),
            rescue=self._details(written, first),
        )
        self._rescues.add(save, self._checkpoints.verify(part, is_urgent=order.mode != "save"))
        self._saves.store()
        return save

    def _details(self, written: Written, first: Rescued) -> RescueDetails:
        assert written.loop
        output = Path(written.loop.folder)
        is_snapshot = bool(written.loop.snapshots_of) or written.order.in_memory
        has_own_save = any(save.files for save in self._checkpoints.saves.own)
        return RescueDetails(
            home=str(output / first.name),
            output=str(
                self._first_made_in(output)
                if written.loop.snapshots_of
                else existing_folder(output)
            ),
            resume_parameter=written.loop.resume_parameter,
            seconds=max(answer.seconds for answer in written.answers.values()),
            is_at_end=written.order.mode != "save",
            is_progress=is_progress(first),
            leaves_out=first.leaves_out,
            forgets=next((each.forgets for each in written.answers.values() if each.forgets), ""),
            without_random=first.without_random,
            has_own_statistics=first.has_own_statistics,
            # Once the job has saved by itself, it is known that these add nothing.
            uncalled=() if has_own_save else first.uncalled,
            is_snapshot=is_snapshot,
            repeated_steps=first.repeated_steps,
            is_in_memory=written.order.in_memory,
            is_node_share=written.order.in_memory and self.has_other_nodes,
            remedies=self._remedies,
        )

    def _first_made_in(self, working_folder: Path) -> Path:
        """Find the job's output folder. A user who deletes that wants the job to start afresh."""
        checkpoints = self._checkpoints
        named = sorted(checkpoints.layout.output_folders)
        made = checkpoints.ledger.made_in(working_folder, since=0.0)
        return next(filter(Path.is_dir, (*named, *made)), working_folder)

    def has_verdict(self, save: Save) -> bool:
        self._rescues.take_verdict(save)
        return save not in self._rescues.checks

    def record(self, save: Save) -> None:
        assert save.rescue
        seconds = save.rescue.seconds
        self._journal.event("rescued", path=save.main.path, step=save.step, seconds=seconds)

    def discard(self, save: Save | None, unfinished: Path | None) -> None:
        rescues = self._checkpoints.saves.rescues
        self._rescues.keep_only([each for each in rescues if each is not save])
        if unfinished:
            self._rescues.folders.append(unfinished)

    def discard_all(self) -> None:
        self._rescues.clear()
