"""How an attempt ended on this node, and whether a run that has ended well is verified."""

import signal
import time
from dataclasses import replace
from pathlib import Path

from mendrun import exits
from mendrun.checkpoints.choose import close_saves, read_unread
from mendrun.checkpoints.save import Save
from mendrun.checkpoints.verifying.last_check import unusable_files
from mendrun.diagnosis.conclude import conclude
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.evidence import Evidence
from mendrun.job.job import Job
from mendrun.monitor.starts import BETTER_SAVE, OTHER_OBJECTIVE, RESUME_FAILED, if_doubtful
from mendrun.monitor.workers import Worker, Workers
from mendrun.policy.ladders import log_patterns
from mendrun.recovery.decide import interruption
from mendrun.recovery.revert import with_own_blame
from mendrun.recovery.types import AttemptResult, Stop
from mendrun.remedies import micro_batch
from mendrun.supervisor.attempt.attempt import Attempt
from mendrun.supervisor.attempt.dispatch import UNPROBED
from mendrun.supervisor.outcome.damaged_file import with_damaged_file
from mendrun.supervisor.outcome.evidence import gather_evidence, matched_patterns
from mendrun.supervisor.outcome.resume_point import note_output_folders, reopen_grown, waiter
from mendrun.supervisor.rounds import agree_on_files_read
from mendrun.supervisor.services import Services
from mendrun.text import display_path

_MOST_NAMED = 5


def result_of(attempt: Attempt, job: Job, services: Services) -> AttemptResult:
    numerics, cluster, alarm = attempt.monitor.numerics, services.cluster, attempt.dispatcher.alarm
    note_output_folders(job, services)
    if not job.observed.probed:
        services.journal.warn(UNPROBED)
    result = AttemptResult(
        node=cluster.name if cluster.rendezvous else "",
        exit_status=attempt.exit_status,
        first_bad_step=numerics.first_bad_step,
        trouble_since=numerics.trouble_since,
        model=attempt.workers.position[0],
        last_step=attempt.workers.position[1],
        work=_work_of(attempt),
        trained=bool(attempt.saves.last_step_at),
        drilled=attempt.drilled,
    )
    if services.signals.first_ending:
        return replace(result, signal=services.signals.first_ending, diagnosis=alarm)
    if attempt.wants_relaunch and attempt.exit_status is None:
        return replace(result, relaunch=True)
    if attempt.nodes.regroups:
        return replace(result, regroup=True)
    if alarm or attempt.exit_status != 0 or _has_failed_inside(attempt.workers):
        return _with_failure(result, attempt, job, services)
    return _with_proof(result, attempt, services)


def _work_of(attempt: Attempt) -> float:
    """That of a rescue counts even if the job has not loaded it: going without would lose it."""
    work, wanted = (
        attempt.saves.timeline.work_at(attempt.saves.last_step_at),
        attempt.monitor.check.wanted,
    )
    is_at_stake = wanted and (wanted.rescue or attempt.monitor.check.has_failed)
    return max(work, wanted.work) if wanted and is_at_stake else work


def _has_failed_inside(workers: Workers) -> bool:
    """A shell script, or a pipe into tee, exits 0 whatever became of the launch inside it."""
    launcher = workers.lead and workers.parent(workers.lead)
    inside = [*workers.ranks, *([launcher] if launcher and launcher.is_launcher else [])]
    inside = [worker for worker in inside if not _is_drivers_business(worker, workers)]
    has_finished = any(worker.has_finished for worker in workers.all)
    # A wrapper may take the status of a script that was killed before mendrun can read it.
    has_died = any(w.step and w.died_unseen and workers.driver_of(w) for w in inside)
    return has_died or any(w.failed and not (has_finished and _is_ended_helper(w)) for w in inside)


def _is_drivers_business(worker: Worker, workers: Workers) -> bool:
    """A program that runs its own workers is judged by its exit. One that only wraps a script, and
    passes over its failure, is not."""
    driver = workers.driver_of(worker)
    if driver is None:
        return False
    trained = [other for other in workers.all if other.step and not other.is_helper]
    has_had_others = any(other not in workers.ranks or other.has_finished for other in trained)
    # Further down, an exit code may be the answer to a SIGTERM at the program's own shutdown.
    has_failed = (worker.status or 0) > 0 or len(trained) <= 1
    return has_had_others or not (worker.crash or (has_failed and workers.parent(worker) is driver))


