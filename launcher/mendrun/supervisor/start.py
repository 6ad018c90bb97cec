"""Sets a run up, or takes an unfinished one up again, and sees it through."""

import os
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from mendrun.checkpoints.hold import HoldStore
from mendrun.checkpoints.layout import Layout
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.cluster.cluster import UNNAMED, RendezvousError
from mendrun.cluster.rendezvous import Rendezvous, rendezvous_of
from mendrun.diagnosis.catalogue import Catalogue
from mendrun.errors import UsageError
from mendrun.hardware.health import HealthWatch
from mendrun.hardware.types import Hardware
from mendrun.job.digest import job_digest
from mendrun.job.job import Changes, Job
from mendrun.job.launchers import Launch
from mendrun.notify.connect import add_receivers, connect, speaks_for_job
from mendrun.policy.ladders import History, log_patterns
from mendrun.policy.schema import Policy
from mendrun.process.commands import PolicyCommands
from mendrun.process.head_start import HeadStart
from mendrun.process.helper import Helper
from mendrun.process.signals import Signals
from mendrun.record import departed_nodes
from mendrun.record.folder import RunFolder, open_run_folder
from mendrun.record.journal import Journal
from mendrun.record.last_run import open_last_run
from mendrun.record.requests import open_requests
from mendrun.record.summary import Summary
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Stop
from mendrun.schedulers.scheduler import FinishedRun
from mendrun.schedulers.table import hand_over
from mendrun.schedulers.tasks import Task, task_of
from mendrun.supervisor import announce, join
from mendrun.supervisor.launch.next_plan import remove_kept_states
from mendrun.supervisor.launch.standby import Standby
from mendrun.supervisor.loop import supervise
from mendrun.supervisor.nodes import Nodes
from mendrun.supervisor.outcome.resume_point import waiter
from mendrun.supervisor.remote.download import CannotStart, fetch_if_newer
from mendrun.supervisor.remote.store import RemoteStore
from mendrun.supervisor.remote.uploads import RescueUploads
from mendrun.supervisor.services import Services
from mendrun.supervisor.setup_history import SetupHistory
from mendrun.supervisor.state_file import StateFile, UnfinishedRun, read_state, with_stored


@dataclass(frozen=True)
class RunRequest:
    """Holds what the command line asks for."""

    job: Job
    policy: Policy
    hardware: Hardware
    folder: Path | None = None
    observe: bool = False
    drill: bool = False
    resume: bool = False
    hash_seed: str = ""  # the value that mendrun has given PYTHONHASHSEED, if the user gave none


def run_job(request: RunRequest, head_start: HeadStart) -> int:
    rendezvous = rendezvous_of(request.job.launch, request.policy.cluster)
    launch = request.job.launch
    task = None if rendezvous else task_of(launch, os.environ)
    node = _node_name(launch, rendezvous, task)
    journal, unfinished = _open_record(request, node, head_start.console.say)
    services = _services(request, journal, rendezvous, task, head_start)
    add_receivers(journal, request.policy, request.job, lambda: _speaks_for_job(launch, services))
    try:
        unfinished = _fetch_if_newer(unfinished, request, services)
        job = request.job
        state = RunState(drill=request.drill)
        if unfinished:
            job = with_stored(job, unfinished.job)
            state = unfinished.state
            if task and state.nodes > 1:
                services.nodes.connect_tasks()
            services.checkpoints.continue_from(unfinished.tracked)
            job = replace(job, since_trail=Changes(is_rerun=True, is_forced=request.resume))
        if request.resume:
            job, state = _forced(job, state, services.checkpoints)
        _keep_hash_seed(request.hash_seed, services.checkpoints)
        stop = supervise(job, replace(state, bf16=request.hardware.bf16), services)
    except RendezvousError as error:
        stop = join.without_others(error, journal)
    except CannotStart as error:
        stop = Stop("stopped", error.code, str(error))
    except Exception as error:  # no job is running by now, and the record must still be closed
        journal.internal_error(error, "The job was not restarted")
        stop = Stop("stopped", 1, f"mendrun could not go on: {error}")
    _close(stop, services)
    return stop.code


