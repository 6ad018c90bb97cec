"""Gathers how an attempt ended on this node."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from mendrun import exits
from mendrun.checkpoints.choose import Wait
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.cluster.cluster import Cluster
from mendrun.diagnosis.catalogue import Catalogue
from mendrun.diagnosis.conclude import conclude
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.evidence import Evidence
from mendrun.diagnosis.findings import NUMERIC
from mendrun.hardware.health import HealthWatch
from mendrun.hardware.types import Hardware
from mendrun.job.job import Job
from mendrun.monitor.endings import has_failed_inside
from mendrun.monitor.starts import MISLED_BY_OUTPUT, OTHER_OBJECTIVE
from mendrun.record.journal import Journal
from mendrun.recovery import blame
from mendrun.recovery.types import AttemptResult
from mendrun.recovery.verified import was_resumed_at_end
from mendrun.rescue.choice import could_not_follow, could_not_load
from mendrun.supervisor.attempt.attempt import Attempt
from mendrun.supervisor.attempt.dispatch import UNPROBED
from mendrun.supervisor.outcome.damaged_file import with_damaged_file
from mendrun.supervisor.outcome.evidence import gather_evidence, matched_patterns
from mendrun.supervisor.outcome.installed import installation_of, path_of
from mendrun.supervisor.outcome.resume_point import note_output_folders


@dataclass(frozen=True, kw_only=True)
class EndedAttempt:
    """Reads this node's result from an attempt whose processes are gone."""

    attempt: Attempt
    job: Job  # with what the attempt has shown of it
    log_patterns: list[str]  # those of the rules
    journal: Journal
    cluster: Cluster
    checkpoints: CheckpointManager
    wait_for_verdict: Wait
    health: HealthWatch
    run_check: Callable[[], str | None]  # the site's, which says why this node is unfit
    hardware: Hardware
    catalogue: Callable[[], Catalogue]

    def result(self) -> AttemptResult:
        attempt = self.attempt
        numerics = attempt.monitor.numerics
        alarm = attempt.dispatcher.alarm
        note_output_folders(self.job, self.checkpoints)
        if not self.job.observed.probed:
            self.journal.warn(UNPROBED)
        result = AttemptResult(
            node=self.cluster.name if self.cluster.rendezvous else "",
            exit_status=attempt.exit_status,
            first_bad_step=numerics.first_bad_step,
            trouble_since=numerics.trouble_since,
            model=attempt.workers.position[0],
            last_step=attempt.workers.position[1],
            work=self._work(),
            trained=self._has_trained,
            drilled=attempt.drilled,
        )
        if attempt.signals.first_ending:
            return replace(result, signal=attempt.signals.first_ending, diagnosis=alarm)
        if attempt.wants_relaunch and attempt.exit_status is None:
            return replace(result, relaunch=True)
        if attempt.nodes.regroups:
            return replace(result, regroup=True)
        if alarm or attempt.exit_status != 0 or has_failed_inside(attempt.workers):
            return self._with_failure(result)
        return self._with_proof(result)

    @property
    def _has_trained(self) -> bool:
        return bool(self.attempt.saves.last_step_at)

    def _work(self) -> float:
        """Count the seconds of training, with those of a rescue that the job has not loaded."""
        saves = self.attempt.saves
        check = self.attempt.monitor.check
        work = saves.timeline.work_at(saves.last_step_at)
        if check.wanted and (check.wanted.rescue or check.has_failed):
            return max(work, check.wanted.work)
        return work

    def _with_failure(self, result: AttemptResult) -> AttemptResult:
        attempt = self.attempt
        catalogue = self.catalogue()
        ledger = self.checkpoints.ledger
        installation = installation_of(path_of(attempt.workers.lead), self.hardware)
        evidence = gather_evidence(attempt, self.job, catalogue, self.health, ledger, installation)
        diagnosis = conclude(evidence, catalogue)
        is_faulty = diagnosis.cause in ("gpu_hardware", "slow_rank")
        outage = "" if diagnosis.cause in NUMERIC else self.checkpoints.outage()
        if outage:
            diagnosis = blame.with_outage(diagnosis, catalogue.describe("storage"), outage)
        elif attempt.nodes.was_halted and not (evidence.alarm or evidence.endings or is_faulty):
            diagnosis = replace(diagnosis, echo=True)  # it was stopped for another node's sake
        else:
            diagnosis = self._looked_into(diagnosis, evidence)
        if not (diagnosis.echo or is_faulty) and (problem := self.run_check()):
            explanation = f"{diagnosis.explanation} After that, {problem}."
            fault = replace(catalogue.describe("gpu_hardware"), explanation=explanation)
            diagnosis = replace(fault, evidence=diagnosis.evidence, rank=diagnosis.rank)
            is_faulty = True
        followed = attempt.rescue.node.ranks.followed
        has_loop_begun = attempt.rescue.node.ranks.has_begun or result.trained
        is_new_error = self._is_new_error(diagnosis)
        has_fallen_at_start = not (result.trained or attempt.dispatcher.alarm)
        proof = attempt.monitor.check.proof
        has_better_save = proof.may_have_better_save(diagnosis, has_fallen_at_start)
        is_misled = MISLED_BY_OUTPUT in diagnosis.details and bool(self.checkpoints.abandoned)
        return replace(
            result,
            diagnosis=diagnosis,
            worker_code=_worker_code(evidence, diagnosis),
            bad_steps=self._from_bad_steps(evidence),
            failed_at=next((each.time for each in evidence.endings if each.time), time.time()),
            patterns=matched_patterns(attempt, evidence, self.log_patterns),
            rescue_failed=could_not_load(self.job.resume, diagnosis, has_loop_begun, is_new_error),
            snapshot_failed=could_not_follow(followed, diagnosis, is_new_error),
            has_outage=bool(outage),
            refuses_save=has_better_save or is_misled,
            faulty_nodes=(self.cluster.machine,) if is_faulty else (),
            failed_nodes=() if diagnosis.echo else (self.cluster.machine,),
        )

    def _is_new_error(self, diagnosis: Diagnosis) -> bool:
        """Say whether it came before any step, and is not what ended the attempt before."""
        causes = [attempt.cause for attempt in self.journal.summary.attempts[-2:-1]]
        return not self._has_trained and causes not in ([], [diagnosis.cause])

    def _looked_into(self, diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
        """Correct a diagnosis by the files that the job read, and by what mendrun had done."""
        if OTHER_OBJECTIVE in diagnosis.details:
            causes = [attempt.cause for attempt in self.journal.summary.attempts]
            return blame.as_lack_of_memory(diagnosis, causes)
        if evidence.alarm:
            return diagnosis
        diagnosis = with_damaged_file(
            diagnosis,
            evidence,
            self.job,
            self._has_trained,
            checkpoints=self.checkpoints,
            wait=self.wait_for_verdict,
            catalogue=self.catalogue(),
            observe=self.attempt.observe,
        )
        diagnosis = blame.with_own_blame(diagnosis, self.job, self._has_trained)
        return blame.with_held_space(diagnosis, self.checkpoints.saves.own)

    def _from_bad_steps(self, evidence: Evidence) -> Diagnosis | None:
        if not (evidence.nonfinite and self.cluster.rendezvous):
            return None
        return conclude(replace(evidence, alarm=evidence.nonfinite), self.catalogue())

    def _with_proof(self, result: AttemptResult) -> AttemptResult:
        monitor = self.attempt.monitor
        if not result.trained:
            save = monitor.check.wanted
            has_read = save is not None and monitor.check.proof.has_read(save)
            known = self.checkpoints.trainings.known.get(save.model) if save else None
            is_at_end = was_resumed_at_end(save, has_read, known.reached if known else 0)
            return replace(result, verified=is_at_end, saw_final_weights=is_at_end)
        if doubt := monitor.numerics.doubt:
            self.journal.warn(f"The run is not verified: {doubt}.")
        trainings = [worker.main for worker in monitor.workers.main if worker.main]
        saw_weights = all(training.final_weights for training in trainings)
        return replace(result, verified=not doubt, saw_final_weights=saw_weights)


def _worker_code(evidence: Evidence, diagnosis: Diagnosis) -> int | None:
    """Find the exit code of the worker that is blamed. An alarm's workers were ended by mendrun."""
    blamed = next((each for each in evidence.endings if each.rank == diagnosis.rank), None)
    status = blamed.status if blamed else evidence.exit_code
    if blamed and blamed.traceback and (status or 0) <= 0:  # it was held back for a rescue
        status = 1
    return exits.of_status(status) if status and not evidence.alarm else None
