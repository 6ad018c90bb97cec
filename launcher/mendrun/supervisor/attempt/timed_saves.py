"""Asks for the timed rescues: on disk for `rescue.every`, and else in memory."""

import time
from contextlib import suppress

from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.rescue_store import RescueStore
from mendrun.checkpoints.save import Save
from mendrun.hardware.memory import available_memory
from mendrun.policy.schema import Policy
from mendrun.policy.units import duration_text
from mendrun.probe.protocol import CHANGED_MEANWHILE, LOOP_HAS_ENDED, snapshot_files
from mendrun.record.journal import Journal
from mendrun.rescue import memory
from mendrun.rescue.choice import has_proved_exact
from mendrun.rescue.node import NodeRescue
from mendrun.rescue.schedule import Schedule
from mendrun.rescue.stages import DIED_MEANWHILE

_BYTES_A_SECOND = 4e9  # by which the pause for a first snapshot is guessed
_LOOK_AHEAD_SECONDS = 5.0  # for getting the first one's memory
_SMALL_BYTES = 2**23


def has_spare_memory(store: RescueStore, estimate: int) -> bool:
    spare = store.memory.spare_size
    held = store.memory.size - spare
    return memory.has_room(store.size_in_memory(estimate), held, available_memory() + spare)


class TimedSaves:
    """Keeps the time on the node with rank 0, since that sees every save of the job's own."""

    def __init__(
        self,
        rescue: NodeRescue,
        *,
        policy: Policy,
        journal: Journal,
        checkpoints: CheckpointManager,
    ) -> None:
        self._rescue = rescue
        self._journal = journal
        self._checkpoints = checkpoints
        self._every = policy.rescue.every
        self._is_copied = bool(self._every and policy.rescue.dir)  # and the job's own are not
        self._uses_memory = policy.rescue.memory and not self._every
        self._schedule = Schedule(self._every)
        self._was_dropped = False  # the last one
        self._asked_at: float | None = None  # for a snapshot in memory that is under way

    def on_concluded(self, save: Save | None) -> None:
        """The job trains while one in memory is copied and verified, so that time counts."""
        asked_at = self._asked_at
        self._asked_at = None
        if not self._rescue.order.problem.endswith(CHANGED_MEANWHILE):
            self._schedule.restart(asked_at or time.monotonic())
        if save and save.rescue:
            self._was_dropped = False
            self._schedule.note_cost(save.rescue.seconds)

    def on_dropped(self, problem: str) -> None:
        order = self._rescue.order
        # One that was not even begun may have met a skipped update, or a rank's death.
        was_dropped, self._was_dropped = self._was_dropped, True
        is_unready = order.in_memory and not order.step_end
        if is_unready or problem.endswith((LOOP_HAS_ENDED, CHANGED_MEANWHILE, DIED_MEANWHILE)):
            return  # that passes, or is reported as the attempt's failure
        if order.in_memory:
            self._give_up(problem)
        elif order.step_end or was_dropped:
            self._journal.warn(f"A timed save was not made: {problem}.")

    def on_own_save(self) -> None:
        """The job's own saves stand in for timed ones once one has proved exact."""
        if has_proved_exact(self._checkpoints.saves.own) and not self._is_copied:
            self._schedule.restart(time.monotonic())

    def check_memory(self) -> None:
        held = self._checkpoints.rescues.memory.size
        if held and memory.must_give_up(held, available_memory()):
            self._give_up("the job needs the memory")
            self._checkpoints.rescues.give_up_memory()

    def save_if_due(self) -> None:
        now = time.monotonic()
        ranks = self._rescue.ranks
        loop = ranks.loop
        self._schedule.start(now)
        if not (loop and ranks.are_training):
            return
        in_memory = self._uses_memory and ranks.take_snapshots
        if in_memory and not self._schedule.has_saved:
            self._expect_cost()
        if in_memory and self._needs_memory(now):
            self._get_memory()
        seconds = self._elapsed_interval(now)
        is_ready = self._every or (in_memory and not self._checkpoints.rescues.memory.is_filling)
        if seconds and is_ready and loop.rank == 0:
            self._journal.event("timed_save", every=duration_text(round(seconds)))
            self._rescue.ask_for("save", now, in_memory)
            self._asked_at = now if in_memory else None

    def _elapsed_interval(self, now: float) -> float | None:
        attempts = self._journal.summary.attempts
        run_seconds = sum((a.ended or time.time()) - a.started for a in attempts if a.started)
        failures = self._schedule.count_failures(a.steps_lost for a in attempts if a.cause)
        return self._schedule.elapsed_interval(now, run_seconds, failures)

    def _needs_memory(self, now: float) -> bool:
        """A survivor may need it at any time. Of two snapshots, the older soon leaves its own."""
        held = sum(save.is_in_memory for save in self._checkpoints.saves.rescues)
        ahead = 0.0 if held else _LOOK_AHEAD_SECONDS
        return held == 1 or self._elapsed_interval(now + ahead) is not None

    def _get_memory(self) -> None:
        store = self._checkpoints.rescues
        ranks = self._rescue.ranks
        size = store.size_in_memory(ranks.snapshot_size) // len(ranks.all)
        if size > _SMALL_BYTES and has_spare_memory(store, ranks.snapshot_size):
            with suppress(OSError):
                names = [snapshot_files(rank.loop.rank)[1] for rank in ranks.all.values()]
                store.memory.make_spares(names, size)

    def _expect_cost(self) -> None:
        """Go by an earlier attempt's snapshot, or else by the size."""
        saves = self._checkpoints.saves.rescues
        known = [save.rescue.seconds for save in saves if save.rescue and save.is_in_memory]
        ranks = self._rescue.ranks
        self._schedule.guessed_cost = ranks.snapshot_size / len(ranks.all) / _BYTES_A_SECOND
        if known:
            self._schedule.note_cost(min(known))

    def _give_up(self, why: str) -> None:
        self._checkpoints.rescues.memory.stop_reuse()
        if self._uses_memory:
            self._uses_memory = False
            text = f"No more snapshots are kept in memory: {why}."
            self._journal.tell("not_rescued", text)