def _fetch_if_newer(
    local: UnfinishedRun | None, request: RunRequest, services: Services
) -> UnfinishedRun | None:
    """Only the leader looks in `rescue.dir`, as the others share a disk with it."""
    store = services.uploads.store
    rendezvous = services.cluster.rendezvous
    if store is None or (rendezvous and not rendezvous.may_lead()):
        return local
    fetched = fetch_if_newer(store, local, request.resume, services.journal, services.checkpoints)
    if fetched:
        services.uploads.note_download(fetched.tracked)
    return fetched or local


def _forced(job: Job, state: RunState, checkpoints: CheckpointManager) -> tuple[Job, RunState]:
    """Refill the budget and offer a refused rescue, since the user has looked at the failure."""
    checkpoints.rescues.offer_refused()
    state = replace(state, history=History(), failed_step=None, numbers_failed=False)
    return job.with_remedies(no_rescue=False, no_snapshots=False), state


def _keep_hash_seed(drawn: str, checkpoints: CheckpointManager) -> None:
    if drawn:
        checkpoints.trainings.hash_seed = checkpoints.trainings.hash_seed or drawn
        os.environ["PYTHONHASHSEED"] = checkpoints.trainings.hash_seed


def _open_record(
    request: RunRequest, node: str | None, say: Callable[[str], None]
) -> tuple[Journal, UnfinishedRun | None]:
    job = request.job
    digest = job_digest(request.job.program)
    problem = None
    try:
        folder, is_unfinished = _open_folder(request, digest, node)
    except OSError as error:
        folder = _temporary_folder()
        is_unfinished = False
        problem = f"The run folder cannot be written ({error}), so the record is in {folder.path}."
    unfinished = _read_unfinished(folder) if is_unfinished and not request.observe else None
    summary = unfinished.summary if unfinished else Summary()
    summary.outcome = "running"
    summary.exit_code = None
    summary.explanation = "The job is running."
    summary.job = digest
    summary.command = list(job.launch.command)
    summary.hardware = request.hardware.describe()
    for earlier in open_requests(folder):  # it was meant for the last mendrun
        earlier.withdraw()
    journal = Journal(folder, summary, say)
    connect(journal, request.policy, job)
    journal.event("start", pid=os.getpid(), hardware=summary.hardware)
    if problem:
        journal.warn(problem)
    return journal, unfinished


def _open_folder(request: RunRequest, digest: str, node: str | None) -> tuple[RunFolder, bool]:
    try:
        if request.resume:
            return open_last_run(request.folder, request.job.program.name, digest, node), True
    except UsageError:
        if not request.policy.rescue.dir:  # or else the run may be there
            raise
    return open_run_folder(request.folder, digest, node, request.job.launch.has_spare_rank)


def _node_name(launch: Launch, rendezvous: Rendezvous | None, task: Task | None) -> str | None:
    """Return the name by which a node finds its own files again: its rank, if that is fixed."""
    if rendezvous is None and launch.nnodes[1] == 1:
        return str(task.rank) if task else None
    rank = launch.node_rank if launch.nnodes[1] > 1 else None
    return socket.gethostname() if rank is None else str(rank)


def _temporary_folder() -> RunFolder:
    with suppress(OSError):
        return open_run_folder(Path(tempfile.mkdtemp(prefix="mendrun-")), "", None)[0]
    return RunFolder(Path(os.devnull))  # nothing can be written anywhere, and the job still runs


def _read_unfinished(folder: RunFolder) -> UnfinishedRun | None:
    with suppress(OSError, ValueError):  # killed before it had anything to remember
        summary = TypeAdapter(Summary).validate_python(folder.read_summary())
        return UnfinishedRun(summary, *read_state(folder.state)) if summary.attempts else None
    return None


