"""Which checkpoint the nodes resume from: the newest that is good on every one of them. Pure."""

from collections import Counter
from dataclasses import dataclass, field, replace

from mendrun.checkpoints.save import Baseline, FileStamp, RescueDetails
from mendrun.checkpoints.trainings import KnownTraining
from mendrun.probe.protocol import Fingerprint, LoopStart


@dataclass(frozen=True)
class Piece:
    """A checkpoint file or folder, as the node that read it found it."""

    path: str
    format: str = ""
    has_weights: bool = False
    has_optimizer: bool = False
    weights_guessed: bool = False
    stamp: FileStamp | None = None  # of a lone file


@dataclass(frozen=True)
class Candidate:
    """One node's save, as it is described to the others."""

    step: int
    pieces: tuple[Piece, ...]
    holder: int | None = None  # its node's id
    written: bool = True  # by that node
    ours: bool = True
    finished: bool = False
    work: float = 0.0
    world_size: int | None = None
    # A save on node-local disks: a file that this node lacks, and those that it has.
    lacks: str = ""
    files: tuple[str, ...] = ()
    # For the nodes that did not write it to prove their resume with.
    model: int = 0
    fingerprints: dict[int, list[Fingerprint]] = field(default_factory=dict)
    baseline: Baseline | None = None
    loop_start: LoopStart | None = None
    rescue: RescueDetails | None = None

    @property
    def has_optimizer(self) -> bool:
        return any(piece.has_optimizer for piece in self.pieces)


@dataclass(frozen=True)
class Objection:
    """Why the save of one step cannot be used."""

    step: int
    reason: str
    is_bad: bool = True  # False for a save that is only out of reach, and is left where it is


@dataclass(frozen=True)
class CheckpointProposal:
    """A node's best save, and what it holds against the newer ones."""

    best: Candidate | None = None
    objections: tuple[Objection, ...] = ()
    wrote: tuple[int, ...] = ()  # the steps of its latest saves
    everyone: bool = True  # no node is missing
    trainings: tuple[KnownTraining, ...] = ()  # those that it has seen, without their trails
    veto: Objection | None = None  # in the answer: offer again, without this one


@dataclass(frozen=True)
class FilesRead:
    """Digests of the checkpoint files that were read and found sound."""

    digests: tuple[str, ...] = ()


@dataclass(frozen=True)
class RescueProposal:
    """A node's newest good rescue."""

    best: Candidate | None = None


@dataclass(frozen=True)
class Approval:
    """Whether a node can resume from the rescue that was proposed."""

    is_given: bool


def merge_rescue_proposals(offers: list[RescueProposal]) -> RescueProposal:
    candidates = [offer.best for offer in offers if offer.best]
    best = max(candidates, key=lambda each: (each.model, *merit(each)), default=None)
    return RescueProposal(best and replace(best, files=()))


def merge_approvals(approvals: list[Approval]) -> Approval:
    return Approval(all(approval.is_given for approval in approvals))


def merge_files_read(reports: list[FilesRead]) -> FilesRead:
    return FilesRead(tuple({digest for report in reports for digest in report.digests}))


def merge_proposals(offers: list[CheckpointProposal]) -> CheckpointProposal:
    candidates = [offer.best for offer in offers if offer.best]
    best = max(candidates, key=merit, default=None)
    veto = best and (objection_to(best, offers) or incompleteness(best, offers))
    if veto:
        return CheckpointProposal(veto=veto)
    objections = {o.step: o for offer in offers for o in offer.objections if o.is_bad}
    newer = tuple(o for o in objections.values() if best is None or o.step > best.step)
    trainings = max((offer.trainings for offer in offers), key=len)
    return CheckpointProposal(best and replace(best, files=()), newer, trainings=trainings)


def merit(candidate: Candidate) -> tuple[int, ...]:
    return (candidate.has_optimizer, candidate.step, not candidate.lacks, candidate.written)


def objection_to(best: Candidate, offers: list[CheckpointProposal]) -> Objection | None:
    others = [offer for offer in offers if not (offer.best and offer.best.step == best.step)]
    return next((o for offer in others for o in offer.objections if o.step == best.step), None)


def incompleteness(best: Candidate, offers: list[CheckpointProposal]) -> Objection | None:
    """Once the ranks have trained on, each has written its share. Until then one may not have."""
    same = [offer.best for offer in offers if offer.best and offer.best.step == best.step]
    finished = any(candidate.finished for candidate in same)
    may_condemn = not finished and all(offer.everyone for offer in offers)
    writers = Counter(step for offer in offers for step in set(offer.wrote))
    before = max((step for step in writers if step < best.step), default=best.step)
    if best.written and not finished and 0 < writers[best.step] < writers[before]:
        return Objection(best.step, "not every node had written its share", may_condemn)
    if not best.lacks:
        return None
    files = {name for candidate in same for name in candidate.files}
    for candidate in same:
        if candidate.lacks not in files:
            return Objection(best.step, f"no node has {candidate.lacks}", may_condemn)
    return None if finished else Objection(best.step, "its shards may not all be there", False)
