"""Remembers the job's runs in W&B and MLflow, so that a later attempt can continue them."""

from mendrun.monitor.workers import Worker
from mendrun.policy.schema import Policy
from mendrun.probe.protocol import TrackerRun
from mendrun.record.journal import Journal

_MOST_RUNS = 256  # of one process, in one tracker


def runs_to_continue(journal: Journal, policy: Policy) -> tuple[TrackerRun, ...]:
    """`wandb.group` asks for a run for each attempt."""
    runs = [TrackerRun(**run) for run in journal.summary.tracker_runs if _is_whole(run)]
    wanted = [run for run in runs if not (run.tracker == "wandb" and policy.wandb.group)]
    return tuple(wanted) if policy.trackers.same_run else ()


def _is_whole(run: dict[str, str]) -> bool:
    return run.keys() == set(TrackerRun._fields)


class TrackerRuns:
    """Keeps in the summary, for each program and rank, the runs of its latest process."""

    def __init__(self, journal: Journal, earlier: tuple[TrackerRun, ...]) -> None:
        self._journal = journal
        self._earlier = {run.id for run in earlier}
        self._owners: dict[tuple[str, str], Worker] = {}
        self._ambiguous: set[tuple[str, str]] = set()
        self._runs: dict[tuple[str, str], list[TrackerRun]] = {}
        for run in earlier:
            self._runs.setdefault((run.tracker, run.process), []).append(run)

    def see(self, worker: Worker, run: TrackerRun) -> None:
        key = (run.tracker, run.process)
        if run.state == "finished":
            self._runs[key] = [run if r.id == run.id else r for r in self._runs.get(key, ())]
            return self._store()
        owner = self._owners.get(key)
        self._owners[key] = worker
        if owner is not worker:
            self._runs[key] = []
        # Two copies of one program run side by side, and a restart could mix their runs up.
        if owner is not None and owner is not worker and owner.is_alive:
            self._ambiguous.add(key)
        if key not in self._ambiguous and len(self._runs[key]) < _MOST_RUNS:
            self._runs[key].append(run)
        if run.id in self._earlier:
            self._journal.tell("tracker", f"The job goes on with its {run.tracker} run {run.id}.")
        return self._store()

    def forget(self, finished: list[Worker]) -> None:
        """A shell script has gone on to its next training, which must get runs of its own."""
        if over := [key for key, owner in self._owners.items() if owner in finished]:
            for key in over:
                del self._owners[key], self._runs[key]
            self._store()

    def _store(self) -> None:
        runs = [run._asdict() for runs in self._runs.values() for run in runs]
        self._journal.summary.tracker_runs = runs
        self._journal.save()