def _services(
    request: RunRequest,
    journal: Journal,
    rendezvous: Rendezvous | None,
    task: Task | None,
    head_start: HeadStart,
) -> Services:
    policy = request.policy
    signals = Signals(policy.signals.ending)
    checkpoints = _checkpoint_manager(request, journal)
    if request.observe:  # each node then watches only itself
        rendezvous = None
        task = None
    nodes = Nodes(rendezvous, task, policy=policy, signals=signals, checkpoints=checkpoints)
    wants_standby = policy.standby and policy.restarts.max > 0 and not request.observe
    standby = Standby(wants_standby, request.hardware, journal, nodes.cluster, signals, head_start)
    state_file = StateFile(journal, checkpoints)
    place = policy.rescue.dir if policy.rescue.enabled and not request.observe else None
    uploads = RescueUploads(
        RemoteStore(place, request.job.program, signals) if place else None,
        policy.rescue.timeout,
        journal=journal,
        checkpoints=checkpoints,
        state_file=state_file,
        nodes=nodes,
    )
    return Services(
        policy=policy,
        hardware=request.hardware,
        health=HealthWatch(request.hardware),
        journal=journal,
        history=SetupHistory(request.job, request.hardware, journal),
        state_file=state_file,
        uploads=uploads,
        checkpoints=checkpoints,
        wait_for_verdict=waiter(checkpoints.verifier, signals, head_start.console),
        nodes=nodes,
        standby=standby,
        commands=PolicyCommands(signals),
        console=head_start.console,
        signals=signals,
        catalogue=_catalogue_loader(policy),
        observe=request.observe,
    )


def _checkpoint_manager(request: RunRequest, journal: Journal) -> CheckpointManager:
    settings = request.policy.checkpoints
    ledger = Ledger(journal.folder.ledger)
    layout = Layout(request.job.spellings, ledger)
    if settings.dir:
        layout.output_folders.add(Path(settings.dir).absolute())
    return CheckpointManager(
        ledger=ledger,
        layout=layout,
        store=HoldStore(journal.folder.path),
        verifier=Verifier(Helper, rate=settings.verify_rate),
        warn=journal.warn,
        holding=settings.hold and not request.observe,
    )


def _speaks_for_job(launch: Launch, services: Services) -> bool:
    cluster = services.cluster
    if cluster.rendezvous and cluster.node_id is not None:
        return cluster.node_id == 0
    if cluster.rendezvous and cluster.rendezvous.leads is not None:
        return cluster.rendezvous.leads
    return speaks_for_job(launch, services.journal.folder)


def _catalogue_loader(policy: Policy) -> Callable[[], Catalogue]:
    load = cache(lambda: Catalogue.load(policy.signatures, log_patterns(policy)))
    lock = threading.Lock()  # the log's thread asks too

    def catalogue() -> Catalogue:
        with lock:
            return load()

    return catalogue


def _close(stop: Stop, services: Services) -> None:
    journal = services.journal
    signals = services.signals
    policy = services.policy
    was_asked_to_stop = any(each.kind == "stop" for each in open_requests(journal.folder))
    services.standby.drop()
    announce.finish(journal, stop)
    services.cluster.close(stop.code)
    journal.close()
    services.state_file.store()
    services.checkpoints.rescues.use_rank_copies(None)
    services.checkpoints.close()
    if stop.outcome == "succeeded":
        remove_kept_states(journal.folder)
    if stop.outcome == "succeeded" and services.cluster.rendezvous and services.cluster.leads:
        departed_nodes.close_records(journal.folder, journal.summary)
    services.health.close()
    services.uploads.close()

    def pause(seconds: float) -> None:
        signals.take()  # an earlier signal must not cut the pause short
        signals.pause(seconds)

    cluster = services.cluster
    bad_nodes = services.state_file.state.bad_nodes
    finished = FinishedRun(
        journal=journal,
        slurm=policy.slurm,
        kubernetes=policy.kubernetes,
        observe=services.observe,
        signal=signals.first_ending,
        gpu_failed=cluster.machine in stop.faulty_nodes,
        bad_nodes=tuple(name for name in bad_nodes if not name.startswith(UNNAMED)),
        is_unused=stop.is_this_node_only or cluster.is_spare or cluster.was_dropped,
        pause=pause,
        flush=services.console.flush,
        is_stop_requested=signals.is_stop_requested or was_asked_to_stop,
    )
    hand_over(finished)
    services.commands.close()
    journal.folder.lease.release()
    services.console.flush()
