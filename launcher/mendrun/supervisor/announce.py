"""The few plain lines that say what failed, what changed and where the job resumes."""

import shlex
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from mendrun import exits
from mendrun.checkpoints.restore import Move, NotChanged, PutBack, SetAside
from mendrun.job.configs.copies import Rewrite
from mendrun.job.job import Job
from mendrun.job.launchers import Launch
from mendrun.monitor.actions import Exactness, Skipped
from mendrun.policy.schema import Policy
from mendrun.process.commands import CommandResult
from mendrun.record import mended
from mendrun.record.journal import Journal
from mendrun.record.summary import AttemptSummary
from mendrun.recovery.decide import failed_step, failure_name
from mendrun.recovery.types import AttemptResult, Decision, Restart, Stop
from mendrun.text import display_path, printable

_MOST_TOLD = 3  # of the files that are moved or kept at one time
_MOST_OUTPUT_LINES = 20


def notes(journal: Journal, decision: Decision) -> None:
    for note in decision.notes:
        journal.tell(note.event, note.text, rule=note.rule)


def spare(journal: Journal, unfit: str | None) -> None:
    journal.tell(
        "spare", "The job goes on without this node." if unfit else "This node waits as a spare."
    )
    journal.save()


def begin_attempt(journal: Journal, restart: Restart) -> None:
    job = restart.job
    attempts = journal.summary.attempts
    lost = attempts[-1].steps_lost if attempts else 0
    resumed_from = display_path(job.resume.path) if job.resume else None
    rule = restart.choice.rule if restart.choice else None
    attempts.append(
        AttemptSummary(None, resumed_from, list(job.changes), rule=rule, started=time.time())
    )
    summary = journal.summary
    kept = job.resume.step if job.resume else 0
    summary.skipped_steps = [step for step in summary.skipped_steps if step <= kept]
    summary.numerics_changed = job.remedies.numerics_changed or bool(summary.skipped_steps)
    if restart.is_rehearsal:
        journal.tell("rehearsal", "Starting the job briefly, for a new node to see its options.")
        return
    journal.event("attempt", resumed_from=resumed_from, reason=restart.reason)
    for change in job.changes:
        journal.tell("change", f"Changed: {change}; {restart.reason}", change=change)
    if job.observed.finished_stages:
        journal.warn("The script runs again from its top, with the trainings that had finished.")
    if len(attempts) > 1:
        where = "starts from step 0 unless it resumes by itself, as mendrun has no checkpoint of it"
        if job.resume:
            verb = "resumes" if job.resume.told else "is expected to resume by itself"
            where = f"{verb} from {resumed_from} (step {job.resume.step})"
        cost = f"; {lost} step{'' if lost == 1 else 's'} lost" if lost else ""
        why = "" if job.changes else f" ({restart.reason})"
        journal.say(f"Attempt {len(attempts)} {where}{cost}{why}.")


def skipped(journal: Journal, skip: Skipped) -> None:
    summary = journal.summary
    summary.skipped_steps = sorted({*summary.skipped_steps, skip.step})
    summary.numerics_changed = True
    journal.event("skipped", step=skip.step, rank=skip.rank, samples=skip.samples)
    if skip.text:
        journal.tell("bad_batch", skip.text)


def exactness(journal: Journal, found: Exactness) -> None:
    """One training that differs is enough, however many others of the attempt do not."""
    attempt = journal.attempt
    attempt.exact = attempt.exact is not False and found.is_exact
    if found.save:
        found.save.is_exact = True
    if found.is_exact is False and attempt.resume == "full":
        attempt.resume = None
    if found.text:
        attempt.difference = attempt.difference or found.text
        journal.warn(found.text)
    journal.save()


def permanent_changes(journal: Journal, job: Job, launch: Launch) -> None:
    """Record what the user would have to change to make the remedies permanent."""
    summary = journal.summary
    variables = Rewrite(job.remedies.edits).of_kind("variable")
    summary.mended_command = mended.command(job, launch)
    summary.mended_configs = mended.config_diffs(job)
    summary.mended_variables = {e.key[0]: (e.value and str(e.value)) or None for e in variables}


def lost_work(journal: Journal, result: AttemptResult, decision: Decision) -> None:
    if isinstance(decision, Restart) and result.diagnosis:
        resume = decision.job.resume
        kept = resume.step if resume and resume.model == result.model else 0
        if resume and resume.model > result.model:  # a short training has followed the main one
            kept = result.last_step
        journal.attempt.steps_lost = max(0, result.last_step - kept)
        journal.attempt.seconds_lost = max(0.0, result.work - decision.state.work)


