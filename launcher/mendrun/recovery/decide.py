"""From an attempt that did not succeed to the next launch, or to the end of the run."""

import signal
from dataclasses import dataclass, replace

from mendrun import exits
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.diagnosis.findings import NUMERIC
from mendrun.errors import CannotApply
from mendrun.job.job import Job
from mendrun.policy import ladders as rules
from mendrun.policy.ladders import Choice, Facts
from mendrun.policy.schema import Policy, Rung
from mendrun.recovery.bad_nodes import lone_failure
from mendrun.recovery.resume import after_progress, check_resumable, resume_run, resuming
from mendrun.recovery.revert import correct_guess
from mendrun.recovery.state import RunState
from mendrun.recovery.types import (
    AttemptResult,
    Decision,
    LeaderDecision,
    Note,
    Restart,
    ResumeOptions,
    Stop,
)
from mendrun.remedies import micro_batch
from mendrun.remedies.precision import current_precision
from mendrun.remedies.table import apply_rung
from mendrun.remedies.types import Machine

_INVESTIGATED = "the failure did not come back, so the investigation is over"


def decide(
    policy: Policy,
    job: Job,
    result: AttemptResult,
    checkpoints: ResumeOptions,
    state: RunState,
    machine: Machine,
    leader: LeaderDecision | None = None,
) -> Decision:
    """Decide what follows. A follower is given what the `leader` chose, and only applies it."""
    if leader and leader.stop:
        return leader.stop
    if result.signal:
        return interruption(result.signal)
    if result.diagnosis is None:
        return resume_run(policy, Restart(job, state, _INVESTIGATED), checkpoints, machine)
    state = after_progress(policy, state, checkpoints)
    state = replace(state, has_trained=state.has_trained or result.trained)
    machine = replace(machine, failed_step=failed_step(result), bad_since=result.trouble_since)
    machine = replace(machine, cause=result.diagnosis.cause, model=result.model)
    if "other_objective" in result.diagnosis.details:  # the lack of memory is still to be answered
        job = micro_batch.with_whole_batch(job, result.diagnosis.evidence[0])
    failure = _Failure(policy, job, result, result.diagnosis, checkpoints, state, machine)
    decision = check_resumable(failure.answer(leader), checkpoints, machine)
    if isinstance(decision, Stop):
        return replace(decision, faulty_nodes=decision.faulty_nodes or result.faulty_nodes)
    accepted = state.last_accepted if "bad_argument" in result.diagnosis.details else job
    drill = state.drill and not result.drilled
    return replace(decision, state=replace(decision.state, last_accepted=accepted, drill=drill))


def interruption(number: int) -> Stop:
    return Stop("interrupted", exits.of_status(-number), f"Ended by {signal.Signals(number).name}.")


def is_numeric(result: AttemptResult) -> bool:
    diagnosis = result.diagnosis
    return diagnosis is not None and (
        diagnosis.cause in NUMERIC or "nonfinite" in diagnosis.details
    )


def failed_step(result: AttemptResult) -> int:
    """Return the first step that went wrong."""
    return (result.first_bad_step if is_numeric(result) else None) or result.last_step + 1


def failure_name(policy: Policy, diagnosis: Diagnosis, patterns: frozenset[str]) -> str:
    """Name its cause; or the rule, where only that rule's `log` pattern knows the failure."""
    if diagnosis.cause != "unknown":
        return diagnosis.cause
    at = "running" if "running" in diagnosis.details else "failure"
    facts = Facts(at, diagnosis.cause, diagnosis.details, patterns=patterns)
    known = (
        name
        for name, rule in policy.rules.items()
        if rule.when.log and rules.applies_at(rule, at) and rules.same_failure(rule.when, facts)
    )
    return next(known, diagnosis.cause)


def is_known(policy: Policy, choice: Choice) -> bool:
    """Say whether another node's choice is a rung of this node's policy."""
    ladder = rules.ladder_of(policy, choice.rule)
    in_range = bool(ladder) and rules.PLAIN_RESTART <= choice.position < len(ladder)
    return in_range and policy.rules[choice.rule].enabled


