"""Gathers the saves that a job could resume from, and describes the chosen one to recovery."""

from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from mendrun.checkpoints.choose import CheckpointChoice, Wait, close_saves
from mendrun.checkpoints.inputs import adopt_declared
from mendrun.checkpoints.layout import list_files
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import FileStamp, Save
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.cluster.cluster import Cluster
from mendrun.job.job import Job
from mendrun.job.settings import matching
from mendrun.probe.protocol import has_tensor_suffix
from mendrun.process.console import Console
from mendrun.process.progress import progress_bar
from mendrun.process.signals import Signals
from mendrun.recovery.types import ResumeOptions
from mendrun.remedies.resume import ResumePoint
from mendrun.text import display_path

_RECENT_SAVES = 8


@dataclass
class AgreedChoice(CheckpointChoice):
    """Names the checkpoint that all nodes resume from, and this node's part in restoring it."""

    moves_first: bool = True  # and so moves all that is on a shared disk
    is_borrowed: bool = False  # another node wrote it and answers for it
    world_size: int | None = None
    refusal: str | None = None

    @property
    def checkpoints(self) -> ResumeOptions:
        good = self.rescue or self.good
        if good is None:
            return ResumeOptions(refusal=self.refusal)
        is_progress = good.rescue.is_progress if good.rescue else good.ours
        world_size = good.verdict.world_size if self.rescue else self.world_size
        return ResumeOptions(
            point=point_of(good),
            work=good.work,
            is_progress=is_progress,
            has_rejected=bool(self.rejected),
            world_size=world_size,
            model=good.model,
        )


def paths_in_settings(job: Job, spellings: list[str]) -> list[Path]:
    values = [setting.value for setting in matching(job.settings, spellings)]
    return [Path(job.program.cwd, v).absolute() for v in values if isinstance(v, str) and v]


def note_output_folders(job: Job, checkpoints: CheckpointManager) -> None:
    """Note the folders that are never taken for a checkpoint, whatever they are called."""
    checkpoints.layout.output_folders.update(paths_in_settings(job, job.spellings.output))


def verified_files(job: Job, checkpoints: CheckpointManager) -> dict[str, FileStamp]:
    """List the resume point's files that this run wrote, and that may be loaded with their code."""
    save = job.resume and checkpoints.save_at(Path(job.resume.path))
    if not (save and save.ours and save.is_sound):
        return {}
    is_borrowed = bool(save.fingerprints) and not save.files  # another node saw it written
    return {
        str(part.path / name): stamp
        for part in save.parts
        for name, stamp in part.stamp.items()
        if is_borrowed
        or save in checkpoints.saves.rescues
        or (save.files and name not in part.unseen and checkpoints.owns(part.path / name))
    }


def gather_saves(
    checkpoints: CheckpointManager, cluster: Cluster, wait: Wait, declared: str | None, since: float
) -> None:
    """Close what the ended job was writing. Failing that, look in the `declared` folder."""
    if cluster.rendezvous:
        reopen_grown(checkpoints)
    close_saves(checkpoints, wait)
    if declared and cluster.leads and not any(save.files for save in checkpoints.saves.own):
        adopt_declared(checkpoints, Path(declared).absolute(), since)


def reopen_grown(checkpoints: CheckpointManager) -> None:
    """A folder that several nodes write into may have been read before the last of them had."""
    for save in checkpoints.saves.own[-_RECENT_SAVES:]:
        folders = [part for part in save.parts if part.is_folder]
        folders = [part for part in folders if not checkpoints.layout.is_output_folder(part.path)]
        has_new = any(set(list_files(part.path)) > part.stamp.keys() for part in folders)
        was_unfinished = not save.is_sound and any(p.unseen and not p.in_place for p in folders)
        has_grown = any(part.unread and part.held and not part.is_steady for part in folders)
        if save.files and (has_new or was_unfinished or has_grown):
            checkpoints.reopen(save)


def waiter(verifier: Verifier, signals: Signals, console: Console) -> Wait:
    """Make a function that waits for a verdict, with a progress bar if that takes long."""

    def wait_for(check: Future[Verdict], path: Path) -> Verdict:
        verifier.hurry()
        if not futures.wait([check], timeout=1).done:
            endings = signals.endings
            with progress_bar(f"Verifying {display_path(path)}", console) as show:
                while not futures.wait([check], timeout=0.2).done:
                    show(*verifier.progress)
                    if signals.endings > endings:  # whoever sent it will not wait
                        verifier.close()
        return check.result()

    return wait_for


def point_of(save: Save) -> ResumePoint:
    main = save.main
    whole = [part for part in save.parts if part.is_whole]
    # Copies of one state differ in size only by the length of their names.
    distinct = any(abs(part.size - main.size) > main.size / 100 + 1024 for part in whole)
    verdicts = [part.verdict for part in save.parts if part.verdict]
    weights = [each for each in verdicts if each.has_weights and not each.weights_guessed]
    tensor_files = [name for name in main.stamp if has_tensor_suffix(name)]
    return ResumePoint(
        path=main.path,
        paths=tuple(part.path for part in save.essential),
        step=save.step,
        format=(main.verdict or Verdict(State.UNKNOWN)).format,
        file=main.path / tensor_files[0] if len(tensor_files) == 1 else None,
        ambiguous=distinct or (not whole and len(weights) > 1),
        shards=tuple(
            main.path / name for name in sorted(main.stamp) if name.endswith(".safetensors")
        ),
        loop_start=save.loop_start,
        is_rescue=save.rescue is not None,
        model=save.model,
        is_snapshot=save.is_snapshot,
    )