def failure(journal: Journal, policy: Policy, result: AttemptResult, node: str) -> None:
    diagnosis = result.diagnosis
    attempt = journal.attempt
    if diagnosis is None or result.signal:
        return
    attempt.cause = journal.summary.cause = diagnosis.cause
    attempt.explanation = diagnosis.explanation
    attempt.cure = diagnosis.cure
    attempt.evidence = list(diagnosis.evidence)
    attempt.rank = diagnosis.rank
    attempt.node = result.node or None
    when = f"after step {result.last_step}" if result.trained else "before its first step"
    who = "" if diagnosis.rank is None else f", on rank {diagnosis.rank}"
    who += f", on {result.node}" if result.node else ""
    name = failure_name(policy, diagnosis, result.patterns)
    lines = [f"Attempt {len(journal.summary.attempts)} failed {when}{who}: {name}."]
    lines += [diagnosis.explanation]
    lines += [f"  {line}" for line in diagnosis.evidence if line not in diagnosis.explanation]
    if all(
        each.since_it_worked != attempt.since_it_worked for each in journal.summary.attempts[:-1]
    ):
        lines += attempt.since_it_worked
    journal.tell(
        "failure",
        "\n".join(lines),
        cause=attempt.cause,
        step=failed_step(result),
        here=result.node in ("", node),
    )


def command(journal: Journal, words: Sequence[str], ended: CommandResult) -> None:
    """Record how a policy's command ended. Its output is shown only if it has failed."""
    text = f"{shlex.join(words)} {ended.problem or 'succeeded'}."
    if ended.problem:
        lines = printable(ended.output).splitlines()[-_MOST_OUTPUT_LINES:]
        text = "\n".join([text, *(f"  {line}" for line in lines)])
        journal.say(text)
    journal.event("command", text=text, problem=ended.problem, output=ended.output)


def moves(journal: Journal, made: Iterable[Move]) -> None:
    set_aside = 0
    for move in made:
        if isinstance(move, NotChanged):
            journal.warn(f"mendrun could not {move.what} ({move.reason}); the job may load it.")
            continue
        path = display_path(move.path)
        if isinstance(move, SetAside):
            set_aside += 1
            journal.event("set_aside", **vars(move))
            if set_aside <= _MOST_TOLD:
                journal.say(f"Set aside {path}: {move.reason}. It is now {display_path(move.to)}.")
        elif isinstance(move, PutBack):
            journal.event("put_back", **vars(move))
            journal.say(f"Put the last good checkpoint back at {path}.")
        else:
            journal.event("repointed", **vars(move))
            backup = display_path(move.backup)
            journal.say(f"Changed: {path} {move.old} -> {move.new}. The original is {backup}.")
    if set_aside > _MOST_TOLD:
        journal.say(f"Set aside {set_aside - _MOST_TOLD} more like them.")


def kept_files(journal: Journal, kept: Iterable[tuple[Path, Path]]) -> None:
    for count, (path, copy) in enumerate(kept, 1):
        text = (
            f"The job replaced {display_path(path)}. The old one is kept as {display_path(copy)}."
        )
        journal.event("kept", text=text, path=path, to=copy)
        if count <= _MOST_TOLD:
            journal.say(text)


def observed_end(result: AttemptResult, decision: Decision) -> Stop:
    """Say what would have been done, and leave the exit code to the command."""
    if isinstance(decision, Stop) and result.signal:
        return decision
    if isinstance(decision, Stop):
        would = f"mendrun would have stopped with exit {decision.code}.\n{decision.explanation}"
    else:
        job = decision.job
        where = display_path(job.resume.path) if job.resume else "step 0"
        changes = f"{'; '.join(job.changes) or 'nothing'} ({decision.reason})"
        would = f"mendrun would have changed {changes}, and restarted from {where}."
        would = f"{result.diagnosis.explanation}\n{would}" if result.diagnosis else would
    return Stop("stopped", exits.of_status(result.exit_status or 0), would, notes=decision.notes)


def _last_words(stop: Stop) -> str:
    if stop.outcome != "interrupted" or stop.is_this_node_only:
        return stop.explanation
    first, newline, rest = stop.explanation.partition("\n")
    return f"{first} The same command goes on from here.{newline}{rest}"


def finish(journal: Journal, stop: Stop) -> None:
    summary = journal.summary
    code = stop.code
    summary.outcome = stop.outcome
    summary.exit_code = code
    # Added only now, since a Stop travels between nodes and these lines may hold variables.
    differences = summary.attempts[-1].since_it_worked if summary.attempts else []
    text = _last_words(stop)
    summary.explanation = "\n".join([text, *differences])
    summary.cause = stop.cause or summary.cause
    summary.verified = stop.verified
    summary.resumable = stop.is_resumable
    journal.event("end", outcome=stop.outcome, exit_code=code, explanation=text)
    journal.save()
    if stop.outcome != "succeeded" or len(summary.attempts) > 1:
        said = summary.attempts[-1].explanation if summary.attempts else ""
        rest = text.removeprefix(said).strip()
        journal.say(f"{rest}\nExit {code}. See: mendrun report {display_path(journal.folder.path)}")
