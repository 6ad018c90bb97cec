"""The trainings that a run has seen: each one's identity, how far it came, and its trails."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from mendrun.checkpoints.collect import Timeline
from mendrun.checkpoints.save import Save
from mendrun.probe.protocol import TRAIL_STEPS, Identity, TrailStep

_MOST_TRAININGS = 128
_MOST_SHARED = 16
_RECENT_TRAILS = 6  # beside those of the saves that mendrun could choose


@dataclass
class Trail:
    """What the ranks recorded at a write after one step, and in the steps that followed it."""

    step: int
    work: float = 0.0  # the seconds of training up to it
    writes: dict[int, TrailStep] = field(default_factory=dict)  # by rank
    steps: dict[int, list[TrailStep]] = field(default_factory=dict)
    is_open: bool = True  # only the attempt that made the write may add to it

    def add(self, entry: TrailStep, number: int) -> None:
        own = self.steps.setdefault(entry.rank, [])
        index = number - self.step - 1
        if index == len(own) or (index == len(own) - 1 and own[-1].is_partial):
            own[index:] = [entry]

    def state_of(self, rank: int) -> TrailStep | None:
        """Give the variables and generators at the first step after the write, or else at it."""
        steps = [step for step in self.steps.get(rank, ())[:1] if step.random]
        return next(iter(steps), self.writes.get(rank))


@dataclass
class KnownTraining:
    """One model's run through one loop, such as a fold, a trial or a stage."""

    number: int
    identities: dict[int, Identity] = field(default_factory=dict)  # by rank
    first_weights: dict[int, str] = field(default_factory=dict)  # each rank's digest of them
    opening: Trail | None = None  # its first steps
    trails: list[Trail] = field(default_factory=list)
    loop: str = ""  # the hand-written one that it was last seen to step in
    reached: int = 0  # the furthest step of any attempt
    work: float = 0.0  # the seconds of training up to there
    has_left_loop: bool = False  # it wrote from outside that loop, which it may yet enter again
    has_ended: bool = False
    ends_at: int | None = None  # its framework's step at that end

    @property
    def first_remedies(self) -> tuple[str, ...]:
        """Return the remedies that were in force at its first step."""
        ranks = self.opening.steps.values() if self.opening else ()
        return next((step.remedies for steps in ranks for step in steps), ())

    def first_step(self, rank: int) -> TrailStep | None:
        return next(iter(self.opening.steps.get(rank, ())), None) if self.opening else None

    def trail_at(self, step: int) -> Trail | None:
        return next((trail for trail in self.trails if trail.step == step), None)

    def trail_with(self, weights: str) -> Trail | None:
        """Return the newest write at which the model had these weights."""
        matching = (t for t in self.trails[::-1] for w in t.writes.values() if w.weights == weights)
        return next(matching, None) if weights else None


@dataclass
class Trainings:
    """All of a run's on this node, with what its launches have in common."""

    known: dict[int, KnownTraining] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(62))  # of the start-up random state
    hash_seed: str = ""  # PYTHONHASHSEED, which orders the script's sets
    # Digests of what the job was launched with when its newest trail was recorded.
    files: dict[str, str] = field(default_factory=dict)
    code: list[str] = field(default_factory=list)  # those of the files that are source
    variables: dict[str, str] = field(default_factory=dict)
    bucket_orders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of each DDP model
    interrupted_by: int | None = None  # a signal; a loop that is left for it has not ended

    def begin_attempt(self) -> None:
        self.interrupted_by = None
        for training in self.known.values():
            for trail in filter(None, (training.opening, *training.trails)):
                trail.is_open = False

    def seed_for_launch(self) -> int:
        """A new one until something has trained: the port that the script drew may be busy."""
        if not self.known:
            self.seed = secrets.randbits(62)
        return self.seed

    def clear(self) -> None:
        self.known.clear()
        self.files = {}
        self.bucket_orders = {}
        self.code = []
        self.variables = {}

    def register(self, number: int, rank: int, identity: Identity) -> KnownTraining:
        training = self.known.setdefault(number, KnownTraining(number))
        training.identities.setdefault(rank, identity)
        if len(self.known) > _MOST_TRAININGS:  # throwaway models go first
            others = [each for each in self.known.values() if each is not training]
            del self.known[min(others, key=lambda each: each.reached > 0).number]
        return training

    def trail_length(self, save: Save) -> int:
        """Count the steps that this node's ranks have recorded after it."""
        training = self.known.get(save.model)
        trail = training.trail_at(save.step) if training else None
        return sum(map(len, trail.steps.values())) if trail else 0

    def identities(self) -> tuple[KnownTraining, ...]:
        """Describe the trainings for other nodes, whose ranks have their own trails and seeds."""
        return tuple(
            replace(each, identities={-1: identity}, opening=None, trails=[], first_weights={})
            for each in list(self.known.values())[-_MOST_SHARED:]
            for identity in list(each.identities.values())[:1]
        )

    def adopt(self, others: Collection[KnownTraining]) -> None:
        """A node that has missed some of the run learns of its trainings from another."""
        for training in others:
            self.known.setdefault(training.number, training)

    def see(self, entry: TrailStep, timeline: Timeline, saved_steps: Collection[int]) -> None:
        """The ledger may be ahead of the message in which the training says who it is."""
        if entry.pid in timeline.helpers:
            return
        training = self.known.setdefault(entry.model, KnownTraining(entry.model))
        base = timeline.bases.get(entry.model, 0)
        if entry.is_write:
            self._see_write(training, entry, base + entry.step, timeline.work_at(entry.time))
            old = training.trails[:-_RECENT_TRAILS]
            training.trails[: len(old)] = [trail for trail in old if trail.step in saved_steps]
        else:
            self._see_step(training, entry, base)

    def _see_write(self, training: KnownTraining, entry: TrailStep, step: int, work: float) -> None:
        training.trails = [each for each in training.trails if each.is_open or each.step < step]
        trail = training.trail_at(step)
        if trail is None:
            trail = Trail(step, work)
            training.trails.append(trail)
        has_left = bool(training.loop) and not entry.loop
        training.has_left_loop = has_left and not self.interrupted_by
        # What is written after the loop does not describe the save that was made inside it.
        # Nor does a rescue from another thread, which sees no variable.
        if not (entry.rank in trail.writes and (has_left or not entry.variables)):
            trail.writes[entry.rank] = entry

    def _see_step(self, training: KnownTraining, entry: TrailStep, base: int) -> None:
        number = base + entry.step
        training.loop = entry.loop
        training.has_left_loop = False
        if number == 1 and training.opening is None:
            training.opening = Trail(0)
        for trail in filter(None, (training.opening, *training.trails)):
            is_recording = entry.rank in trail.writes or trail is training.opening
            if trail.is_open and is_recording and 0 < number - trail.step <= TRAIL_STEPS:
                trail.add(entry, number)
