"""Takes this node through each stage of one rescue. `leader.py` says which stage it is."""

from dataclasses import dataclass, replace
from pathlib import Path

from mendrun.checkpoints.save import Save
from mendrun.probe.protocol import LOOP_HAS_ENDED, AskOffer, EndRescue, WriteRescue
from mendrun.rescue.messages import NOTHING_NEW, Offer, RescueOrder
from mendrun.rescue.ranks import RankLoop, RescueRanks, first_problem
from mendrun.rescue.work import RescueWork, Written

_ANSWER_SECONDS = 12.0  # a rank waits for its update and for its GPU, 5 s each at most
_STRAGGLER_SECONDS = 1.0  # for the others, once one rank has offered the whole state
_EXCEPTION_SECONDS = 5.0  # for all ranks to come to an exception that one has raised
DIED_MEANWHILE = "died while it saved"
_ROOM_FACTOR = 2.5  # for the rescue, and for the job's own next save with some to spare


@dataclass(frozen=True)
class StageResult:
    """Says that a stage is finished on this node, and how."""

    problem: str = ""
    offer: Offer | None = None


class RescueStages:
    """Serves one order, from its offer to its end."""

    def __init__(self, ranks: RescueRanks, work: RescueWork, now: float) -> None:
        self._ranks = ranks
        self._work = work
        self._began_at = now
        self._folder: Path | None = None
        self._writers: dict[int, RankLoop] | None = None  # once they have been told to write
        self._is_registered = False
        self.asked_at: float | None = None  # for the ranks' offers
        self.save: Save | None = None

    def advance(self, order: RescueOrder, now: float) -> StageResult | None:
        """Do what can be done of the order's stage. None means that it is not finished yet."""
        match order.stage:
            case "offer":
                return self._offer(order, now)
            case "prepare":
                return self._prepare(order)
            case "write":
                return self._write(order)
            case "verify":
                return self._verify(order, now)
            case "done" if not self._is_registered:
                self._register(order, now)
            case "dropped":
                self.abandon()
        return StageResult()

    @property
    def write_problem(self) -> str:
        return first_problem((rank, rank.rescued) for rank in (self._writers or {}).values())

    def abandon(self) -> None:
        self._work.resume_launchers()
        is_writing = any(rank.rescued is None for rank in (self._writers or {}).values())
        self._work.discard(self.save, self._folder if is_writing else None)
        self.save = None

    def _offer(self, order: RescueOrder, now: float) -> StageResult | None:
        ranks = self._ranks
        living = ranks.living.values()
        at_once = order.mode == "now"
        if ranks.loop is None:
            return StageResult("not every rank runs a training loop that can be saved")
        if order.mode == "stop" and not ranks.have_stepped:
            return StageResult(NOTHING_NEW)
        if self.asked_at is None:
            is_early = now < self._began_at + _EXCEPTION_SECONDS
            if at_once and is_early and not (ranks.is_replicated or all(r.waits for r in living)):
                return None
            self.asked_at = now
            ranks.send(ranks.living, AskOffer(order.number, at_once))
        offer = ranks.offer()
        waited = now - self.asked_at
        is_enough = at_once and offer and offer.is_replicated and waited > _STRAGGLER_SECONDS
        if not (all(rank.offered for rank in living) or is_enough or waited > _ANSWER_SECONDS):
            return None
        offer = offer and replace(offer, callbacks=self._work.saving_callbacks())
        return StageResult(first_problem((rank, rank.offered) for rank in living), offer)

    def _prepare(self, order: RescueOrder) -> StageResult:
        loop = self._ranks.loop
        size = self._ranks.snapshot_size
        if loop is None:
            return StageResult()
        try:
            if order.in_memory:
                if order.mode == "save" and not self._work.has_spare_memory(size):
                    return StageResult("too little memory is spare")
                ranks = [rank.loop.rank for rank in self._ranks.all.values()]
                writers = ranks if order.writer is None else [order.writer]
                self._folder = self._work.make_folder_in_memory(order.name, writers)
            else:
                self._folder = self._work.make_folder(Path(loop.folder), order.name)
                free = self._work.free_bytes(self._folder) if order.mode == "save" else None
                if free is not None and free < _ROOM_FACTOR * loop.size:
                    return StageResult(
                        "the disk is nearly full, and the job's own saves come first"
                    )
            if order.writer is not None:
                self._work.copy_random_states(self._folder, list(self._ranks.all))
        except OSError as error:
            return StageResult(f"its folder cannot be written ({error.strerror or error})")
        return StageResult()

    def _write(self, order: RescueOrder) -> StageResult | None:
        if self._writers is None:
            self._writers = self._start_writers(order)
        if order.writer is None and not self._writers:
            return StageResult(LOOP_HAS_ENDED)
        writing = [rank for rank in self._writers.values() if rank.rescued is None]
        if dead := [rank for rank in writing if rank not in self._ranks.living.values()]:
            return StageResult(f"rank {dead[0].loop.rank} {DIED_MEANWHILE}")
        problem = self.write_problem
        is_finished = not writing or (problem and order.mode != "save")
        return StageResult(problem) if is_finished else None

    def _start_writers(self, order: RescueOrder) -> dict[int, RankLoop]:
        ranks = self._ranks
        chosen = {
            w: rank for w, rank in ranks.all.items() if order.writer in (None, rank.loop.rank)
        }
        is_alone = order.writer is not None
        if is_alone:
            self._work.pause_launchers(list(ranks.living))
        if is_alone and chosen and self._folder and ranks.loop:
            self._work.add_lost_ranks(self._folder, ranks.loop.world_size)
        command = WriteRescue(
            id=order.number,
            folder=str(self._folder),
            step_end=order.step_end,
            is_alone=is_alone,
            callbacks=order.callbacks,
            goes_on=order.mode == "save",
            is_snapshot=order.in_memory,
        )
        ranks.send(chosen, command)
        return {rank.loop.rank: rank for rank in chosen.values()}

    def _verify(self, order: RescueOrder, now: float) -> StageResult | None:
        if not self._is_registered:
            self._register(order, now)
            self._ranks.send(self._ranks.living, EndRescue(may_end=False))
        if self.save is None:
            return StageResult("" if self._work.has_other_nodes else "nothing was written")
        if not self._work.has_verdict(self.save):
            return None
        why = self.save.verdict.reason or "it holds no weights"
        return StageResult("" if self.save.is_sound else f"it cannot be verified: {why}")

    def _register(self, order: RescueOrder, now: float) -> None:
        """Hand over what was written here, now that every node has finished writing."""
        self._is_registered = True
        self._work.resume_launchers()
        if self._folder is None:
            return
        writers = self._writers or {}
        written = Written(
            order=order,
            folder=self._folder,
            loop=next((rank.loop for rank in writers.values()), None),
            answers={number: rank.rescued for number, rank in writers.items() if rank.rescued},
            seconds_since_order=now - self._began_at,
        )
        self.save = self._work.register(written)
