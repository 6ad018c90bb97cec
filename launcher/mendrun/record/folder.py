"""The run folder: the names of its files, and which folder a job gets.

It may be the job's output folder too. Where one of the record's names is taken by somebody else's
file, mendrun's own goes into a private subfolder, in which readers look first.
"""

import fcntl
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

from mendrun.migrations import make_private
from mendrun.record import files
from mendrun.record.earlier_runs import EarlierRun, continued_first
from mendrun.record.lease import Lease
from mendrun.record.variables import marks_of

DEFAULT_ROOT = Path(".mendrun")
_PRIVATE_FOLDER = ".mendrun-record"
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
# How to know each file as mendrun's when an earlier process wrote it.
_RECORD: dict[str, Callable[[Path], bool]] = {
    "summary.json": files.is_summary,
    "state.json": files.is_state,
    "events.jsonl": files.is_events,
    "metrics.prom": files.is_metrics,
}
_ATTEMPT_FILES = ("output.log", "output.1.log", "failure.log", "losses.csv", "configs")


class RunFolder:
    """One node's files. The first node writes at the top of the run folder, others in `node-N/`.

    `path` and `ledger` never change. The other paths may, so ask for them at each use.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.private = self.path / _PRIVATE_FOLDER
        # The job's processes append to it, so it has to be where its name cannot be taken.
        self.ledger = self.private / "ledger.jsonl"
        self.live = self.private / "status.json"
        self.variables = self.private / "variables"
        self.setups = self.private / "setups.json"  # it outlasts `archive`
        self.lock: IO[bytes] | None = None
        self.lease = Lease(self.private / "lease")
        self.taken: set[str] = set()  # names that somebody else's files have at the top
        self._written: dict[str, bytes] = {}  # what the summary and the state should now hold
        self._events_size = 0
        self._attempts: set[int] = set()  # those whose folder is ours

    @property
    def root(self) -> Path:
        """Return the folder of the whole job."""
        return self.path.parent if re.fullmatch(r"node-\d+", self.path.name) else self.path

    def of_all_nodes(self) -> list["RunFolder"]:
        return node_folders(self.root)

    @property
    def summary(self) -> Path:
        return self._place("summary.json")

    @property
    def events(self) -> Path:
        return self._place("events.jsonl")

    @property
    def state(self) -> Path:
        return self._place("state.json")

    @property
    def metrics(self) -> Path:
        return self._place("metrics.prom")

    @property
    def owner(self) -> Path:
        return self._place("node")

    @property
    def lock_file(self) -> Path:
        return self._place("lock")

    def attempt(self, number: int) -> Path:
        """In a claimed folder, the first call creates it."""
        name = f"attempt-{number}"
        if self.lock and number not in self._attempts:
            self._attempts.add(number)
            with suppress(OSError):  # the first write into it will say so
                self._yield_name(name)
                self._place(name).mkdir(mode=0o700)
        return self._place(name)

    def log(self, number: int) -> Path:
        return self.attempt(number) / "output.log"

    def excerpt(self, number: int) -> Path:
        return self.attempt(number) / "failure.log"

    def losses(self, number: int) -> Path:
        return self.attempt(number) / "losses.csv"

    def configs(self, number: int) -> Path:
        return self.attempt(number) / "configs"

    def kept_states(self, seed: int) -> Path:
        """Return the folder of the random states and extra states of a framework's checkpoints."""
        return self.private / f"random-{seed:x}"

    def all_kept_states(self) -> list[Path]:
        return list(self.private.glob("random-*"))

    def read_summary(self) -> dict[str, Any]:
        return files.read_object(self.summary) if files.is_summary(self.summary) else {}

    def is_unfinished(self, job: str) -> bool:
        summary = self.read_summary()
        return summary.get("job") == job and summary.get("resumable") is True

    def claim(self, is_own: bool = False) -> bool:
        """Create the folder and lock it. False if a live mendrun has it.

        A node takes its own folder back at once, since its last machine may have lost power.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        # A folder with files of the user's in it stays visible to git.
        if not any(self.path.iterdir()):
            _hide_from_git(self.path)
        self.private.mkdir(mode=0o700, exist_ok=True)
        _hide_from_git(self.private)
        if not files.is_lock(self.lock_file):
            self._yield_name("lock")
        lock = files.open_private(self.lock_file)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return False
        except OSError:
            pass  # some network filesystems have no locks
        if not self.lease.take(is_own):
            lock.close()
            return False
        self.lock = lock
        self._take_over()
        files.open_private(self.ledger).close()
        return True

    def set_owner(self, node: str) -> None:
        """Note which node writes here."""
        if owner_of(self) != node:
            # Nothing shows whose an existing file is, so it is left alone.
            place = self.private / "node" if os.path.lexists(self.owner) else self.owner
            self.replace(place, os.fsencode(node))

    def archive(self) -> None:
        """Make room for a new run, keeping the last one's record."""
        record = [path for path in map(self._place, _RECORD) if path.exists()]
        if record:
            earlier = Path(tempfile.mkdtemp(dir=self.path, prefix="earlier-"))
            for number in self._attempts:
                _move_attempt(self.attempt(number), earlier)
            for path in (*record, self.ledger):
                path.rename(earlier / path.name)
        self._written = {}
        self._events_size = 0
        self._attempts = set()
        self.live.unlink(missing_ok=True)
        self.ledger.unlink(missing_ok=True)
        files.open_private(self.ledger).close()

    def replace(self, path: Path, data: bytes) -> None:
        """Write one of the folder's files, atomically and privately."""
        if path.name not in _RECORD:
            files.write_beside(path, data).replace(path)
            return
        self._replace_record(path.name, data)
        # The job may have written over the other file too, which a rerun needs as well.
        for name, written in self._written.items():
            if name != path.name and not files.holds(self._place(name), written):
                self._replace_record(name, written)

    def append(self, path: Path, data: bytes) -> None:
        """Add to one of the folder's files, privately."""
        is_events = path.name == "events.jsonl"
        if is_events and _size(self.events) != self._events_size:
            self._yield_name(path.name)
        with files.open_private(self.events if is_events else path) as file:
            try:
                file.write(data)
                file.flush()
            finally:  # a full disk may have taken a part
                if is_events:
                    self._events_size = os.fstat(file.fileno()).st_size

    def _place(self, name: str) -> Path:
        inside = self.private / name
        return inside if name in self.taken or os.path.lexists(inside) else self.path / name

    def _yield_name(self, name: str) -> None:
        """Leave the name to whatever has it at the top, if anything does."""
        if os.path.lexists(self.path / name):
            self.private.mkdir(mode=0o700, exist_ok=True)
            self.taken.add(name)

    def _take_over(self) -> None:
        """Sort what is here into an earlier mendrun's files and other people's."""
        for name, is_ours in _RECORD.items():
            path = self._place(name)
            if path.parent == self.private or not is_ours(path):
                self._yield_name(name)
        for path in filter(Path.exists, (self.summary, self.state, self.metrics)):
            self._written[path.name] = path.read_bytes()
        self._events_size = _size(self.events)
        listed = self.read_summary().get("attempts", [])
        begun = max(files.attempts_begun(self.events) or 0, len(listed))
        self._attempts = {n for n in range(1, begun + 1) if self._place(f"attempt-{n}").is_dir()}
        make_private([*map(self._place, _RECORD), *map(self.attempt, self._attempts)])

    def _replace_record(self, name: str, data: bytes) -> None:
        # The check comes between the write and the rename, to leave the job the least time.
        spare = files.write_beside(self._place(name), data)
        if name not in self._written or not files.holds(self._place(name), self._written[name]):
            self._yield_name(name)
        spare.replace(self._place(name))
        self._written[name] = data


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _hide_from_git(folder: Path) -> None:
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
        file.write("*\n")