def _is_ended_helper(worker: Worker) -> bool:
    """As after `python monitor.py &` and `kill $!`."""
    was_told_to_end = worker.status in (-signal.SIGTERM, -signal.SIGKILL) and not worker.crash
    return was_told_to_end and worker.rank is None and not (worker.step or worker.is_launcher)


def _with_failure(
    result: AttemptResult, attempt: Attempt, job: Job, services: Services
) -> AttemptResult:
    evidence = gather_evidence(attempt, job, services)
    diagnosis = conclude(evidence, services.catalogue())
    is_faulty = diagnosis.cause in ("gpu_hardware", "slow_rank")
    if attempt.nodes.was_halted and not (evidence.alarm or evidence.endings or is_faulty):
        diagnosis = replace(diagnosis, echo=True)  # it was stopped for another node's sake
    elif OTHER_OBJECTIVE in diagnosis.details:
        diagnosis = _as_lack_of_memory(diagnosis.explanation, services)
    elif not evidence.alarm:
        diagnosis = with_damaged_file(diagnosis, evidence, job, result.trained, services)
        diagnosis = _with_held_space(with_own_blame(diagnosis, job, result.trained), services)
    return replace(
        result,
        diagnosis=diagnosis,
        bad_steps=_from_bad_steps(evidence, services),
        failed_at=next((ending.time for ending in evidence.endings if ending.time), time.time()),
        patterns=matched_patterns(attempt, evidence, log_patterns(services.policy)),
        rescue_failed=_could_not_load_rescue(attempt, job, diagnosis),
        refuses_save=_may_have_better_save(attempt, job, diagnosis, services),
        faulty_nodes=(services.cluster.name,) if is_faulty else (),
    )


def _as_lack_of_memory(why: str, services: Services) -> Diagnosis:
    """The smaller micro-batch was mendrun's own change, and is no mistake of the user's."""
    earlier = [attempt.cause for attempt in services.journal.summary.attempts if attempt.cause]
    return Diagnosis(
        "host_oom" if earlier[-1:] == ["host_oom"] else "gpu_oom",
        f"The batch does not fit in memory, and a smaller micro-batch is another objective: {why}.",
        micro_batch.CURE,
        evidence=(why,),
        details=frozenset({"allocation", OTHER_OBJECTIVE}),
    )


def _could_not_load_rescue(attempt: Attempt, job: Job, diagnosis: Diagnosis) -> bool:
    """It failed its proof, or the script raised before its loop began."""
    if not (job.resume and job.resume.is_rescue) or diagnosis.echo:
        return False
    has_begun = attempt.rescue.ranks.has_begun or attempt.saves.last_step_at
    is_raised = diagnosis.cause in ("user_error", "unknown", "corrupt_checkpoint")
    return RESUME_FAILED in diagnosis.details or (is_raised and not has_begun)


def _may_have_better_save(
    attempt: Attempt, job: Job, diagnosis: Diagnosis, services: Services
) -> bool:
    """A first save may lack a file, over which the script then falls before its first step."""
    save, resume = attempt.monitor.check.wanted, job.resume
    if (
        save is None
        or resume is None
        or ("not_resumed" in diagnosis.details and resume.other_forms)
    ):
        return False
    is_raised = diagnosis.cause in ("user_error", "unknown") and not attempt.saves.last_step_at
    is_doubtful = if_doubtful(save, services.policy.restarts.max_lost_work)
    has_fallen = is_raised and is_doubtful and attempt.monitor.check.proof.has_read(save)
    return BETTER_SAVE in diagnosis.details or bool(has_fallen and not attempt.dispatcher.alarm)


def _from_bad_steps(evidence: Evidence, services: Services) -> Diagnosis | None:
    if not (evidence.nonfinite and services.cluster.rendezvous):
        return None
    return conclude(replace(evidence, alarm=evidence.nonfinite), services.catalogue())


def _with_held_space(diagnosis: Diagnosis, services: Services) -> Diagnosis:
    """Not every filesystem tells of its quota, so holding may have taken the room."""
    parts = [part for save in services.checkpoints.saves for part in save.parts]
    if diagnosis.cause != "disk_full" or not any(p.held and not p.in_place for p in parts):
        return diagnosis
    cure = (
        "mendrun was holding a checkpoint that the job had deleted. If there is no room for one"
        " more, set checkpoints.hold to false."
    )
    return replace(diagnosis, cure=f"{diagnosis.cure} {cure}")


