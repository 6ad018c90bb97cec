"""Describes this node's saves to the others, which may each have written a part, or none."""

from pathlib import Path

from mendrun.checkpoints.choose import CheckpointChoice
from mendrun.checkpoints.layout import part_at
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Baseline, Part, Save
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.cluster.checkpoints import Candidate, CheckpointProposal, Objection, Piece
from mendrun.cluster.cluster import Cluster
from mendrun.job.job import Job
from mendrun.supervisor.outcome.resume_point import AgreedChoice, paths_in_settings
from mendrun.text import display_path

_RECENT_SAVES = 8
_SHARED_FINGERPRINTS = 4


def proposal_of(
    own: CheckpointChoice, checkpoints: CheckpointManager, cluster: Cluster
) -> CheckpointProposal:
    written = [save for save in checkpoints.saves.own if save.ours and save.files and save.parts]
    written = [save for save in written if save.holds_state][-_RECENT_SAVES:]
    objections = [Objection(save.step, reason) for save, reason in own.rejected]
    gone = f"its files on {cluster.name} are gone"
    objections += [Objection(save.step, gone, False) for save in written if not save.available]
    return CheckpointProposal(
        candidate_of(own.good, cluster.node_id) if own.good else None,
        tuple(objections),
        tuple(save.step for save in written),
        everyone=not cluster.lost,
        trainings=checkpoints.trainings.identities() if cluster.rendezvous else (),
    )


def candidate_of(save: Save, node_id: int | None) -> Candidate:
    verdict = save.verdict
    names = {Path(name).name for part in save.parts for name in part.stamp if verdict.lacks}
    lowest = sorted(save.fingerprints.items())[:1]
    return Candidate(
        save.step,
        tuple(map(_piece_of, save.essential)),
        holder=node_id,
        written=bool(save.files),
        ours=save.ours,
        finished=save.finished,
        work=save.work,
        world_size=verdict.world_size,
        lacks=verdict.lacks,
        files=tuple(sorted(names)),
        model=save.model,
        fingerprints={rank: found[-_SHARED_FINGERPRINTS:] for rank, found in lowest},
        baseline=save.baseline,
        loop_start=save.loop_start,
        rescue=save.rescue,
    )


def _piece_of(part: Part) -> Piece:
    v = part.verdict or Verdict(State.UNKNOWN)
    path = display_path(part.path)
    stamp = part.stamp.get(".")
    return Piece(path, v.format, v.has_weights, v.has_optimizer, v.weights_guessed, stamp)


def agreed_choice(
    job: Job,
    own: CheckpointChoice,
    answer: CheckpointProposal,
    vetoes: list[Objection],
    checkpoints: CheckpointManager,
    cluster: Cluster,
) -> AgreedChoice:
    """Work out what the leader's answer means for this node."""
    best = answer.best
    rejected = own.rejected + _bad_elsewhere(checkpoints, own, [*vetoes, *answer.objections])
    if best is None:
        return AgreedChoice(None, rejected, moves_first=cluster.leads)
    is_holder = best.holder == cluster.node_id
    agreed = AgreedChoice(own.good, rejected, is_holder, world_size=best.world_size)
    if not (is_holder or _is_share_of(own.good, best)):
        agreed.refusal = outside_job(best, job_folders(job, checkpoints), cluster.name)
        agreed.good = None if agreed.refusal else borrowed(best)
        agreed.is_borrowed = True
    return agreed


def _bad_elsewhere(
    checkpoints: CheckpointManager, own: CheckpointChoice, objections: list[Objection]
) -> list[tuple[Save, str]]:
    """List this node's share of what another found bad."""
    known = {save.step for save, _ in own.rejected}
    found = []
    for step, reason in {o.step: o.reason for o in objections if o.is_bad}.items():
        shares = [
            s for s in checkpoints.saves.own if s.step == step and s.files and s is not own.good
        ]
        found += [(save, reason) for save in shares or [Save(step)] if step not in known]
    return found


def _is_share_of(save: Save | None, best: Candidate) -> bool:
    if save is None or save.step != best.step or not save.files:
        return False
    return save.has_optimizer == best.has_optimizer or bool(best.lacks)


def job_folders(job: Job, checkpoints: CheckpointManager) -> list[Path]:
    folders = [*checkpoints.layout.output_folders, *paths_in_settings(job, job.spellings.resume)]
    written = [
        part.path.parent for save in checkpoints.saves.own if save.files for part in save.parts
    ]
    return [*folders, *written, Path.cwd(), Path(job.program.cwd)]


def outside_job(candidate: Candidate, folders: list[Path], node: str) -> str | None:
    """The store has no authentication, so a path from it must lie in the job's own folders."""
    # Through a link, the folder that it leads to is the job's; a `..` is never.
    roots = {root for folder in folders for root in (folder.resolve(), folder.absolute())}
    for path in [Path(piece.path).absolute() for piece in candidate.pieces] or [Path("/")]:
        if ".." in path.parts or "\0" in str(path) or roots.isdisjoint(path.parents):
            return (
                f"another node would resume from {path}, which is outside the job's folders as"
                f" {node} knows them; if it is right, name its folder in checkpoints.dir"
            )
    return None


def borrowed(candidate: Candidate) -> Save:
    """Take another node's save on that node's word. This node never moves its files."""
    parts = [part_at(Path(piece.path).absolute()) for piece in candidate.pieces]
    for part, piece in zip(parts, candidate.pieces, strict=True):
        part.verdict = Verdict(
            State.SOUND,
            format=piece.format,
            has_weights=piece.has_weights,
            has_optimizer=piece.has_optimizer,
            world_size=candidate.world_size,
            weights_guessed=piece.weights_guessed,
        )
    return Save(
        candidate.step,
        parts=parts,
        ours=candidate.ours,
        finished=True,
        work=candidate.work,
        model=candidate.model,
        fingerprints=candidate.fingerprints,
        baseline=candidate.baseline or Baseline(),
        loop_start=candidate.loop_start,
        rescue=candidate.rescue,
    )


def adopt_saves_of_lost_nodes(job: Job, checkpoints: CheckpointManager, cluster: Cluster) -> None:
    """Make them candidates if this node finds them as they were written, and can verify them."""
    for candidate in cluster.take_saves_of_lost_nodes():
        is_known = any(
            save.step == candidate.step and save.is_sound for save in checkpoints.saves.own
        )
        if is_known or outside_job(candidate, job_folders(job, checkpoints), cluster.name):
            continue
        save = borrowed(candidate)
        pairs = zip(save.parts, candidate.pieces, strict=True)
        if all(part.stamp and part.stamp.get(".") == piece.stamp for part, piece in pairs):
            for part in save.parts:
                part.verdict = None
            checkpoints.add_by_step(save)
