"""Writes the ledger: every path that this process creates, changes, moves or loads tensors from.

It also keeps a write from reaching a checkpoint through a hard link that mendrun has made.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from _thread import get_ident
from typing import Any

from .. import patch_table as table
from .. import protocol
from ..context import Probe
from ..hooks import Call, Hook
from ..patch_table import Patch
from ..protocol import FileAction, has_tensor_suffix
from .model_saves import ModelSaves

_MOST_READS = 4096  # a job that loads more is reading a data set
_MOST_CALLS = 64  # between two updates; a job that saves more is writing a data set
_MOST_REMEMBERED = 65536
_MOST_REWRITES = 100  # of one file of text, such as a status that is written on every step
_SYSTEM_FOLDERS = ("/dev/null", "/dev/tty", "/dev/std", "/proc/", "/sys/")
_PATH_TYPES = (str, bytes, os.PathLike)


class LedgerWriter:
    """Hooks Python's own file operations, and the libraries that write from compiled code."""

    def __init__(self, probe: Probe, saves: ModelSaves) -> None:
        self._probe = probe
        self._saves = saves
        self._reads: set[str] = set()
        self._rewrites: dict[str, int] = {}
        self._copying: str | None = None
        self._under_way: dict[int, str] = {}  # the file that each thread is saving
        self._calls = (0, 0)  # an update, and how many calls that save have followed it
        guard = probe.hooks.guard
        handlers: dict[str, Hook] = {
            "open": guard(self._opening),
            "os.rename": guard(self._renaming),
            "os.remove": guard(self._removing),
            "os.rmdir": guard(self._removing),
            "shutil.rmtree": guard(self._removing),
            "os.mkdir": guard(self._making_folder),
            "os.symlink": guard(self._symlinking),
            "os.link": guard(self._linking),
            "shutil.copyfile": guard(self._copying_file),
            # These two are for the Crashes observer; a second audit hook would slow the job.
            "os.kill": lambda pid, number: probe.events.signalling.fire(pid, number),
            "sys.excepthook": lambda hook, kind, error, trace: probe.events.uncaught.fire(error),
        }
        self._hook_libraries()

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers and probe.writing_thread != get_ident():
                handlers[event](*args)

        sys.addaudithook(audit)

    def _record(self, action: FileAction, path: str, other: str = "") -> None:
        probe = self._probe
        background = self._saves.in_background
        if probe.rescue_folder and (path + os.sep).startswith(probe.rescue_folder):
            probe.rescue_files.add(other if action == "rename" else path)
            return
        if probe.rescue_folder and other.startswith(probe.rescue_folder):
            probe.rescue_files.add(other)
            action = "remove"
            other = ""
        probe.events.file_event.fire(path)
        probe.link.append_to_ledger(
            protocol.encode_file_event(
                action, probe.pid, probe.updates, time.time(), background, path, other
            )
        )

    # Libraries whose compiled code raises no audit event.

    def _hook_libraries(self) -> None:
        self._watch_saver(table.SAVE, "obj", "f")
        self._watch_loader(table.LOAD, "f")
        self._watch_saver(table.SAVE_SAFETENSORS, "tensors", "filename")
        self._watch_loader(table.LOAD_SAFETENSORS, "filename")
        self._probe.patcher.wrap(table.MAP_FILE, before=self._mapping)
        self._probe.patcher.wrap(table.SAVE_TOKENIZER, after=self._saved_tokenizer)

    def _mapping(self, call: Call) -> None:
        """Notes a read by safetensors' `safe_open`, whose compiled code maps through torch."""
        if call.args:
            self._read(_full_path(call.args[0]))

    def _saved_tokenizer(self, _: Call, files: Any) -> None:
        for file in files or ():
            if isinstance(file, str) and os.path.isfile(file):
                self._record("write", _full_path(file))

    def _watch_saver(self, row: Patch, content: str, destination: str) -> None:
        self._probe.patcher.wrap(
            row, lambda call: self._saving(call, content, destination), self._saved
        )

    def _saving(self, call: Call, content: str, destination: str) -> None:
        self._under_way.pop(get_ident(), None)
        saved, target = call.args[:2] if call.args[1:] else map(call.get, (content, destination))
        is_path = isinstance(target, _PATH_TYPES)
        target = target if is_path else getattr(target, "name", None)
        if not isinstance(target, _PATH_TYPES) or self._probe.writing_thread == get_ident():
            return
        path = _full_path(target)
        is_bare = type(saved) is sys.modules["torch"].Tensor and not saved.requires_grad
        if is_path:
            self._writing("data" if is_bare else "tensors", path, saved)
        elif not is_bare:  # into a file that is open already
            self._saves.writing_tensors(path, saved)
            self._record("tensors", path)
        if not is_bare:
            self._note_call(path)

    def _note_call(self, path: str) -> None:
        """Notes a call that saves, since one that fails or is cut off may leave no file."""
        updates = self._probe.updates
        count = self._calls[1] + 1 if self._calls[0] == updates else 1
        self._calls = (updates, count)
        if count <= _MOST_CALLS:
            self._under_way[get_ident()] = path
            self._record("saving", path)

    def _saved(self, *_: Any) -> None:
        if path := self._under_way.pop(get_ident(), None):
            self._record("saved", path)

    def _watch_loader(self, row: Patch, parameter: str) -> None:
        def path_of(call: Call) -> str:
            source = call.get(parameter)
            source = source if isinstance(source, _PATH_TYPES) else getattr(source, "name", None)
            return _full_path(source) if isinstance(source, _PATH_TYPES) else ""

        def loading(call: Call) -> None:
            if path := path_of(call):
                self._read(path)

        def loaded(call: Call, content: Any) -> None:
            if (path := path_of(call)) and self._probe.is_resume_point(path):
                self._probe.events.loaded_resume_point.fire(content)

        def failed(call: Call, error: BaseException) -> None:
            if isinstance(error, Exception) and (path := path_of(call)):
                self._record("unreadable", path, str(error).partition("\n")[0][:200])

        self._probe.patcher.wrap(row, loading, loaded, failed=failed)

    # Python's own operations. Their audit events come before the operation, which may fail.

    def _opening(self, file: Any, mode: str | None, flags: int) -> None:
        if isinstance(file, int):
            return
        if not flags & (os.O_WRONLY | os.O_RDWR):
            if not self._probe.updates and has_tensor_suffix(os.fsdecode(file)):
                self._read(_full_path(file))
            if not self._probe.updates:
                self._probe.events.opened.fire(file)
            return
        path = _full_path(file)
        if path.startswith(_SYSTEM_FOLDERS) or _is_bytecode(path):
            return
        # os.open may resolve a relative name against a folder that the event leaves out.
        is_certain = mode is not None or os.path.isabs(file)
        if flags & os.O_TRUNC and is_certain and not flags & os.O_EXCL:
            self._writing(self._action_for(path), path)
        elif not os.path.lexists(path):
            if flags & os.O_CREAT:
                self._writing("log" if flags & os.O_APPEND else self._action_for(path), path)
        elif is_certain and not flags & os.O_EXCL:
            self._saves.about_to_change(path)
            self._leave_held_copy(path, truncating=False)
            if flags & os.O_APPEND:
                self._probe.events.appending.fire(path)

    def _action_for(self, path: str) -> FileAction:
        copying = self._copying
        self._copying = None
        return "copy" if path == copying else "tensors" if has_tensor_suffix(path) else "write"

    def _writing(self, action: FileAction, path: str, saved: Any = None) -> None:
        saves = self._saves
        holds_tensors = action == "tensors" or (action == "copy" and has_tensor_suffix(path))
        if holds_tensors:
            saves.writing_tensors(path, saved)
        if action != "data":
            saves.may_be_saving()
            saves.ask_before_writing(path, holds_tensors)
        saves.about_to_change(path)
        if os.access(path, os.F_OK):
            if not os.access(path, os.W_OK):
                return
            self._probe.events.changing_file.fire(path)
            self._probe.events.replacing_file.fire(path, True)
            self._leave_held_copy(path, truncating=True)
            if action == "write" and self._is_rewritten_often(path):
                return
        self._record(action, path)

    def _is_rewritten_often(self, path: str) -> bool:
        """Tells whether to leave this write out of the ledger.

        The ledger must not grow with every step. Files that come with a save always count.
        """
        if len(self._rewrites) > _MOST_REMEMBERED:
            self._rewrites.clear()
        self._rewrites[path] = count = self._rewrites.get(path, 0) + 1
        return count > _MOST_REWRITES and not self._saves.is_saving

    def _renaming(self, source: Any, target: Any, *folders: int) -> None:
        source = _full_path(source)
        target = _full_path(target)
        if _is_relative(folders) or _is_bytecode(target) or not os.path.lexists(source):
            return
        # Compiled code that the probe cannot see may have written it under a temporary name.
        is_new_save = has_tensor_suffix(target) and not has_tensor_suffix(source)
        if is_new_save:
            self._saves.writing_tensors(target)
        elif self._saves.is_saving:
            self._saves.also_wrote(target)
        self._saves.may_be_saving()
        self._saves.ask_before_writing(target, has_tensor_suffix(target))
        self._saves.about_to_change(source)
        self._saves.about_to_change(target)
        self._probe.events.replacing_file.fire(target, False)
        self._record("rename", source, target)
        if is_new_save:
            self._record("tensors", target)

    def _removing(self, path: Any, *folders: int) -> None:
        if not isinstance(path, int) and not _is_relative(folders):
            self._saves.about_to_change(_full_path(path))
            self._probe.events.removing.fire(_full_path(path))
            self._record("remove", _full_path(path))

    def _making_folder(self, path: Any, mode: int, *folders: int) -> None:
        path = _full_path(path)
        if _is_relative(folders) or _is_bytecode(path + "/"):
            return
        self._probe.events.making_folder.fire(path)
        if not os.path.lexists(path):
            self._saves.ask_before_writing(path, False)
            self._record("mkdir", path)
        elif not self._is_rewritten_often(path):
            self._record("folder", path)

    def _symlinking(self, source: Any, target: Any, *folders: int) -> None:
        if not _is_relative(folders) and not os.path.lexists(target):
            self._record("symlink", _full_path(target))

    def _linking(self, source: Any, target: Any, *folders: int) -> None:
        if not _is_relative(folders) and not os.path.lexists(target):
            self._writing("copy", _full_path(target))

    def _copying_file(self, source: Any, target: Any) -> None:
        self._copying = _full_path(target) if isinstance(target, _PATH_TYPES) else None

    def _read(self, path: str) -> None:
        if len(self._reads) >= _MOST_READS or self._saves.in_background or not os.path.isfile(path):
            return
        self._probe.has_read_resume_point |= self._probe.is_resume_point(path)
        self._probe.events.read.fire(path)
        if path not in self._reads:
            self._reads.add(path)
            self._record("read", path)

    def _leave_held_copy(self, path: str, truncating: bool) -> None:
        """Gives the path an inode of its own, or the write would reach mendrun's hard link too."""
        try:
            status = os.stat(path)
            if status.st_nlink > 1 and self._is_marked(status) and _has_room(path, status.st_size):
                detach(os.path.realpath(path), status, truncating)
        except (OSError, ValueError):
            pass  # the job's own write will meet the same error

    def _is_marked(self, status: os.stat_result) -> bool:
        folder = self._probe.orders.held_markers
        markers = (protocol.held_marker(folder, status), protocol.linked_marker(folder, status))
        return any(map(os.path.exists, markers))


