"""Tells which training begins, and proves by its weights which save it goes on from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mendrun.checkpoints.save import Save
from mendrun.checkpoints.trainings import KnownTraining, Trail
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.job.job import Job
from mendrun.monitor.actions import (
    Action,
    Confirm,
    Exactness,
    HandOver,
    Resumed,
    ResumedByItself,
    Send,
    Warn,
)
from mendrun.monitor.fingerprints import is_resharded, optimizer_is_back, same_weights
from mendrun.monitor.identity import Identifier, Recognition
from mendrun.monitor.losses import LossRange
from mendrun.monitor.position import starts_at_first_epoch
from mendrun.monitor.replay import Difference
from mendrun.monitor.replay_check import ReplayCheck
from mendrun.monitor.starts import (
    BETTER_SAVE,
    RESUME_FAILED,
    KnownSaves,
    Start,
    alarm,
    if_doubtful,
    job_changed,
)
from mendrun.monitor.workers import Worker, Workers
from mendrun.policy.units import duration_text
from mendrun.probe.protocol import (
    Fingerprint,
    FirstUpdate,
    Reply,
    TrailStep,
    TrainingBegins,
)
from mendrun.text import display_path

_LOAD_CURE = "Make the script load its checkpoint, or say how it resumes in checkpoints.resume."
_WEIGHTS_CURE = (
    "Make the script load every weight that it trains: look for strict=False, renamed keys, or"
    " layers that are initialised after the load."
)


class ResumeProof:
    """Follows each training from its beginning to the verdict on its first steps."""

    def __init__(self, job: Job, workers: Workers, known: KnownSaves, max_lost_work: float) -> None:
        self._job = job
        self._workers = workers
        self._known = known
        self._max_lost_work = max_lost_work
        self._identifier = Identifier(known.trainings, job.since_trail)
        self._earlier = dict(known.trainings.known)
        paths = [Path(job.resume.path)] if job.resume else []
        saves = known.saves.candidates
        self.wanted = next((s for p in paths for s in saves[::-1] if s.contains(p)), None)
        self.replay = ReplayCheck(job, workers, known, self.wanted, max_lost_work)
        self.starts = self.replay.starts
        self.begun: dict[int, TrainingBegins] = {}
        self._redone = 0.0  # the seconds of training that have started over
        if self.wanted and job.observed.trainings <= 1:
            workers.bases[self.wanted.model] = self.wanted.step

    @property
    def is_settled(self) -> bool:
        awaits_wanted = self.wanted is not None and self.wanted.model not in self.starts
        return not (awaits_wanted or any(start.is_open for start in self.starts.values()))

    # Identity.

    def on_begin(
        self, worker: Worker, begins: TrainingBegins, is_checked: bool
    ) -> Iterator[Action]:
        """Unless it ends in an Alarm, it sends the training its number."""
        found = Recognition(begins.model)
        if is_checked and begins.id is not None:
            found = self._identifier.recognise(
                worker, begins, lambda number: self._has_save_of(worker, begins, number)
            )
        change = self._change(found) if is_checked else ""
        if change and not self._job.since_trail.is_forced:
            yield job_changed(change)
            return
        if not worker.is_helper:
            self._register(worker, begins, found)
        resumes = is_checked and self.wanted is not None and self.wanted.model == found.number
        if not worker.is_helper and begins.by_framework:
            yield from self.replay.conclude_all()
        if resumes and begins.by_framework and self.wanted:
            self._workers.bases[found.number] = self.wanted.step
            yield HandOver(self.wanted)
        yield from self._check_later_draws(begins)
        self.begun.setdefault(found.number, begins)
        if begins.id is not None:
            ends_at = found.known.ends_at if found.known and not change else None
            reply = Reply(begins.id, training=found.number, resumes=resumes, ends_at=ends_at)
            yield Send(worker, reply)

    def _has_save_of(self, worker: Worker, begins: TrainingBegins, number: int) -> bool:
        wanted = self.wanted
        if (
            wanted
            and wanted.is_snapshot
            and wanted.model == number
            and _has(wanted, worker, begins)
        ):
            return True
        return bool(self._save_with(worker, begins, number))

    def _change(self, found: Recognition) -> str:
        """Edited code may not even get to the training that was interrupted."""
        wanted = self._earlier.get(self.wanted.model) if self.wanted else None
        is_awaited = wanted and not wanted.has_ended and wanted.number not in self.begun
        if found.known is None and is_awaited and (edited := self._job.since_trail.code):
            return f"{display_path(edited[0])} has changed, and begins another training"
        return found.change if found.known and found.known.reached else ""

    def _register(self, worker: Worker, begins: TrainingBegins, found: Recognition) -> None:
        rank = worker.rank or 0
        now = begins.identity
        training = self._known.trainings.register(found.number, rank, now)
        if found.change or training.identities[rank].remedies != now.remedies:
            training.identities[rank] = now._replace(weights="") if now.is_after_load else now
        if found.change:
            training.has_ended = False
            training.ends_at = None

    def _check_later_draws(self, begins: TrainingBegins) -> Iterator[Action]:
        """A generator that one training had no use for makes the next one's initial weights."""
        now = begins.identity
        for model in self.replay.with_other_draws.intersection(self.begun):
            before = self.begun[model].identity
            is_next = before.lines == now.lines and before.calls != now.calls
            if is_next and before.seed == now.seed and before.weights != now.weights:
                yield Exactness(
                    False,
                    "The run is not exact: the resume did not restore torch's random state, from"
                    " which the job's next model takes its initial weights.",
                )

    # The weights.

    def on_first_update(self, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        if update.fingerprints and not _has_state(update):
            self.replay.new_optimizers.setdefault(update.model, worker.label)
        wanted = self.wanted
        start = self.starts.get(update.model)
        if start is not None:
            yield from self._check_other_rank(start, worker, update)
        elif wanted and wanted.model == update.model:
            yield from self._check_wanted(wanted, worker, update)
        elif self._is_beside_wanted(update):
            yield self._unplaced(update.model, self._earlier[update.model])
        elif wanted and self._is_told_by_setting and _has(wanted, worker, update):
            yield from self.on_resumed_twice()
        else:
            yield from self._check_unbidden(worker, update)
        if start := self.starts.get(update.model):
            self._carry_over(start, update.model)
            training = self._known.trainings.known.get(update.model)
            if training and update.weights and start.is_placed and not start.is_resume:
                training.first_weights.setdefault(worker.rank or 0, update.weights)

    def _is_beside_wanted(self, update: FirstUpdate) -> bool:
        """Say whether the snapshot has restored this model too, which takes turns with its own."""
        wanted = self.wanted
        if not (wanted and wanted.is_snapshot and update.model in self._earlier):
            return False
        return update.optimizer_loaded and wanted.contains(Path(update.loaded_from or ""))

    @property
    def _is_told_by_setting(self) -> bool:
        return self._job.resume is not None and bool(self._job.resume.edits)

    def on_resumed_twice(self) -> Iterator[Action]:
        if self._job.resume and self._is_told_by_setting:
            text = (
                f"Another model of the job has loaded {display_path(self._job.resume.path)}, which"
                " is not its own checkpoint. It was stopped before it saved."
            )
            cure = "Make the script resume each model from its own checkpoint."
            yield alarm(text, cure, "several_trainings")

    def on_snapshot_refused(self, reason: str) -> Iterator[Action]:
        path = display_path(self._job.resume.path) if self._job.resume else "its snapshot"
        yield Resumed(None, "none")
        yield alarm(f"The job cannot go on from {path}: {reason}.", "", RESUME_FAILED)

    def reply_to(self, worker: Worker, update: FirstUpdate, request: int) -> Reply:
        """Reply with the recorded schedulers and variables, which only the worker can judge."""
        trail = self._trail_for(update.model)
        rank = worker.rank or 0
        state = trail.state_of(rank) if trail and trail.step else None
        if trail is None or state is None:
            return Reply(request)
        whole = trail.writes.get(rank, TrailStep()) if state.is_partial else state
        return Reply(
            request,
            schedulers=whole.schedulers,
            schedulers_may_lag=whole.is_write,
            variables=state.variables,
        )

    def _trail_for(self, model: int) -> Trail | None:
        """Find the trail to repeat, also before the rank that wrote the save has spoken."""
        if model in self.starts:
            return self.starts[model].trail
        known = self._earlier.get(model)
        wanted = self.wanted
        return known.trail_at(wanted.step) if known and wanted and wanted.model == model else None

    def _check_other_rank(
        self, start: Start, worker: Worker, update: FirstUpdate
    ) -> Iterator[Action]:
        is_other = start.save and start.kind and _has(start.save, worker, update) is False
        if is_other and not update.has_saved_weights:
            yield Resumed(None, "none")
            text = f"The job did not resume from {start.source}: {worker.label} has other weights."
            yield alarm(text, _WEIGHTS_CURE, RESUME_FAILED)

    def _check_wanted(self, wanted: Save, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        resume = self._job.resume
        assert resume is not None
        # The ranks that wrote the save can tell best, so the first of them speaks for all.
        writers = {each.rank or 0 for each in self._workers.ranks}.intersection(wanted.fingerprints)
        if writers and (worker.rank or 0) not in writers:
            return
        same = _has(wanted, worker, update)
        has_read = self.has_read(wanted)
        other = self._save_with(worker, update, update.model)
        has_loaded = has_read or _loaded_optimizer(update)
        # Another rank may have loaded it for this one. But rank 0 reads whatever is resharded.
        must_read = not worker.rank and is_resharded(_saved_by(wanted, worker), update.fingerprints)
        is_loaded_for_it = resume.told and bool(wanted.fingerprints) and not (other or must_read)
        if same or (same is None and ((has_loaded and not other) or is_loaded_for_it)):
            yield from self._resumed(wanted, worker, update, same)
        elif has_read and wanted.ends_stage and not self._is_by_framework(update):
            yield from self._next_stage(wanted, update)
        elif update.has_saved_weights and not self._has_first_weights(update):
            text = "it goes on from other weights that the checkpoint holds, such as an EMA"
            yield from self._resumed(wanted, worker, update, None, Difference("state", text))
        elif not resume.told and (other or self._trail_with(update)):
            yield from self._check_unbidden(worker, update)
        else:
            yield from self._not_resumed(wanted, update, has_read, is_new=not has_loaded)

    def _check_unbidden(self, worker: Worker, update: FirstUpdate) -> Iterator[Action]:
        """It was told of no checkpoint, so only its weights show where it is."""
        model = update.model
        known = self._earlier.get(update.model)
        if save := self._save_with(worker, update, model):
            yield from self._resumed(save, worker, update, True)
        elif trail := self._trail_with(update):
            self._workers.bases[model] = trail.step
            self.starts[model] = Start(known, trail, kind="full")
            yield Resumed(None, None, trail)
        elif update.loaded_from and _loaded_optimizer(update):
            step = max((each.updates for each in update.fingerprints), default=0)
            self._workers.bases[model] = step
            if not any(start.save or not start.is_placed for start in self.starts.values()):
                yield ResumedByItself(worker, update, step)
            yield self._unplaced(model, known)
        elif known and not self._may_have_started_over(known, update):
            yield self._unplaced(model, known)
            yield Warn(
                "The job did not start from its first weights, nor from any that mendrun saw it"
                " save. If it has resumed by itself, that is not confirmed."
            )
        else:
            yield from self._started_over(update, "there is no checkpoint to resume from")

    def _unplaced(self, model: int, known: KnownTraining | None) -> Exactness:
        self.starts[model] = Start(known, None, is_placed=False, is_open=False)
        return self.replay.unproven()

    def _is_by_framework(self, update: FirstUpdate) -> bool:
        return update.model in self.begun and self.begun[update.model].by_framework

    def _has_first_weights(self, update: FirstUpdate) -> bool:
        known = self._earlier.get(update.model)
        return known is not None and update.weights in known.first_weights.values()

    def _may_have_started_over(self, known: KnownTraining, update: FirstUpdate) -> bool:
        """Other first weights may also come of a remedy, a seed, or a training that was skipped."""
        begins = self.begun.get(update.model)
        if self._has_first_weights(update) or not (
            known.first_weights and update.weights and begins
        ):
            return True
        is_remedied = known.first_remedies != begins.identity.remedies
        has_other_seed = begins.identity.seed not in {i.seed for i in known.identities.values()}
        is_explained = is_remedied or has_other_seed or known.number > 0
        return is_explained and not _has_state(update)

    def _started_over(self, update: FirstUpdate, why: str) -> Iterator[Action]:
        known = self._earlier.get(update.model)
        since = self._job.since_trail
        self._workers.bases.pop(update.model, None)
        opening = known.opening if known and known.reached else None  # or it is a throwaway
        self.starts[update.model] = Start(
            known,
            opening,
            has_first_weights=self._has_first_weights(update),
            is_open=opening is not None,
        )
        # To get to its checkpoint, a script has to go through its finished folds again.
        is_lost = known and not (since.is_rerun or (known.has_ended and self.wanted))
        self._redone += known.work if known and is_lost else 0.0
        if is_lost and self._redone > self._max_lost_work:
            text = (
                f"The relaunched job started from step 0, since {why}. That would redo"
                f" {duration_text(max(1, round(self._redone)))} of training, which is more than"
                f" restarts.max_lost_work ({duration_text(self._max_lost_work)}) allows. It was"
                " stopped before it saved."
            )
            yield Resumed(None, "none")
            yield alarm(text, f"{_LOAD_CURE} Or raise restarts.max_lost_work.", RESUME_FAILED)

    def _next_stage(self, wanted: Save, update: FirstUpdate) -> Iterator[Action]:
        """The save's own stage was over, so other weights are what to expect."""
        yield self._unplaced(update.model, None)
        self._workers.bases.clear()
        yield Resumed(None, None)
        yield Warn(
            f"The job read {display_path(wanted.main.path)} and began its next model or stage, as"
            " it had before. That resume cannot be confirmed. The job goes on."
        )

    def _resumed(
        self,
        save: Save,
        worker: Worker,
        update: FirstUpdate,
        same: bool | None,
        *differences: Difference,
    ) -> Iterator[Action]:
        known = self._earlier.get(update.model)
        start = Start(
            known, known.trail_at(save.step) if known else None, save, differences=[*differences]
        )
        if starts_at_first_epoch(self._job, save, update.loop_start):
            problem = "its loop has started again: it is in its first epoch"
            yield from self.replay.stop(start, problem, "first_epoch_again")
            return
        self._workers.bases[update.model] = save.step
        yield from self.replay.begin(update.model, start)
        saved = _saved_by(save, worker)
        is_back = optimizer_is_back(saved, update.fingerprints)
        if same:
            start.kind = "full" if is_back and _loaded_optimizer(update) else "weights-only"
            start.differences += _known_differences(self._job, save, is_back)
        start.is_placed = bool(save.fingerprints)
        # It is not called full until its first steps have been judged too.
        yield Resumed(save, None if start.kind == "full" else start.kind)
        if start.kind == "weights-only":
            yield Confirm(f"Confirmed: resumed at step {save.step} (weights-only).", start.kind)
        elif not (same or differences):
            why = "there is no fingerprint of its weights that this node could compare"
            if is_resharded(saved, update.fingerprints):
                why = "its weights may be split over the ranks in another way than at the save"
            yield Warn(
                f"The resume from {start.source} is not confirmed, since {why}. The job goes on."
            )

    def _carry_over(self, start: Start, model: int) -> None:
        """The model goes on with what was known of it at the save."""
        for worker in self._workers.ranks if start.save else ():
            training = worker.trainings.get(model)
            if start.save and training and training.is_fresh:
                training.is_fresh = False
                training.first_checksums = start.save.baseline.first_checksums
                is_same_run = start.kind != "weights-only"
                training.loss_range = LossRange(start.save.baseline if is_same_run else None)

    def _not_resumed(
        self, wanted: Save, update: FirstUpdate, has_read: bool, is_new: bool
    ) -> Iterator[Action]:
        resume = self._job.resume
        assert resume is not None
        self._workers.bases.pop(wanted.model, None)
        yield Resumed(None, "none")
        text = f"The job did not resume from {display_path(resume.path)}: "
        if has_read:
            text += "it read the checkpoint, but its weights are not the ones that were saved."
            yield alarm(
                text, _WEIGHTS_CURE, RESUME_FAILED, *if_doubtful(wanted, self._max_lost_work)
            )
            return
        text += "it started from step 0." if is_new else "it loaded another state."
        if resume.told or resume.drill or not is_new:
            yield alarm(
                text,
                _LOAD_CURE,
                RESUME_FAILED,
                "not_resumed",
                *if_doubtful(wanted, self._max_lost_work),
            )
        elif wanted.work > self._max_lost_work:
            limit = duration_text(self._max_lost_work)
            text += f" That would redo more than restarts.max_lost_work ({limit})."
            yield alarm(text, _LOAD_CURE, RESUME_FAILED)
        else:
            yield Warn(f"{text} mendrun knows no option that would make it. {_LOAD_CURE}")
            yield from self._started_over(update, "it did not load its checkpoint")

    def may_have_better_save(self, failure: Diagnosis, has_fallen_at_start: bool) -> bool:
        """Say whether to try another save. A first one may lack a file that the script needs."""
        save = self.wanted
        resume = self._job.resume
        if save is None or resume is None:
            return False
        if "not_resumed" in failure.details and resume.other_forms:
            return False
        is_raised = has_fallen_at_start and failure.cause in ("user_error", "unknown")
        is_doubtful = bool(if_doubtful(save, self._max_lost_work)) and self.has_read(save)
        # Its option for a checkpoint may not take weights that were exported for use.
        is_doubtful |= (
            bool(resume.edits) and not save.has_optimizer and save.work <= self._max_lost_work
        )
        return BETTER_SAVE in failure.details or (is_raised and is_doubtful)

    def has_read(self, save: Save) -> bool:
        return any(save.contains(Path(read.path)) for read in self._known.reads)

    def _save_with(
        self, worker: Worker, update: FirstUpdate | TrainingBegins, model: int
    ) -> Save | None:
        saves = (save for save in self._known.saves.own[::-1] if save.model == model and save.parts)
        return next((save for save in saves if _has(save, worker, update)), None)

    def _trail_with(self, update: FirstUpdate) -> Trail | None:
        known = self._earlier.get(update.model)
        is_trained = known and not self._has_first_weights(update)
        return known.trail_with(update.weights) if known and is_trained else None


def _known_differences(job: Job, save: Save, has_optimizer: bool) -> Iterator[Difference]:
    """Yield the differences that need no replay to be seen."""
    rescue = save.rescue
    loop = save.loop_start
    if not has_optimizer:
        yield Difference("state", "its optimizer's state is not restored")
    if job.remedies.sets_start_epoch and loop and loop.is_midway:
        yield Difference(
            "state", "the script can only start with a whole epoch, and trains on that one again"
        )
    if rescue and rescue.without_random:
        yield Difference("state", "the random state of a lost rank is gone")
    if rescue and rescue.has_own_statistics:
        yield Difference("state", "BatchNorm's statistics have another rank's batch for that step")
    if rescue and rescue.forgets:
        yield Difference("state", f"it lacks {rescue.forgets}")
    if rescue and rescue.loses_work:
        yield Difference("state", f"{rescue.leaves_out} that was due at that step is left out")


def _has_state(update: FirstUpdate) -> bool:
    return update.optimizer_loaded or any(each.has_state for each in update.fingerprints)


def _loaded_optimizer(update: FirstUpdate) -> bool:
    """A loader may fill the state in place, after one dummy update has made it."""
    return update.optimizer_loaded or any(each.updates > 1 for each in update.fingerprints)


def _saved_by(save: Save, worker: Worker) -> Sequence[Fingerprint]:
    """Return the rank's own fingerprints, or else another rank's."""
    return save.fingerprints.get(worker.rank or 0) or next(iter(save.fingerprints.values()), [])


def _has(save: Save, worker: Worker, update: FirstUpdate | TrainingBegins) -> bool | None:
    """Say whether the worker has the save's weights. None if there is nothing to compare.

    A rank that wrote nothing may hold a shard, so only a match with another rank counts.
    """
    untrained = save.baseline.first_checksums
    now: Sequence[Fingerprint] = update.fingerprints
    if own := save.fingerprints.get(worker.rank or 0):
        return same_weights(own, now, untrained)
    return any(same_weights(each, now, untrained) for each in save.fingerprints.values()) or None
