"""How far a run has come with its failures. Each change gives a new value."""

from dataclasses import dataclass, field, replace

from mendrun.diagnosis.findings import NUMERIC
from mendrun.job.job import Job
from mendrun.policy.ladders import Choice, History
from mendrun.policy.schema import Policy

Position = tuple[int, int]  # a model's number, such as a fold's, and its step


@dataclass(frozen=True)
class RunState:
    """What one decision hands on to the next."""

    history: History = field(default_factory=History)
    applied: tuple[Choice, ...] = ()  # every rung so far, for a node that has missed some
    failed_step: int | None = None  # until there is progress
    numbers_failed: bool = False  # and until then, a loss out of range is a failure too
    nodes: int = 0  # in the last attempt
    work: float = 0.0  # the seconds of training that the attempt begins with
    progress_from: Position | None = None  # a good checkpoint from here on is progress
    # A rerun finds these out again, so state.json leaves them out.
    bf16: bool = False  # on every node
    drill: bool = False  # still to be done
    last_accepted: Job | None = None  # the last job whose arguments the script took

    def after_rung(self, choice: Choice, failed: Position, resumed: Position) -> "RunState":
        """A job can fail below its resume point, and that checkpoint is no progress.

        Bad numbers can undo a save that was progress. Writing it again is none.
        """
        reached = self.progress_from if choice.cause in NUMERIC else None
        return replace(
            self,
            history=self.history.after(choice),
            applied=(*self.applied, choice),
            failed_step=failed[1],
            progress_from=max(failed, (resumed[0], resumed[1] + 1), reached or failed),
            numbers_failed=self.numbers_failed or choice.cause in NUMERIC,
        )

    def is_progress(self, saved: Position) -> bool:
        if self.failed_step is None:
            return False
        return saved >= (self.progress_from or (0, self.failed_step))

    def after_save(self, policy: Policy, saved: Position) -> "RunState":
        """A good checkpoint past the step that failed refills the budget."""
        if not self.is_progress(saved):
            return self
        return replace(
            self,
            history=self.history.after_progress(policy),
            failed_step=None,
            numbers_failed=False,
            progress_from=(saved[0], saved[1] + 1),
        )

    def in_next_stage(self) -> "RunState":
        """A shell script's next training counts its steps from 0."""
        return replace(self, progress_from=None) if self.failed_step is None else self
