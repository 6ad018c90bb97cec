"""A job and its supervisor without processes: real files, a real ledger and the real readers.

`Job` writes the ledger as probe/saves/ledger.py does. `Run` drives the manager as the
supervisor's saves.py, join.py and execute.py do.
"""

import itertools
import json
import os
import shutil
import struct
from concurrent.futures import Future
from functools import cache

from mendrun.checkpoints.choose import choose, close_saves, forget_deleted
from mendrun.checkpoints.collect import Timeline
from mendrun.checkpoints.hold import HoldStore
from mendrun.checkpoints.layout import Layout
from mendrun.checkpoints.ledger import Ledger
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.restore import restore
from mendrun.checkpoints.verifying.verify import verify
from mendrun.job.spellings import Vocabulary
from mendrun.probe import protocol
from mendrun.recovery.state import RunState
from mendrun.supervisor.state_file import StoredJob, read_state, state_text

WEIGHTS, OPTIMIZER = "model.weight", "optimizer.exp_avg"
_seconds = itertools.count(1_700_000_000)


def tensors(value, names=(WEIGHTS, OPTIMIZER), serial=0):
    """A safetensors file. All have one size, so that only their times tell them apart."""
    header = {
        name: {"dtype": "F32", "shape": [2], "data_offsets": [8 * index, 8 * index + 8]}
        for index, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + struct.pack("<2f", value, serial) * len(names)


def put(path, data):
    """Write a file with no ledger entry. Its time is simulated, so that a history repeats."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    os.utime(path, (next(_seconds),) * 2)
    return path


def contents(folder):
    """Each file's bytes, and each link's text."""
    paths = [folder / inner / name for inner, _, names in os.walk(folder) for name in names]
    paths += [path for path in folder.glob("*") if path.is_symlink()]
    return {path: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths}


@cache
def _spellings():
    return Vocabulary().general


class InlineVerifier:
    """Stands in for the helper process. It reads only when told to, so it can be behind."""

    def __init__(self):
        self.queue = []

    def hurry(self, is_hurried=True):
        pass

    def submit(self, path, only=None, unread=(), is_urgent=False):
        self.queue.append((Future(), path, None if only is None else [*only]))
        return self.queue[-1][0]

    def read_next(self):
        future, path, only = self.queue.pop(0)
        if future.set_running_or_notify_cancel():
            future.set_result(verify(path, only=only))

    def close(self):
        pass


class Run:
    """The supervisor's side. `job` is the current attempt."""

    def __init__(self, folder, run_folder="run", verifier=InlineVerifier, ranks=1):
        self.out, self.folder = folder / "out", folder / run_folder
        self.out.mkdir(exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        self.ledger, self.warnings, self.moves = self.folder / "ledger", [], []
        self.ledger.touch()
        self._verifier, self._ranks, self._pids = verifier, ranks, itertools.count(100)
        self.manager = self._new_manager()
        self.launch()

    def _new_manager(self):
        ledger, store = Ledger(self.ledger), HoldStore(self.folder)
        layout = Layout(_spellings(), ledger)
        layout.output_folders.add(self.out)
        return CheckpointManager(ledger, layout, store, self._verifier(), self.warnings.append)

    def launch(self, step=0):
        self.job = Job(self, step, [next(self._pids) for _ in range(self._ranks)])
        self.manager.begin_attempt(Timeline({0: step}, first_step_at=next(_seconds)))
        self.store()

    def store(self):
        text = state_text(StoredJob(), RunState(), self.manager.state)
        (self.folder / "state.json").write_text(text)

    def wait(self, check, _=None):
        while isinstance(self.manager.verifier, InlineVerifier) and not check.done():
            self.manager.verifier.read_next()
        return check.result()

    def _read_ledger(self):
        collector = self.manager.collector
        collector.trainers, collector.position = set(self.job.pids), (0, self.job.step)
        self.manager.read_ledger()

    def save_finished(self, pid):
        self._read_ledger()
        self.manager.finished_writing(pid)

    def poll(self):
        self._read_ledger()
        self.manager.make_room()
        if self.manager.advance(lambda save: self.job.step > save.step, self.job.trouble_since):
            self.store()

    def catch_up(self):
        """Poll once the verifier has read everything."""
        self.poll()
        for pending in self.manager.pending.values():
            for check in (pending.checks or {}).values():
                self.wait(check)
        self.poll()

    def job_died(self):
        """Returns the kept files that the attempt changed."""
        self._read_ledger()
        for pid in self.job.pids:
            self.manager.finished_writing(pid, died=True)
        kept = dict(self.manager.kept.take_changed())
        self.store()
        return kept

    def rerun(self):
        """After `kill -9`, a new mendrun has only what is on the disk."""
        self.manager.close()
        self.manager = self._new_manager()
        self.manager.continue_from(read_state(self.folder / "state.json")[2])
        close_saves(self.manager, self.wait)
        forget_deleted(self.manager)

    def roll_back(self, before=None, rescue=None):
        """Choose and restore a save, and launch the job again from it."""
        close_saves(self.manager, self.wait)
        choice = choose(self.manager, before, self.wait)
        choice.rescue = rescue
        self.moves = list(restore(self.manager, choice))
        self.manager.kept.keep()
        if choice.good is None:
            self.manager.start_over()
        self.launch(choice.good.step if choice.good else 0)
        return choice.good

    def fail(self, before=None):
        self.job_died()
        return self.roll_back(before)

    def stop(self):
        """The job dies, and is not launched again."""
        self.job_died()
        close_saves(self.manager, self.wait)
        self.moves = list(restore(self.manager, choose(self.manager, None, self.wait), False))
        self.store()

    def names(self):
        return sorted(os.listdir(self.out))

    def stored(self, purpose):
        """What is "held" or "set-aside", by name."""
        return {path.name: path for path in self.folder.glob(f"{purpose}/*/*")}


class Job:
    """The job's side. Paths are absolute, or relative to the output folder."""

    def __init__(self, run, step, pids):
        self.run, self.step, self.pids, self.updates = run, step, pids, 0
        self.rank, self.background, self.trouble_since = 0, False, None
        self.pause = lambda: None  # called wherever the job could be interrupted
        self.changing = lambda action, path, other: None
        self._writers = set()

    def _append(self, entry):
        with self.run.ledger.open("ab") as file:
            file.write(entry)

    def _record(self, action, path, other=""):
        who = (self.pids[self.rank], self.updates, next(_seconds), self.background)
        self._append(protocol.encode_file_event(action, *who, str(path), str(other)))
        self.changing(action, path, other)

    def train(self, until):
        for pid in sorted(self._writers):
            self.run.save_finished(pid)
        self._writers.clear()
        self.updates, self.step = self.updates + until - self.step, until

    def take_state(self, took_state=True):
        who = (self.pids[self.rank], self.updates, next(_seconds), self.rank)
        snapshot = protocol.Snapshot(*who, 0, self.updates, took_state)
        self._append(b"\n" + protocol.encode(snapshot))

    def mkdir(self, path):
        path = self.run.out / path
        self._record("folder" if path.exists() else "mkdir", path)
        path.mkdir(exist_ok=True)
        self.pause()

    def write(self, path, data, action=None):
        path, is_tensors = self.run.out / path, protocol.has_tensor_suffix(str(path))
        if is_tensors and self.updates and not self.background:
            self._writers.add(self.pids[self.rank])
        if path.exists() and os.path.exists(
            protocol.held_marker(str(self.run.manager.store.markers), path.stat())
        ):
            path.unlink()  # the probe gives a held file a new inode
        self._record(action or ("tensors" if is_tensors else "write"), path)
        for size in (0, -3) if is_tensors else (0,):
            put(path, data[:size])
            self.pause()
        return put(path, data)

    def rename(self, source, target):
        source, target = self.run.out / source, self.run.out / target
        self._record("rename", source, target)
        source.replace(target)

    def symlink(self, path, text):
        if os.path.lexists(self.run.out / path):
            self.remove(path)
        self._record("symlink", self.run.out / path)
        (self.run.out / path).symlink_to(text)

    def remove(self, path):
        path = self.run.out / path
        self._record("remove", path)
        if path.is_symlink() or not path.is_dir():
            return path.unlink()
        for file in sorted(contents(path)):
            self.pause()
            file.unlink(missing_ok=True)
        self._record("remove", path)
        return shutil.rmtree(path, ignore_errors=True)

    def save(self, step, name=None, value=None, then=lambda: None):
        """Train up to the step, write one file and do `then`, and go on until it is verified."""
        self.train(step)
        self.take_state()
        path = self.run.out / (name or f"step_{step}/model.safetensors")
        if path.parent != self.run.out:
            self.mkdir(path.parent)
        self.write(path, tensors(step if value is None else value))
        then()
        self.train(step + 1)
        self.run.catch_up()
        return path
