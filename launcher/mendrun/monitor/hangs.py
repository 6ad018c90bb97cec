"""Tells a hang from a long pause: compiling, evaluating and saving all show signs of life."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.monitor.actions import (
    Action,
    Alarm,
    Detector,
    ForceStack,
    ProcessUsage,
    Send,
    ShowStacks,
    Usage,
)
from mendrun.monitor.ranks.collectives import Standstill
from mendrun.monitor.ranks.stacks import describe_stacks, is_waiting
from mendrun.monitor.workers import Worker, Workers
from mendrun.policy.units import duration_text
from mendrun.probe.protocol import DumpStack, Message, Stack, Step

AUTO_TIMEOUT = 30 * 60.0
_EARLIEST_WARNING = 45.0
# A stopped process, a rank that has left or a dead build's lock will not mend by itself.
_CERTAIN_AFTER = 45.0
_MISMATCH_AFTER = 10.0  # nor will two ranks that are in different collectives
_LONGEST_INTERVAL = 5.0
_BUSY = 0.05  # of a core
_FEW_BYTES, _MANY_BYTES = 256, 2**18

_Stacks = Mapping[Worker, Stack]


class HangDetector(Detector):
    """Samples the processes during a pause, and compares their stacks and their use of the CPU."""

    def __init__(self, timeout: float, now: float, may_force_stacks: bool = True) -> None:
        self._timeout, self._may_force_stacks = timeout, may_force_stacks
        self._interval = self._span = min(timeout / 6, _LONGEST_INTERVAL)
        # Output is enough to be left alone. Only work, or a new stack, also spares the warning.
        self._moved_at = self._wrote_at = self._checked_at = self._sampled_at = now
        self._heard_at = -math.inf  # when any node of the job was last active
        self._stepped_at: float | None = None
        self._longest_pause = 0.0
        self._warned = False
        self._answers: dict[Worker, Stack] = {}
        self._seen: dict[Worker, set[tuple[str, ...]]] = defaultdict(set)
        self._processes: Mapping[int, ProcessUsage] = {}
        self._busy: set[int] = set()
        self._asked: set[Worker] = set()
        self._unanswered: set[Worker] = set()  # for a whole interval
        self._verdict: str | None = None  # while the last stacks are being forced
        self.stale_lock: str | None = None
        self.standstill: Standstill | None = None  # as all nodes' flight recorders show it

    @property
    def awaited_locks(self) -> set[str]:
        return {answer.lock for answer in self._answers.values() if answer.lock}

    def wants_sample(self, now: float) -> bool:
        return now - max(self._moved_at, self._sampled_at) >= self._interval

    def is_active(self, last_output: float, now: float) -> bool:
        """As far as this node's own processes show. Samples come one interval apart."""
        return now - max(self._moved_at, self._wrote_at, last_output) < 2 * self._span

    def on_message(self, worker: Worker, message: Message, now: float) -> Sequence[Action]:
        if isinstance(message, Step):
            self._stepped(now)
        elif isinstance(message, Stack):
            self._answered(worker, message, now)
        return ()

    def _stepped(self, now: float) -> None:
        self._longest_pause = max(self._longest_pause, now - (self._stepped_at or now))
        self._stepped_at = self._moved_at = now
        if self._processes:
            self._processes, self._answers, self._warned = {}, {}, False
            self._seen.clear()

    def _answered(self, worker: Worker, answer: Stack, now: float) -> None:
        self._asked.discard(worker)
        if previous := self._answers.get(worker):
            moving = answer.frames != previous.frames and worker.os_pid in self._busy
            if answer.frames not in self._seen[worker] or moving or answer.work != previous.work:
                self._moved_at = now
        self._answers[worker] = answer
        self._seen[worker].add(answer.frames)

    def on_tick(self, workers: Workers, usage: Usage, now: float) -> Iterator[Action]:
        # Time for which mendrun itself was suspended or blocked is not the job's silence.
        was_away = not 0 <= now - self._checked_at <= max(2.0, self._interval * 2)
        if was_away or usage.output_is_blocked:
            self._moved_at = self._wrote_at = now
            self._sampled_at = min(self._sampled_at, now)
        self._checked_at = now
        if usage.any_node_is_active and not self.is_active(usage.last_output, now - 2):
            self._heard_at = now  # it is no echo of this node's own report
        if self._verdict:
            yield from self._raise_alarm(workers, self._verdict)
        elif usage.processes is not None and self.wants_sample(now):
            yield from self._sample(workers, usage.processes, now)
            yield from self._judge(workers, usage, now)

    def _sample(
        self, workers: Workers, processes: Mapping[int, ProcessUsage], now: float
    ) -> Iterator[Action]:
        # An interpreter that is shutting down cannot answer, however busy it is.
        askable = [w for w in workers.living if w.can_answer and w.exited_at == math.inf]
        answering = {worker.os_pid for worker in askable}
        before, elapsed = self._processes, now - self._sampled_at
        self._processes, self._sampled_at, self._busy = processes, now, set()
        for pid, new in processes.items() if before else ():
            old = before.get(pid, ProcessUsage())
            if new.cpu_seconds - old.cpu_seconds > _BUSY * elapsed:
                self._busy.add(pid)
            # A stuck collective spins, so a worker's CPU time alone proves nothing.
            is_worker, written = pid in answering, new.bytes_written - old.bytes_written
            traffic = max(written, new.bytes_read - old.bytes_read if is_worker else 0)
            if traffic >= _MANY_BYTES or (pid in self._busy and not is_worker):
                self._moved_at = now
            elif is_worker and written >= _FEW_BYTES:
                self._wrote_at = now
        self._unanswered = self._asked.intersection(askable)
        for worker in askable:
            if worker not in self._asked:
                self._asked.add(worker)
                yield Send(worker, DumpStack())

    def _stacks(self, workers: Workers) -> _Stacks:
        return {worker: self._answers.get(worker, Stack(())) for worker in workers.living}

    def _judge(self, workers: Workers, usage: Usage, now: float) -> Iterator[Action]:
        stacks = self._stacks(workers)
        if any("bdb.py" in frame for stack in stacks.values() for frame in stack.frames):
            return  # someone is debugging it
        silence = now - max(self._moved_at, self._wrote_at, usage.last_output, self._heard_at)
        is_long = silence >= min(self._timeout, _CERTAIN_AFTER)
        certain = self._certain_cause(workers, stacks, usage) if is_long else None
        if silence >= _MISMATCH_AFTER:
            certain = certain or self._own_mismatch(workers)
        if not certain and silence < self._timeout:
            yield from self._warn(stacks, now - max(self._moved_at, self._heard_at))
            return
        pause = duration_text(round(silence))
        self._verdict = (
            f"No step, output, file write or change of stack for {pause}.\n{certain or ''}"
        )
        if self._unanswered and self._may_force_stacks:
            yield from map(ForceStack, self._unanswered)
        else:
            yield from self._raise_alarm(workers, self._verdict)

    def _raise_alarm(self, workers: Workers, verdict: str) -> Iterator[Action]:
        self._verdict, self._timeout = None, math.inf
        self._interval = math.inf  # under --mend-observe the job goes on, and once is enough
        rank, lines = describe_stacks(self._stacks(workers))
        text, _, certain = verdict.partition("\n")
        details = frozenset({"stale_lock"} if self.stale_lock else ())
        if (found := self.standstill) and certain in ("", found.explanation):
            rank, certain, lines = found.rank, found.explanation, [*lines, *found.lines]
            details |= {"mismatch"} if found.is_mismatch else set()
        explanation = f"{text} {certain or (lines[0] if lines else '')}".strip()
        yield ShowStacks(tuple(lines))
        yield Alarm(Diagnosis("hang", explanation, "", tuple(lines), details, rank))

    def _warn(self, stacks: _Stacks, pause: float) -> Iterator[Action]:
        is_unusual = pause >= max(_EARLIEST_WARNING, 10 * self._longest_pause)
        if is_unusual and self._stepped_at and not self._warned:
            self._warned = True
            text = (
                f"Warning: No step or change of stack for {duration_text(round(pause))}. The job"
                f" counts as hung after {duration_text(self._timeout)} with no output either."
            )
            text += f" {self.standstill.explanation}" if self.standstill else ""
            yield ShowStacks(tuple(describe_stacks(stacks)[1]), text)

    def _own_mismatch(self, workers: Workers) -> str | None:
        """The node that has the odd rank raises the alarm, so that the failure is put there."""
        found = self.standstill
        is_own = found and found.is_mismatch and any(w.rank == found.rank for w in workers.living)
        return found.explanation if found and is_own else None

    def _certain_cause(self, workers: Workers, stacks: _Stacks, usage: Usage) -> str | None:
        for worker in stacks:
            if self._processes.get(worker.os_pid, ProcessUsage()).is_stopped:
                return f"The process of {worker.label} is stopped (SIGSTOP)."
            lock = self._answers.get(worker, Stack(())).lock
            if lock in usage.stale_locks:
                self.stale_lock = lock
                return f"It waits for {lock}, which an earlier extension build left behind."
        leaving = [worker for worker in stacks if worker.leaves_with]
        if leaving and all(w in leaving or is_waiting(stack) for w, stack in stacks.items()):
            return f"{leaving[0].label.capitalize()} is stuck in destroy_process_group."
        left = [worker for worker in workers.ranks if not worker.is_alive]
        left = [
            worker for worker in left if not workers.driver_of(worker) or worker.program == "-c"
        ]
        deadlocked = {worker for worker in self._unanswered if worker.os_pid not in self._busy}
        if left and stacks and all(w in deadlocked or is_waiting(s) for w, s in stacks.items()):
            return f"{left[0].label.capitalize()} has exited, and the others are stuck."
        return None
