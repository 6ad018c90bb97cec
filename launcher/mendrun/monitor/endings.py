"""Says when an attempt is over, and whether one that has exited with 0 has failed all the same."""

import math
import signal
from collections.abc import Callable
from dataclasses import dataclass

from mendrun.job.job import Job
from mendrun.monitor.workers import Worker, Workers

# The launcher's own report is worth a short wait, but not its 30 s of grace for stuck ranks.
_AFTER_DEATH = 2.0
_AFTER_EXCEPTION = 30.0


@dataclass(frozen=True)
class AttemptFacts:
    """Says how a running attempt stands, apart from its workers."""

    now: float
    command_status: int | None = None  # once the command has exited
    has_living_ranks: bool = True
    is_direct: bool = True  # a shell script may go on after a failed launch; a launcher never does
    may_end_job: bool = True  # not if mendrun only observes it, or its monitoring has failed
    has_alarm: bool = False
    wants_relaunch: bool = False
    is_at_terminal: bool = False
    is_rescuing: bool = False
    seconds_since_rescue: float = math.inf


def is_over(workers: Workers, facts: AttemptFacts, ask_other_nodes: Callable[[], bool]) -> bool:
    """Say whether to end the attempt. The other nodes are asked only if nothing here decides."""
    if facts.command_status is not None:
        # Workers can outlive a launcher that was killed, or that put them in the background.
        return facts.command_status != 0 or not facts.has_living_ranks or ask_other_nodes()
    if not facts.may_end_job:
        return False
    has_lost_a_rank = any(_is_lost(rank, workers, facts) for rank in workers.ranks)
    return facts.has_alarm or facts.wants_relaunch or has_lost_a_rank or ask_other_nodes()


def _is_lost(rank: Worker, workers: Workers, facts: AttemptFacts) -> bool:
    if rank.status and rank.failed and facts.is_direct:
        was_killed = rank.status < 0 and rank.status != -signal.SIGTERM
        return was_killed or facts.now > rank.gone_at + _AFTER_DEATH
    # Stuck on its way out; but at a terminal, it may be sitting in a debugger.
    waited = min(facts.now - rank.crashed_at, facts.seconds_since_rescue)
    is_stuck = rank.is_alive and waited > _AFTER_EXCEPTION and not facts.is_rescuing
    return is_stuck and not (facts.is_at_terminal or workers.driver_of(rank))


def wants_relaunch(job: Job, made_progress: bool) -> bool:
    """Say whether an investigation has passed the failure, and would slow the rest of the run."""
    is_slow = job.investigation is not None and job.investigation.kind != "nonfinite"
    return is_slow and made_progress


def has_failed_inside(workers: Workers) -> bool:
    """Look for a failure that a shell script, or a pipe into tee, has hidden with its exit 0."""
    launcher = workers.lead and workers.parent(workers.lead)
    inside = [*workers.ranks, *([launcher] if launcher and launcher.is_launcher else [])]
    inside = [worker for worker in inside if not _is_drivers_business(worker, workers)]
    has_finished = any(worker.has_finished for worker in workers.all)
    # A wrapper may take the status of a script that was killed before mendrun can read it.
    has_died = any(w.step and w.died_unseen and workers.driver_of(w) for w in inside)
    return has_died or any(w.failed and not (has_finished and _is_ended_helper(w)) for w in inside)


def _is_drivers_business(worker: Worker, workers: Workers) -> bool:
    """Say whether it is a worker of a program that is judged by its own exit, as Ray is.

    One that only wraps a script, and passes over its failure, is not.
    """
    driver = workers.driver_of(worker)
    if driver is None:
        return False
    trained = [other for other in workers.all if other.step and not other.is_helper]
    has_had_others = any(other not in workers.ranks or other.has_finished for other in trained)
    # Further down, an exit code may be the answer to a SIGTERM at the program's own shutdown.
    has_failed = (worker.status or 0) > 0 or len(trained) <= 1
    return has_had_others or not (worker.crash or (has_failed and workers.parent(worker) is driver))


def _is_ended_helper(worker: Worker) -> bool:
    """Recognise a process that was ended as by `python monitor.py &` and `kill $!`."""
    was_told_to_end = worker.status in (-signal.SIGTERM, -signal.SIGKILL) and not worker.crash
    return was_told_to_end and worker.rank is None and not (worker.step or worker.is_launcher)
