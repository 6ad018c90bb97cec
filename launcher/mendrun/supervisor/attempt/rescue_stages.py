"""This node's work in each stage of one rescue. cluster/rescue.py moves the stages on."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mendrun.checkpoints.rescue_folders import existing_folder, rescue_part
from mendrun.checkpoints.save import RescueDetails, Save
from mendrun.checkpoints.space import free_bytes
from mendrun.monitor.monitor import Monitor
from mendrun.probe.protocol import EndRescue, Rescued, WriteRescue
from mendrun.rescue.leader import NOTHING_NEW, Offer, RescueOrder
from mendrun.supervisor.attempt.rescue_ranks import RankLoop, RescueRanks
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.services import Services

_ANSWER_SECONDS = 12.0  # a rank waits for its update and for its GPU, 5 s each at most
_STRAGGLER_SECONDS = 1.0  # for the others, once one rank has offered the whole state
_EXCEPTION_SECONDS = 5.0  # for all ranks to come to an exception that one has raised
_ROOM_FACTOR = 2.5  # for the rescue, and for the job's own next save with some to spare
_PROGRESS_STEPS = 10  # fewer do not refill the budget, or a job could limp on for ever


@dataclass(frozen=True)
class StageResult:
    """A stage is finished on this node."""

    problem: str = ""
    offer: Offer | None = None


class RescueStages:
    """One rescue. `work` is called until it returns a result."""

    def __init__(
        self, ranks: RescueRanks, monitor: Monitor, saves: AttemptSaves, services: Services
    ) -> None:
        self._ranks, self._monitor, self._saves, self._services = ranks, monitor, saves, services
        self._rescues = services.checkpoints.rescues
        self._began, self._began_at = time.monotonic(), time.time()
        self._folder: Path | None = None
        self._writers: dict[int, RankLoop] | None = None
        self._is_registered = False
        self.save: Save | None = None

    def work(self, order: RescueOrder) -> StageResult | None:
        stages: dict[str, Callable[[RescueOrder], StageResult | None]] = {
            "offer": self._offer,
            "prepare": self._prepare,
            "write": self._write,
            "verify": self._verify,
            "done": self._finish,
            "dropped": self.abandon,
        }
        return stages[order.stage](order)

    def _offer(self, order: RescueOrder) -> StageResult | None:
        ranks, loop, at_once = self._ranks, self._ranks.loop, order.wish == "now"
        living = ranks.living.values()
        if loop is None:
            return StageResult("not every rank runs a framework's training loop")
        if order.wish == "stop" and not any(worker.step for worker in ranks.all):
            return StageResult(NOTHING_NEW)
        if not ranks.asked_at:
            is_early = time.monotonic() < self._began + _EXCEPTION_SECONDS
            if at_once and is_early and not (loop.is_replicated or all(r.waits for r in living)):
                return None
            ranks.ask(at_once)
        offer, waited = ranks.offer(), time.monotonic() - ranks.asked_at
        is_enough = at_once and offer and offer.is_replicated and waited > _STRAGGLER_SECONDS
        if not (all(rank.offered for rank in living) or is_enough or waited > _ANSWER_SECONDS):
            return None
        offer = offer and replace(offer, callbacks=tuple(self._rescues.callbacks))
        return StageResult(ranks.problem((rank, rank.offered) for rank in living), offer)

    def _prepare(self, order: RescueOrder) -> StageResult:
        loop, is_shared = self._ranks.loop, self._services.cluster.rendezvous is not None
        if loop is None:
            return StageResult()
        try:
            output = Path(loop.folder)
            self._folder = self._services.checkpoints.store.rescue_folder(
                output, order.name, is_shared
            )
            self._rescues.folders.append(self._folder)
            self._rescues.homes |= {self._folder.parent, Path(loop.folder)}
            free = free_bytes(self._folder) if order.wish == "save" else None
            if free is not None and free < _ROOM_FACTOR * loop.size:
                return StageResult("the disk is nearly full, and the job's own saves come first")
            if order.writer is not None:
                self._ranks.copy_random_states(self._folder)
        except OSError as error:
            return StageResult(f"its folder cannot be written ({error.strerror or error})")
        return StageResult()

    def _write(self, order: RescueOrder) -> StageResult | None:
        ranks, is_alone = self._ranks, order.writer is not None
        if self._writers is None:
            chosen = {w: r for w, r in ranks.all.items() if order.writer in (None, r.loop.rank)}
            self._writers = {rank.loop.rank: rank for rank in chosen.values()}
            if is_alone:
                ranks.pause_launchers()
            ranks.send(
                chosen,
                WriteRescue(
                    order.number, str(self._folder), order.step_end, is_alone, order.callbacks
                ),
            )
        writing = [rank for rank in self._writers.values() if rank.rescued is None]
        if dead := [rank for rank in writing if rank not in ranks.living.values()]:
            return StageResult(f"rank {dead[0].loop.rank} died while it saved")
        problem = self.failure
        is_finished = not writing or (problem and order.wish != "save")
        return StageResult(problem) if is_finished else None

    @property
    def failure(self) -> str:
        return self._ranks.problem((r, r.rescued) for r in (self._writers or {}).values())

    def _verify(self, order: RescueOrder) -> StageResult | None:
        if not self._is_registered:
            self._register(order)
            self._ranks.send(self._ranks.living, EndRescue(may_end=False))
        if self.save is None:
            return StageResult("" if self._services.cluster.rendezvous else "nothing was written")
        self._rescues.take_verdict(self.save)
        if self.save in self._rescues.checks:
            return None
        verdict = self.save.verdict
        why = verdict.reason or "it holds no weights"
        return StageResult("" if self.save.is_sound else f"it cannot be verified: {why}")

    def _finish(self, order: RescueOrder) -> StageResult:
        if not self._is_registered:
            self._register(order)
        return StageResult()

    def abandon(self, _: RescueOrder) -> StageResult:
        """A rank may still be writing, so the folder is removed again after the attempt."""
        self._ranks.resume_launchers()
        self._rescues.keep_only([save for save in self._rescues.saves if save is not self.save])
        if self._folder and any(rank.rescued is None for rank in (self._writers or {}).values()):
            self._rescues.folders.append(self._folder)
        self.save = None
        return StageResult()

    def _register(self, order: RescueOrder) -> None:
        """Every node has finished writing."""
        self._is_registered, folder, checkpoints = True, self._folder, self._services.checkpoints
        self._ranks.resume_launchers()
        written = {n: r.rescued for n, r in (self._writers or {}).items() if r.rescued}
        files = {file for each in written.values() for file in each.files}
        if not (folder and files):
            return self._rescues.leave_folder(folder) if folder else None
        first = written[min(written)]
        is_shared = self._services.cluster.rendezvous and order.writer is None
        part = rescue_part(folder / first.name, files if is_shared else None)
        step = self._monitor.workers.bases.get(first.model, 0) + first.step
        self.save = Save(
            step,
            [part.path / name for name in part.stamp if name not in part.unseen],
            self._began_at,
            [part],
            finished=True,
            work=self._saves.timeline.work_at(self._saves.last_step_at),
            model=first.model,
            fingerprints={rank: list(each.fingerprints) for rank, each in written.items()},
            baseline=self._monitor.numerics.baseline(first.model, step),
            rescue=self._description(order, first, max(each.seconds for each in written.values())),
        )
        self._rescues.saves.append(self.save)
        self._rescues.checks[self.save] = checkpoints.verify(part)
        self._services.state_file.store()
        return None

    def _description(self, order: RescueOrder, written: Rescued, seconds: float) -> RescueDetails:
        loop = next(iter((self._writers or {}).values())).loop
        is_clean = written.is_step_over and not written.leaves_out  # or its fault is passed over
        return RescueDetails(
            str(Path(loop.folder, written.name)),
            str(existing_folder(Path(loop.folder))),
            loop.resume_parameter,
            seconds,
            is_at_end=order.wish != "save",
            is_progress=written.step >= _PROGRESS_STEPS and is_clean,
            leaves_out=written.leaves_out,
            without_random=written.without_random,
            has_own_statistics=written.has_own_statistics,
            # Once the job has saved by itself, it is known that these add nothing.
            uncalled=()
            if any(s.files for s in self._services.checkpoints.saves)
            else written.uncalled,
        )