@dataclass(frozen=True)
class _Failure:
    """One failure with all that bears on it, and the ways to answer it."""

    policy: Policy
    job: Job
    result: AttemptResult
    diagnosis: Diagnosis
    checkpoints: ResumeOptions
    state: RunState
    machine: Machine

    def answer(self, leader: LeaderDecision | None) -> Decision:
        if self.result.drilled and self.diagnosis.cause == "crash":
            return _as_drill(self._restart(self.job, "the drill"))
        if self.result.snapshot_failed:
            job = replace(self.job.with_remedies(no_snapshots=True), resume=None)
            return self._restart(job, "it could not resume from the snapshot")
        if self.result.rescue_failed:
            job = replace(self.job.with_remedies(no_rescue=True), resume=None)
            return self._restart(job, "it could not resume from the rescue")
        if self.result.refuses_save:
            job = replace(self.job, resume=None)
            return self._restart(job, "the last resume would not have been exact")
        if leader and leader.choice:
            return self._follow(leader.choice)
        if not leader and (stop := self._leave_to_spare()):
            return stop
        correction = correct_guess(self.policy, self.job, self.result, self.checkpoints, self.state)
        return correction or (self._restart(self.job, leader.reason) if leader else self._climb())

    def _leave_to_spare(self) -> Stop | None:
        """The leader has no spare, since the other nodes know only its address."""
        failed = lone_failure(self.policy, self.result)
        if not (self.machine.has_spare and failed in self.state.bad_nodes):
            return None
        if failed == self.machine.leader:
            return None
        stop = self._stop(f"It is the second time that {self.result.node} has failed alone.")
        return replace(stop, code=exits.RETRY_ELSEWHERE, faulty_nodes=self.result.failed_nodes)

    def _climb(self) -> Decision:
        """Take the first rung of the matching rule that fits the job."""
        notes: tuple[Note, ...] = ()
        for choice in rules.decide(self.policy, self._facts(), self.state.history):
            rung = choice.rung(self.policy)
            if ending := rung.stop or rung.leave:
                return self._as_told(choice, ending, notes)
            try:
                return replace(self._take(choice), notes=notes)
            except CannotApply as why:
                text = f"Rule {choice.rule} could not {_action_of(rung)}: {why}."
                notes += (Note("cannot_apply", text, choice.rule),)
        return self._stop("No rule has anything left to try.", notes)

    def _as_told(self, choice: Choice, text: str, notes: tuple[Note, ...]) -> Stop:
        """A rule that names an exit code knows the failure, even if no signature does."""
        rung = choice.rung(self.policy)
        stop = self._stop(text, notes, elsewhere=bool(rung.leave))
        conditions = (self.policy.rules[choice.rule].when, rung.condition)
        if rung.stop and any(when and when.exit_code for when in conditions):
            explanation = self._explain(" ".join([*(note.text for note in notes), text]), False)
            return replace(stop, code=exits.HOPELESS, explanation=explanation)
        return stop

    def _follow(self, choice: Choice) -> Decision:
        try:
            if not is_known(self.policy, choice):
                raise CannotApply("its policy has no such remedy")
            return self._take(choice)
        except CannotApply as why:
            return self._stop(f"Rule {choice.rule} does not fit {self.machine.name}: {why}.")

    def _take(self, choice: Choice) -> Decision:
        """Apply the chosen rung. Raises CannotApply."""
        rung = choice.rung(self.policy)
        most = self.policy.restarts.max
        if choice in self.machine.failed_rungs:
            raise CannotApply(self.machine.failed_rungs[choice])
        job = apply_rung(self.job, rung, self.machine)
        if self.state.history.restarts >= most:
            text = self._explain(f"The budget of {most} restarts is spent.")
            return Stop("exhausted", exits.BUDGET_SPENT, text)
        name = failure_name(self.policy, self.diagnosis, self.result.patterns)
        reason = f"rule {choice.rule}" + ("" if name == choice.rule else f", for {name}")
        restart = self._restart(job, reason)
        if isinstance(restart, Stop):
            return restart
        point = self.checkpoints.point
        failed = (self.result.model, self.machine.failed_step)
        state = self.state.after_rung(
            choice, failed, (self.checkpoints.model, point.step if point else 0)
        )
        wait = rung.wait or 0.0
        return Restart(restart.job, state, reason, choice, wait, rung.clear_lock, rung.clear_cache)

    def _restart(self, job: Job, reason: str) -> Decision:
        form = job.resume.form if job.resume else 0  # the one that the script has taken before
        try:
            job = resuming(self.policy, job, self.checkpoints, self.result.work, form)
        except CannotApply as why:
            return self._stop(f"The job was not restarted: {why}.")
        return Restart(job, self.state, reason)

    def _facts(self) -> Facts:
        cause = self.diagnosis.cause
        details = set(self.diagnosis.details)
        if self.state.failed_step not in (None, self.machine.failed_step):
            details.add("elsewhere")
        if self.state.is_later((self.result.model, self.machine.failed_step)):
            details.add("later")
        has_met = self.state.has_trained or self.checkpoints.point
        if "rendezvous" in details and not has_met:
            details.add("never_met")
        if self.checkpoints.point and self.checkpoints.has_rejected:
            details.add("earlier_checkpoint")
        return Facts(
            at="running" if "running" in details else "failure",
            cause=cause,
            details=frozenset(details),
            exit_code=self.result.worker_code,
            precision=current_precision(self.job),
            bf16=self.machine.bf16,
            patterns=self.result.patterns,
            relapse_of="nonfinite" if cause == "diverged" and self.state.numbers_failed else None,
        )

    def _stop(self, reason: str, notes: tuple[Note, ...] = (), elsewhere: bool = False) -> Stop:
        code = exits.RETRY_ELSEWHERE if elsewhere else exits.HOPELESS
        is_unknown = self.diagnosis.cause == "unknown" and "running" not in self.diagnosis.details
        if is_unknown and not elsewhere:
            code = exits.of_status(self.result.exit_status or 1)
        text = self._explain(" ".join([*(note.text for note in notes), reason]))
        return Stop("stopped", code, text, notes=notes)

    def _explain(self, reason: str, with_cure: bool = True) -> str:
        cure = [f"Cure: {self.diagnosis.cure}"] if self.diagnosis.cure and with_cure else []
        return "\n".join([self.diagnosis.explanation, reason, *cure])


def _action_of(rung: Rung) -> str:
    if rung.run:
        return f"run {rung.run[0]}"
    given = rung.model_dump(exclude_defaults=True, exclude={"condition", "repeat", "env", "args"})
    return "apply " + ", ".join(f"{name}: {value}" for name, value in given.items())


def _as_drill(decision: Decision) -> Decision:
    if isinstance(decision, Stop) or decision.job.resume is None:
        return decision
    resume = replace(decision.job.resume, drill=True)
    return replace(decision, job=replace(decision.job, resume=resume))
