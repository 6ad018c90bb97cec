"""Keeps the checkpoint manager in step with a running attempt, and acts on each verified save."""

import time
from dataclasses import replace
from pathlib import Path

from mendrun.checkpoints.collect import Timeline
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Save
from mendrun.checkpoints.trainings import Trail
from mendrun.checkpoints.verdict import State
from mendrun.job.job import Job
from mendrun.monitor.actions import Resumed, ResumedByItself
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.workers import Worker
from mendrun.policy.schema import Policy
from mendrun.probe import protocol
from mendrun.probe.protocol import Message
from mendrun.record.journal import Journal
from mendrun.recovery.state import RunState
from mendrun.supervisor.nodes import Nodes
from mendrun.supervisor.outcome.proposals import candidate_of
from mendrun.supervisor.state_file import StateFile
from mendrun.text import display_path

_RECHECK_SECONDS = 2.0
_STORE_SECONDS = 1.0  # a job that saves more often than this loses little with a save
_SHARED_SAVES = 2
_MANY_STEPS = 10


class AttemptSaves:
    """Follows the saves of one attempt, and changes the run's state as they show progress."""

    def __init__(
        self,
        state: RunState,
        monitor: Monitor,
        *,
        policy: Policy,
        journal: Journal,
        checkpoints: CheckpointManager,
        nodes: Nodes,
        state_file: StateFile,
    ) -> None:
        self._policy = policy
        self._journal = journal
        self._checkpoints = checkpoints
        self._nodes = nodes
        self._state_file = state_file
        self.state = state
        self.timeline = Timeline(monitor.workers.bases, state.work)
        self.made_progress = False
        self.last_step_at = 0.0
        self.newest_good: Save | None = None  # of those that this attempt wrote
        self._progress: tuple[Save, RunState] | None = None  # with the state before that save
        self._monitor = monitor
        self._workers = monitor.workers
        self._checkpoints.begin_attempt(self.timeline)
        self._checkpoints.awaited = (
            monitor.check.wanted if monitor.check.wanted and monitor.check.wanted.model else None
        )
        self._finished_stages: set[Worker] = set()
        self._has_warned_nonfinite = False
        self._shared: list[Save] = []
        self._next_recheck = 0.0
        self._next_store = 0.0

    @property
    def trouble_since(self) -> int | None:
        return self._monitor.numerics.trouble_since

    def state_before_trouble(self) -> RunState:
        """Take back the progress of a save that bad numbers have made void since."""
        if self._progress is None or self.trouble_since is None:
            return self.state
        save, before = self._progress
        is_void = save.model == self._workers.position[0] and save.step >= self.trouble_since
        return before if is_void else self.state

    def store(self, job: Job | None = None) -> None:
        """Write state.json, with all that a rerun needs to know of the saves."""
        self._state_file.store(job)

    def release_all(self) -> None:
        self._checkpoints.release_all()

    def note_nodes(self, count: int) -> None:
        self.state = replace(self.state, nodes=count)
        self._state_file.store(state=self.state)

    def stepped(self, when: float) -> None:
        self.last_step_at = max(self.last_step_at, when)
        self.timeline.first_step_at = self.timeline.first_step_at or when

    def before_message(self, worker: Worker, message: Message, when: float) -> None:
        """The ledger has entries from before the message, which the monitor may need."""
        if isinstance(message, protocol.SaveFinished | protocol.Gone):
            self._read_ledger()
            died = isinstance(message, protocol.Gone) and (worker.failed or not worker.is_exiting)
            self._checkpoints.finished_writing(worker.hello.pid, died)
            self._share()
            self._store_held()
        elif isinstance(
            message, protocol.TrainingBegins | protocol.FirstUpdate | protocol.OptimizerCreated
        ):
            self._read_ledger()
            self._note_stage(worker)
        elif isinstance(message, protocol.OptimizerReplaced) and not worker.is_helper:
            self._read_ledger()
            for save in self._checkpoints.saves.own:
                save.ends_stage |= save.model == message.model and save.began < when

    def _store_held(self) -> None:
        """A rerun finds a held save only through state.json, and the job may rotate it next."""
        is_held = any(part.held for save in self._checkpoints.pending for part in save.parts)
        if is_held and time.monotonic() >= self._next_store:
            self._next_store = time.monotonic() + _STORE_SECONDS
            self._state_file.store()

    def _note_stage(self, worker: Worker) -> None:
        """A shell script's next training has nothing to do with the checkpoints of the last."""
        finished = set(self._workers.finished_before(worker))
        if finished - self._finished_stages:
            self._finished_stages |= finished
            self._checkpoints.forget(self._checkpoints.saves.own)
            self._checkpoints.rescues.clear()
            self._checkpoints.trainings.clear()
            self._workers.bases.clear()
            self.state = self.state.in_next_stage()
            self._progress = None
            self.timeline.work = 0.0
            self.timeline.first_step_at = 0.0

    def _read_ledger(self) -> None:
        collector = self._checkpoints.collector
        everyone = self._workers.all
        self.timeline.helpers = [w.hello.pid for w in everyone if w.is_helper and w.trains]
        collector.trainers = {worker.hello.pid for worker in everyone if worker.main}
        collector.position = self._workers.position
        self._checkpoints.read_ledger()
        for save, tensors in list(collector.tensors.items()):
            if tensors and not save.baseline.is_known:
                self._describe(save)

    def _describe(self, save: Save) -> None:
        """Note how its model had trained, once the steps up to the save have been seen."""
        if self._workers.has_reached(save.model, save.step):
            if save.took_state:
                self._workers.note_save(save.model)
            save.baseline = self._monitor.numerics.baseline(save.model, save.step)

    def poll(self) -> list[Save]:
        """Move the saves along, and return the new ones that have turned out good."""
        checkpoints = self._checkpoints
        trouble_since = self._monitor.numerics.trouble_since
        self._read_ledger()
        if checkpoints.pending and checkpoints.outage():
            return []
        if time.monotonic() >= self._next_recheck:
            self._next_recheck = time.monotonic() + _RECHECK_SECONDS
            checkpoints.recheck()
        checkpoints.make_room()
        self._follow_models()
        if self._nodes.cluster.may_replace_node and not self._shared:
            self._share()  # a spare has come since the last save
        if self._nodes.cluster.made_progress:
            self._monitor.on_progress()
        settled = checkpoints.advance(self._is_past, trouble_since)
        for save in settled:
            self.report(save)
        good = [save for save in settled if save.ours and save in checkpoints.usable(trouble_since)]
        for save in good:
            self._note_good(save)
        if settled:
            self._share()
            self._state_file.store(state=self.state)
        return good

    def on_exit(self) -> None:
        self._read_ledger()
        self._follow_models()

    def _is_past(self, save: Save) -> bool:
        return self._workers.has_read_loss_after(save.model, save.step)

    def _follow_models(self) -> None:
        """If the script is back at an earlier model, the one in between was a linear probe."""
        main = self._workers.position[0]
        written = self._checkpoints.collector.tensors
        for save in self._checkpoints.saves.own:
            save.ends_stage |= save.model < main
        self._checkpoints.forget([s for s in written if s.model > main and s.baseline.is_known])

    def _share(self) -> None:
        """The job may go on without this node, from a checkpoint that it wrote."""
        cluster = self._nodes.cluster
        if not (cluster.rendezvous and (cluster.rendezvous.is_elastic or cluster.may_replace_node)):
            return
        latest = [s for s in self._checkpoints.saves.own if s.files and s.holds_state][
            -_SHARED_SAVES:
        ]
        if latest != self._shared:
            self._shared = latest
            cluster.share_saves(tuple(candidate_of(save, cluster.node_id) for save in latest))

    def report(self, save: Save) -> None:
        journal = self._journal
        verdict = save.verdict
        path = save.main.path
        state = verdict.state.value
        reason = verdict.reason
        journal.event("checkpoint", path=path, step=save.step, state=state, reason=reason)
        has_fuller = any(other.has_optimizer for other in (save, *self._checkpoints.saves.own))
        if save.is_sound and save.ours and not has_fuller and not verdict.weights_guessed:
            journal.warn(
                "The job's checkpoints hold weights but no optimizer state, so it could not"
                " resume in full from them."
            )
        elif verdict.state is State.UNKNOWN and save.ours and not self._checkpoints.usable():
            journal.warn(
                "mendrun cannot read the job's checkpoints, so it can neither verify nor hold them."
                " It reads those of torch.save, safetensors and torch.distributed.checkpoint."
            )
        elif verdict.state is State.NONFINITE and save.is_bad and not self._has_warned_nonfinite:
            self._has_warned_nonfinite = True
            journal.warn(f"{display_path(path)} will not be resumed from: {reason}.")

    def _note_good(self, save: Save) -> None:
        if self.newest_good and _has_same_weights(self.newest_good, save):
            self._journal.warn(
                "The weights that the optimizer trains have not changed from one save to the next."
                " Check that it holds the parameters of the model in use."
            )
        self.newest_good = save
        if self.state.is_progress((save.model, save.step)):
            self._progress = (save, self.state)
            self.state = self.state.after_save(self._policy, (save.model, save.step))
            self.made_progress = True
            self._monitor.on_progress()
            self._journal.event("progress", step=save.step)

    def resumed(self, resumed: Resumed) -> None:
        save = resumed.save
        attempt = self._journal.attempt
        wanted = self._monitor.check.wanted
        if save and wanted and save.model != wanted.model:  # an earlier fold
            return
        self._checkpoints.awaited = None
        if resumed.trail and not save:
            self._recognised(resumed.trail, resumed.kind)
            return
        attempt.resumed_from = display_path(save.main.path) if save else None
        attempt.resume = resumed.kind
        self.timeline.work = save.work if save else 0.0
        if save is None and resumed.kind is None:  # the next stage has begun, with its own steps
            self._checkpoints.start_over()
        elif resumed.kind == "weights-only":  # its loop starts again, over the saves that it made
            self._checkpoints.keep_saves()

    def _recognised(self, trail: Trail, kind: str | None) -> None:
        """The job has resumed by itself, from a save that mendrun cannot read."""
        *earlier, attempt = self._journal.summary.attempts
        attempt.resume = kind
        self.timeline.work = trail.work
        for last in [each for each in earlier if each.last_step][-1:]:
            lost = max(0, (last.last_step or 0) - trail.step)
            last.seconds_lost *= min(1.0, lost / (last.steps_lost or 1))
            last.steps_lost = lost if last.cause else 0

    def resumed_by_itself(self, resumed: ResumedByItself) -> None:
        update = resumed.update
        rank = resumed.worker.rank or 0
        part = self._checkpoints.layout.part_around(Path(update.loaded_from or ""))
        save = Save(resumed.step, parts=[part], ours=False, finished=True, model=update.model)
        save.fingerprints = {rank: list(update.fingerprints)} if update.fingerprints else {}
        self._journal.attempt.resumed_from = display_path(part.path)
        self._checkpoints.started_from(save)


def _has_same_weights(earlier: Save, later: Save) -> bool:
    """Say whether many updates at a learning rate above 0 have changed no weight."""
    old, new = (
        {f.checksum for own in s.fingerprints.values() for f in own} for s in (earlier, later)
    )
    has_trained = later.model == earlier.model and later.step >= earlier.step + _MANY_STEPS
    return has_trained and later.baseline.rate > 0 and bool(new) and old == new