def _has_room(path: str, size: int) -> bool:
    """Tells whether a second copy fits on the disk.

    If not, the job needs the held copy's blocks more than mendrun does.
    """
    disk = os.statvfs(path)
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize > size


def detach(path: str, status: os.stat_result, truncating: bool) -> None:
    """Gives a path a file of its own, which is empty if it is about to be truncated."""
    import shutil

    folder, name = os.path.split(path)
    mode = stat.S_IMODE(status.st_mode)
    # Calls that name a folder by its descriptor stay out of the ledger.
    inside = os.open(folder, os.O_RDONLY)
    spare = f".mendrun-{os.getpid()}"
    try:
        with open(os.open(spare, os.O_CREAT | os.O_RDONLY, mode, dir_fd=inside), "rb") as empty:
            os.chmod(empty.fileno(), mode | stat.S_IWUSR)
        if not truncating:
            with (
                open(path, "rb") as old,
                open(os.open(spare, os.O_WRONLY, dir_fd=inside), "wb") as new,
            ):
                shutil.copyfileobj(old, new)
            os.utime(spare, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=inside)
        os.replace(spare, name, src_dir_fd=inside, dst_dir_fd=inside)
    except OSError:
        os.unlink(spare, dir_fd=inside)
    finally:
        os.close(inside)


def _is_bytecode(path: str) -> bool:
    prefix = sys.pycache_prefix
    return "/__pycache__/" in path or bool(prefix and path.startswith(os.path.join(prefix, "")))


def _is_relative(folders: tuple[Any, ...]) -> bool:
    """Tells whether an audit event's names are relative to a descriptor, as inside `rmtree`."""
    return any(folder not in (-1, None) for folder in folders)


def _full_path(file: Any) -> str:
    """Does what `abspath` does, but quickly for a path that needs no tidying."""
    path = os.fsdecode(file)
    if "./" in path or "//" in path or path.endswith((".", "/")) or not path:
        return os.path.abspath(path)
    return path if path[0] == "/" else f"{os.getcwd().rstrip('/')}/{path}"
