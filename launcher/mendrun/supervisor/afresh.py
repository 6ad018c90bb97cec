"""Starts a run again from nothing, when its job turns out to have changed."""

from dataclasses import replace

from mendrun.job.job import Changes, Job, Observed, Remedies
from mendrun.recovery.resume import refusal_to_start_afresh
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Decision, Restart
from mendrun.supervisor.services import Services


def start_afresh(job: Job, result: AttemptResult, state: RunState, services: Services) -> Decision:
    """Forget the old job's remedies and checkpoints, and keep its files."""
    assert result.diagnosis is not None
    journal = services.journal
    checkpoints = services.checkpoints
    journal.attempt.resumed_from = None
    if stop := refusal_to_start_afresh(services.policy, job, result):
        return stop
    journal.warn(f"{result.diagnosis.explanation} It starts afresh, and the old files are kept.")
    journal.summary.tracker_runs = []
    journal.summary.skipped_steps = []
    services.standby.drop()
    checkpoints.kept.keep()
    for rescue in checkpoints.saves.rescues:
        checkpoints.rescues.leave_folder(rescue.main.path)
    checkpoints.start_over()
    checkpoints.abandoned.clear()
    checkpoints.trainings.clear()
    checkpoints.past_paths.clear()
    job = replace(job, remedies=Remedies(), resume=None, observed=Observed(), since_trail=Changes())
    state = RunState(nodes=state.nodes, bf16=state.bf16, drill=state.drill)
    return Restart(job, state, "the job has changed")