def _move_attempt(attempt: Path, earlier: Path) -> None:
    """Whatever else has been put in the attempt's folder stays there."""
    target = earlier / attempt.name
    target.mkdir(mode=0o700)
    for name in _ATTEMPT_FILES:
        with suppress(FileNotFoundError):
            (attempt / name).rename(target / name)
    with suppress(OSError):
        attempt.rmdir()


def open_run_folder(
    chosen: Path | None, job: str, node: str | None, is_spare: bool = False
) -> tuple[RunFolder, bool]:
    """Claim the folder, and say whether it holds an unfinished run of this same job."""
    if chosen is None and node is None:
        folder = _claim_default_folder(job)
        with suppress(OSError):
            folder.replace(folder.variables, marks_of(os.environ))
    else:
        places = _places_in(chosen or _folder_of_all_nodes(job), job, node)
        # The top is where users look for the job's result, of which a spare may see nothing.
        places = (f for f in places if not (is_spare and f.path == f.root and owner_of(f) != node))
        folder = next(f for f in places if f.claim(is_own=node is None or owner_of(f) == node))
    if node is not None:
        folder.set_owner(node)
    if folder.is_unfinished(job):
        return folder, True
    folder.archive()
    return folder, False


def node_folders(root: Path) -> list[RunFolder]:
    """List the top of a run folder, and then the other nodes' folders by their numbers."""
    others = sorted(root.glob("node-[0-9]*"), key=lambda path: (len(path.name), path.name))
    return list(map(RunFolder, (root, *others)))