def _with_proof(result: AttemptResult, attempt: Attempt, services: Services) -> AttemptResult:
    if not result.trained:  # it may have been resumed from its very last step
        check = attempt.monitor.check
        save = check.wanted
        is_verified = save is not None and check.proof.has_read(save) and save.is_sound
        known = save and services.checkpoints.trainings.known.get(save.model)
        is_verified = is_verified and not (save and known and known.reached > save.step)
        return replace(result, verified=is_verified, saw_final_weights=is_verified)
    if doubt := attempt.monitor.numerics.doubt:
        services.journal.warn(f"The run is not verified: {doubt}.")
    trainings = [worker.main for worker in attempt.workers.main if worker.main]
    saw_weights = all(training.final_weights for training in trainings)
    return replace(result, verified=not doubt, saw_final_weights=saw_weights)


def _warn_of_own_files(services: Services) -> bool:
    """A search by another program, such as `find`, is not kept from mendrun's copies."""
    store, reads = services.checkpoints.store, services.checkpoints.ledger.reads
    if found := next((read.path for read in reads if store.contains(Path(read.path))), None):
        services.journal.warn(
            f"The run is not verified: the job loaded {display_path(Path(found))}, which is"
            " mendrun's copy of a checkpoint. Have its search leave out `.mendrun*`."
        )
    return found is not None


def _warn_of_bad_files(told: Save | None, services: Services) -> bool:
    """Name each file of state that cannot be used, unless the warning about `told` did."""
    unusable = unusable_files(services.checkpoints, waiter(services))
    for path, why in list(unusable.items())[:_MOST_NAMED]:
        if not (told and (told.contains(path) or why == told.verdict.reason)):
            text = f"The run is not verified: {display_path(path)} cannot be used: {why}."
            services.journal.warn(text)
    return bool(unusable)


def success(result: AttemptResult, services: Services) -> Stop:
    """Every node's command has exited with 0, so the last save is as whole as it will get."""
    last, journal = _last_save(services), services.journal
    is_torn = last is not None and last.is_bad
    if last and is_torn:
        path, why = display_path(last.main.path), last.verdict.reason
        journal.warn(f"The run is not verified: its last save, {path}, cannot be used: {why}.")
    is_final = last is not None and last.is_sound and last.step >= result.last_step
    verified = result.verified and (result.saw_final_weights or is_final) and not is_torn
    has_bad_files = _warn_of_bad_files(last if is_torn else None, services)
    has_read_ours = _warn_of_own_files(services)
    verified = verified and not (has_bad_files or has_read_ours or services.observe)
    services.checkpoints.release_all()

    text, attempts = "The job finished", journal.summary.attempts
    if len(attempts) > 1:
        causes = dict.fromkeys(a.cause for a in attempts if a.cause and a.cause != "unknown")
        text += f" on attempt {len(attempts)}" + (
            f", after {' and '.join(causes)}" if causes else ""
        )
    text += (
        "; its loss and weights are finite."
        if verified
        else "; mendrun could not verify its training."
    )
    if any(attempt.difference for attempt in attempts):
        text += " It is not exactly the undisturbed run: see the warnings."
    return Stop("succeeded", exits.SOUND, text, verified=verified)


def _last_save(services: Services) -> Save | None:
    """Only the newest ones are read, since the user is waiting for the exit."""
    checkpoints = services.checkpoints
    if services.cluster.rendezvous:
        reopen_grown(checkpoints)
    written = [save for save in checkpoints.saves if save.parts or save in checkpoints.pending]
    with_state = [save for save in written if save.took_state or save.holds_state]
    newest = {*written[-1:], *with_state[-1:]}
    checkpoints.forget([save for save in checkpoints.pending if save not in newest])
    closed = close_saves(checkpoints, waiter(services))
    agree_on_files_read(services)
    for save in [save for save in checkpoints.saves if save in newest]:
        read_unread(checkpoints, save, waiter(services))
    for save in closed:
        state, reason = save.verdict.state.value, save.verdict.reason
        path = save.main.path
        services.journal.event("checkpoint", path=path, step=save.step, state=state, reason=reason)
    return next((s for s in checkpoints.saves[::-1] if s.files and s.holds_state), None)


def unwatched_end(result: AttemptResult, status: int | None) -> Stop:
    if result.signal:
        return interruption(result.signal)
    code = exits.of_status(1 if status is None else status)
    text = f"The command exited with {code}, unwatched."
    return Stop("stopped" if code else "succeeded", code, text)
