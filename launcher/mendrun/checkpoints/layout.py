"""Groups the files of one save into checkpoint files and folders.

Names only say how files that the ledger has belong together. They never make a file ours.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

import re2

from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.save import Part, Save, series, stamp_of, stamp_of_file
from mendrun.policy.programs import Spellings
from mendrun.probe.protocol import has_tensor_suffix

KEPT_FOLDER = ".mendrun-kept"
# Files of formats that can be loaded only as a whole folder.
_FOLDER_FORMAT = re.compile(
    r".*\.distcp|.*_(model|optim)_states\.pt|random_states_\d+\.pkl|trainer_state\.json"
    r"|training_args\.bin|adapter_config\.json|.*\.(safetensors|bin)\.index\.json"
)
# Their files that compiled code may write, which no hook sees.
_FORMAT_STATE = re.compile(
    r"(adapter_|pytorch_|diffusion_pytorch_)?model([-_].*)?\.(safetensors|bin)|\.metadata"
    r"|(optimizer|scheduler|scaler|rng_state)[-_\d]*\.(pt|pth|bin)|tokenizer\.(json|model)"
)
_COMPANION_SUFFIXES = (".json", ".yaml", ".yml", ".npz", ".npy")
_SIDE_FOLDERS = ("best", "best_model", "best_checkpoint", "ema")
# These keep growing through a handle that is already open.
_LOG = re.compile(r"\.(log|out|err|jsonl|csv|wandb)$|tfevents|^log.*\.txt$")
_DIGITS = re.compile(r"\d+")
_DEPTH = 3  # from a file up to its checkpoint's folder
_MOST_FILE_PARTS = 64  # a job that writes more at once is writing a data set
_MOST_LISTED = 20_000


class Layout:
    """How this job lays its saves out."""

    def __init__(self, spellings: Spellings, ledger: Ledger) -> None:
        self.output_folders: set[Path] = set()  # as the job's settings name them
        self._spellings = spellings
        self._ledger = ledger
        self.has_other_nodes = False
        self._step_series: set[str] = set()
        self._is_side_shape = lru_cache(1024)(lambda *names: self.is_side_file(Path(*names)))

    def is_output_folder(self, folder: Path) -> bool:
        """Say whether it is, or holds, the output folder or the working folder."""
        return any(each.is_relative_to(folder) for each in (Path.cwd(), *self.output_folders))

    def folder_around(self, path: Path) -> Path:
        """Return the job's folder that a checkpoint lies in, and that will outlast it."""
        folder = path if path.is_dir() and not path.is_symlink() else path.parent
        while self._is_one_saves_folder(folder):
            folder = folder.parent
        return folder

    def _is_one_saves_folder(self, folder: Path) -> bool:
        """Say whether the job may rotate it away, from a parent that is the job's too."""
        if self.is_output_folder(folder):
            return False
        use = self._ledger.folder(folder)
        is_made_for_a_save = use is not None and use.created and use.first_updates > 0
        is_parent_used = folder.parent in self.output_folders or self._ledger.folder(folder.parent)
        is_named = _matches(self._spellings.step_folders, folder.name)
        return is_named or bool(is_made_for_a_save and is_parent_used)

    def is_side_file(self, path: Path) -> bool:
        """Such as best.pt: the job's, but not where it would go on from."""
        is_side = _matches(self._spellings.not_checkpoints, path.name)
        return is_side or path.parent.name.lower() in _SIDE_FOLDERS

    def may_be_side_file(self, path: str) -> bool:
        """Say quickly whether it may be a side file, since a job may write thousands of files."""
        folder, _, name = path.rpartition(os.sep)
        return self._is_side_shape(os.path.basename(folder), _DIGITS.sub("0", name))

    def _is_beside_state(self, file: Path) -> bool:
        """An output folder may be called `ema` too."""
        if not self.may_be_side_file(str(file)):
            return False
        is_named = _matches(self._spellings.not_checkpoints, file.name)
        return is_named or not self.is_output_folder(file.parent)

    def side_parts_of(self, save: Save, tensors: set[Path]) -> list[Part]:
        """Its files such as best.pt, and those such as best.json that were written with them."""
        files = [file for file in save.files if self._is_beside_state(file)]
        files = [f for f in files if not (f.is_symlink() or self._ledger.was_removed_by_job(f))]
        parts = [
            Part(
                f, stamp_of(f, ["."]), is_companion=not (f in tensors or has_tensor_suffix(f.name))
            )
            for f in files
            if not _LOG.search(f.name)
        ]
        parts = sorted((part for part in parts if part.stamp), key=lambda part: part.is_companion)
        return parts[:_MOST_FILE_PARTS]

    def parts_of(self, save: Save, tensors: set[Path]) -> list[Part]:
        """`tensors` are those of the save's files that are known to hold some."""
        files = [file for file in save.files if not self._is_beside_state(file)]
        files = [f for f in files if not (f.is_symlink() or self._ledger.was_removed_by_job(f))]
        holding = [file for file in files if file in tensors or has_tensor_suffix(file.name)]
        homes = {file.parent: None for file in holding}
        found = {self._checkpoint_folder(home, files, save) for home in islice(homes, 64)}
        folders = {folder for folder in found if folder and found.isdisjoint(folder.parents)}
        parts = [self._folder_part(folder, files, save) for folder in sorted(folders)]
        loose = [file for file in files if folders.isdisjoint(file.parents)]
        lone = [Part(file, stamp_of(file, ["."])) for file in set(loose).intersection(holding)]
        parts += sorted(lone, key=lambda part: (-part.size, part.path))[:_MOST_FILE_PARTS]
        beside = {part.path.parent for part in lone}
        companions = [f for f in loose if f.parent in beside and f.suffix in _COMPANION_SUFFIXES]
        parts += [
            Part(file, stamp_of(file, ["."]), is_companion=True)
            for file in companions[:_MOST_FILE_PARTS]
            if file not in tensors
        ]
        parts = [part for part in parts if part.stamp]
        return parts if any(not part.is_companion for part in parts) else []

    def _checkpoint_folder(self, home: Path, files: list[Path], save: Save) -> Path | None:
        chain = [home, *home.parents][:_DEPTH]
        marked = {file.parent for file in files if _FOLDER_FORMAT.fullmatch(file.name)}
        # Trainer puts DeepSpeed's and FSDP's folders inside its own.
        for folder in reversed(chain):
            if folder in marked and (folder == home or not self.is_output_folder(folder)):
                return folder
        own = [f for f in chain if self.is_first_used_by(save, f) and not self.is_output_folder(f)]
        named = next((folder for folder in own if self._is_named_by_step(folder, save)), None)
        if named:
            self._step_series.add(series(named))
        return named

    def is_first_used_by(self, save: Save, folder: Path) -> bool:
        use = self._ledger.folder(folder)
        return use is not None and (
            use.first_time >= save.began - 0.001 or 0 < use.first_updates == save.updates
        )

    def _is_named_by_step(self, folder: Path, save: Save) -> bool:
        """A job may also create its output folder at its first save, under any name."""
        numbers = re.findall(r"\d+", folder.name)
        counts = {save.step, save.step - 1, *save.counters.values()}
        is_counted = bool(numbers) and int(numbers[-1]) in counts - {0}
        is_known = series(folder) in self._step_series
        return is_counted or is_known or _matches(self._spellings.step_folders, folder.name)

    def _folder_part(self, folder: Path, files: list[Path], save: Save) -> Part:
        own = [str(file.relative_to(folder)) for file in files if folder in file.parents]
        own = [name for name in own if not _LOG.search(os.path.basename(name))]
        is_its_own = self.has_other_nodes or self.is_first_used_by(save, folder)
        is_format = any(_FOLDER_FORMAT.fullmatch(os.path.basename(name)) for name in own)
        is_shared = self.has_other_nodes and not self.is_output_folder(folder)
        unseen: list[str] = []
        if is_shared or (is_format and is_its_own and not self.is_output_folder(folder)):
            unseen = [name for name in list_files(folder) if not self._ledger.wrote(folder / name)]
        unseen = [name for name in unseen if is_shared or self._may_be_part(folder / name, save)]
        stamp = stamp_of(folder, [*own, *unseen])
        unread = tuple(name for name in unseen if is_shared and name in stamp)
        return Part(folder, stamp, unseen=tuple(unseen), unread=unread)

    def _may_be_part(self, file: Path, save: Save) -> bool:
        """A stranger's file, or an earlier run's, must not decide whether the save is good."""
        use = self._ledger.folder(file.parent)
        stamp = stamp_of_file(file)
        is_new = use and stamp and (use.created or stamp[1] / 1e9 >= save.began)
        is_named = _FOLDER_FORMAT.fullmatch(file.name) or _FORMAT_STATE.fullmatch(file.name)
        return bool(is_new and is_named)

    def part_around(self, file: Path) -> Part:
        """Return the checkpoint that a file belongs to, where this run did not see it written."""
        folder = None
        for each in list(file.parents)[: _DEPTH - 1]:
            if self.is_output_folder(each):
                break
            is_named = folder is None and _matches(self._spellings.step_folders, each.name)
            if is_named or any(map(_FOLDER_FORMAT.fullmatch, _names_in(each))):
                folder = each
        return part_at(folder or file)


def part_at(path: Path) -> Part:
    return Part(path, stamp_of(path, list_files(path) if path.is_dir() else ["."]))


def list_files(folder: Path) -> list[str]:
    files = (Path(inner, name) for inner, _, names in os.walk(folder) for name in names)
    files = (file for file in files if KEPT_FOLDER not in file.parts[len(folder.parts) :])
    wanted = (file for file in files if not (_LOG.search(file.name) or file.is_symlink()))
    return [str(file.relative_to(folder)) for file in islice(wanted, _MOST_LISTED)]


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry.name for entry in islice(entries, _MOST_LISTED)]
    return []


def _matches(patterns: Iterable[str], name: str) -> bool:
    text = os.fsencode(name).decode(errors="replace").lower()
    return any(re2.fullmatch(pattern, text) for pattern in patterns)