def _places_in(root: Path, job: str, node: str | None) -> Iterator[RunFolder]:
    """Offer a node's own folder from before, or else any: nodes may or may not share `root`."""
    if node is not None:
        yield from (folder for folder in node_folders(root) if owner_of(folder) == node)
    # A rank comes back and wants its state. A host may have been replaced by this one.
    has_rank = node is not None and node.isdecimal()
    numbers = count(int(node) if node and has_rank else 1)
    for folder in map(RunFolder, chain([root], (root / f"node-{n}" for n in numbers))):
        if not (has_rank and owner_of(folder) and folder.is_unfinished(job)):
            yield folder


def owner_of(folder: RunFolder) -> str | None:
    with suppress(OSError):
        return folder.owner.read_text(errors="replace")
    return None


def _scheduler_folder() -> Path | None:
    job_id = next(filter(None, map(os.environ.get, _JOB_ID_VARIABLES)), None)
    return DEFAULT_ROOT / job_id.replace(os.sep, "_") if job_id else None


def _is_another_job_s(path: Path, job: str) -> bool:
    """One allocation may run several jobs."""
    return RunFolder(path).read_summary().get("job") not in (None, job)


def _folder_of_all_nodes(job: str) -> Path:
    """Name the folder that the nodes must arrive at without talking."""
    first = _scheduler_folder()
    if first is None:
        return DEFAULT_ROOT / job[:8]
    return first.with_name(f"{first.name}-{job[:8]}") if _is_another_job_s(first, job) else first


def _claim_default_folder(job: str) -> RunFolder:
    """Claim the unfinished run that this one continues, or else a folder that no job is using."""
    first = _scheduler_folder()
    earlier = sorted(DEFAULT_ROOT.glob(f"*-{job[:8]}"))
    if first:
        stems = (f"{first.name}-", f"{first.name}.")
        earlier = [first, *(path for path in earlier if path.name.startswith(stems))]
    folders = [f for f in map(RunFolder, earlier) if f.read_summary().get("job") == job]
    runs = [EarlierRun.read(f.variables, f.summary, f.is_unfinished(job)) for f in folders]
    for folder in (folders[index] for index in continued_first(runs, os.environ)):
        # A requeued job may be back before the lease of its last machine has expired.
        if folder.claim(is_own=first is not None and not folder.lease.is_being_renewed()):
            return folder
    return next(folder for folder in _new_folders(first, job) if folder.claim())


def _new_folders(first: Path | None, job: str) -> Iterator[RunFolder]:
    """Under a scheduler, the folder of a run that has ended is used again."""
    stem = first.name if first else time.strftime("%Y%m%d-%H%M%S")
    stems = chain([stem], (f"{stem}.{number}" for number in count(2)))
    paths = chain([first] if first else [], (DEFAULT_ROOT / f"{s}-{job[:8]}" for s in stems))
    for folder in map(RunFolder, paths):
        is_taken = _is_another_job_s(folder.path, job) or folder.is_unfinished(job)
        if not (is_taken if first else folder.path.exists()):
            yield folder


def is_live(path: Path) -> bool:
    """Say whether a mendrun is working in this folder now."""
    if RunFolder(path).lease.is_held_elsewhere(time.time()):
        return True
    try:
        with RunFolder(path).lock_file.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
