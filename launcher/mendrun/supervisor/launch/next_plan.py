"""Makes the Plan of the attempt that is about to begin."""

from dataclasses import replace

from mendrun.job.configs.copies import write_copies
from mendrun.job.job import Job
from mendrun.probe.protocol import Orders
from mendrun.recovery.types import Restart
from mendrun.supervisor.launch.plan import Plan
from mendrun.supervisor.launch.sources import with_changes
from mendrun.supervisor.launch.tracker_runs import runs_to_continue
from mendrun.supervisor.outcome.resume_point import verified_files
from mendrun.supervisor.services import Services


def next_plan(restart: Restart, services: Services) -> Plan:
    folder, number = services.journal.folder, len(services.journal.summary.attempts)
    job, trainings = with_changes(restart.job, services.checkpoints), services.checkpoints.trainings
    orders = Orders(
        seed=trainings.seed_for_launch(),
        remedies=job.remedy_marks(services.cluster.size),
        random_states=str(folder.private / f"random-{trainings.seed:x}"),
        ledger=str(folder.ledger),
        held_markers=str(services.checkpoints.store.markers),
        record_imports=services.policy.standby,
        rescue_signals=services.rescue_signals if _may_rescue(restart, services) else None,
        tracker_runs=runs_to_continue(services.journal, services.policy),
    )
    dropped = {*services.journal.summary.skipped_steps} - {*restart.job.remedies.live.skipped_steps}
    return Plan(
        _for_these_nodes(job, number, services),
        write_copies(restart.job, folder.configs(number)),
        services.hardware.blocking_variable,
        orders,
        restarts=number - 1,
        is_rehearsal=restart.is_rehearsal,
        has_trained=bool(trainings.known),
        verified=verified_files(restart.job, services.checkpoints),
        drops_left=max(0, services.policy.numerics.max_skipped - len(dropped)),
    )


def _may_rescue(restart: Restart, services: Services) -> bool:
    profile = restart.job.profile
    can_resume = not (profile and profile.cannot_resume) or services.policy.checkpoints.resume
    is_off = services.why_no_rescue or restart.job.remedies.no_rescue or restart.is_rehearsal
    return bool(can_resume and not is_off)


def _for_these_nodes(job: Job, number: int, services: Services) -> Job:
    """mendrun settles who takes part, so torchrun neither waits for more nor lets any in."""
    launch, rendezvous = job.launch, services.cluster.rendezvous
    if rendezvous and rendezvous.is_elastic:
        launch = launch.with_option("nnodes", str(services.cluster.size))
    return replace(job, launch=launch.for_attempt(number)) if rendezvous else job
