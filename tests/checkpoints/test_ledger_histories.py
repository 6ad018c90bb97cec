"""Random histories of a job, a stranger in its folder, and kills, checked after each roll-back.

HISTORIES=0:5000 runs other seeds. A failure prints its seed and its history.
"""

import itertools
import json
import math
import os
import random
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest

from checkpoints.simulation import OPTIMIZER, WEIGHTS, Run, contents, put, tensors
from mendrun.supervisor import state_file

SEEDS = range(*map(int, os.environ.get("HISTORIES", "0:100").split(":")))
BOTH = (WEIGHTS, OPTIMIZER)
PAIR = {"model.safetensors": [WEIGHTS], "optimizer.pt": [OPTIMIZER]}
# Each layout's checkpoint name, and its files in the order of writing. "." is the name itself.
LAYOUTS = {
    "file": ("ckpt_{}.pt", {".": BOTH}),
    "one file": ("last.pt", {".": BOTH}),
    "two files": ("", {"model_{}.pt": [WEIGHTS], "optimizer_{}.pt": [OPTIMIZER]}),
    "two fixed files": ("", PAIR),
    "with JSON": ("", {"model.pt": BOTH, "progress.json": None}),
    "folder": ("step_{}", PAIR),
    "one folder": ("last", PAIR),
    "trainer": ("checkpoint-{}", {"config.json": None, **PAIR, "trainer_state.json": None}),
    "ranks": ("step_{}", {"rank_0.pt": BOTH, "rank_1.pt": BOTH}),
}


class Killed(Exception):
    pass


@dataclass(eq=False)
class Written:
    """What really became of one save."""

    step: int
    is_good: bool
    files: dict = field(default_factory=dict)  # the bytes that belong at each path
    is_complete: bool = False
    is_held: bool = False  # mendrun has had the chance, and no reason to let go of it
    is_stored: bool = False  # state.json has its stamps
    is_rotated: bool = False  # the job has at least begun to remove it
    best: bytes | None = None  # what best.pt held once it was complete

    def is_in(self, found):
        return all(found.get(path) == data for path, data in self.files.items())


class History:
    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.layout = self.random.choice(list(LAYOUTS))
        self.name, self.files = LAYOUTS[self.layout]
        self.renames = bool(self.name) and self.layout != "ranks" and self.chance(0.4)
        self.keeps = self.random.choice([1, 1, 2, 99])
        self.rotates_first = self.chance(0.3)
        self.pointer = self.random.choice([None, "text", "link"]) if "{" in self.name else None
        self.intrusion = self.random.choice([0, 0.05, 0.2])
        self.run = Run(folder, ranks=2 if self.layout == "ranks" else 1)
        self.out, self.serials = self.run.out, itertools.count(1)
        self.saves = []  # those that the current attempt builds on, oldest first
        self.has_best = False
        self.foreign = {}  # the stranger's files
        self.was_moved = False  # to a rerun, a checkpoint that the user renamed was deleted
        self.log = [f"{self.layout}, renames={self.renames}, keeps={self.keeps}"]

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, *words):
        self.log.append(" ".join(map(str, words)).replace(f"{self.out}/", ""))

    def paths(self, step, name=None):
        root = self.out / (name or self.name.format(step))
        return [root / file.format(step) for file in self.files]

    def play(self):
        for _ in range(4):
            self.run.job.pause, self.run.job.changing = self.pause, self.changing
            with suppress(Killed):
                for _ in range(self.random.randint(1, 5)):
                    self.save()
            self.recover()

    # The job.

    def pause(self):
        if self.chance(0.2):
            self.poll()
        if self.chance(self.intrusion):
            self.intrude()
        if self.chance(0.02):
            raise Killed

    def poll(self):
        self.note("poll")
        verifier = self.run.manager.verifier
        while verifier.queue and self.chance(0.8):
            verifier.read_next()
        self.run.poll()

    def changing(self, action, path, other, by="job"):
        """What the job itself does to a stranger's file is not mendrun's doing."""
        self.note(f"{by}:", action, path, other)
        if action in ("mkdir", "folder"):
            return
        inside = {file: data for file, data in self.foreign.items() if file.is_relative_to(path)}
        for file in inside:
            if action != "remove" or not path.is_dir():
                del self.foreign[file]
        if action == "rename":
            self.foreign.pop(other, None)
            self.foreign |= {other / file.relative_to(path): data for file, data in inside.items()}

    def remove(self, path):
        try:
            self.run.job.remove(path)
        finally:
            self.foreign = {file: data for file, data in self.foreign.items() if file.exists()}

    def save(self):
        job = self.run.job
        job.train((job.step // 10 + 1) * 10)
        if job.trouble_since is None and self.chance(0.12):
            job.trouble_since = job.step - 5
        flaw = self.random.choices([None, "nan", "torn"], [8, 2, 1])[0]
        self.note("step", job.step, flaw, "trouble since", job.trouble_since)
        if self.rotates_first:
            self.rotate(self.keeps - 1)
        self.saves.append(save := Written(job.step, flaw is None))
        self.write(save, flaw)
        self.pause()
        self.point_at(self.name.format(job.step))
        if self.chance(0.2):
            self.has_best = True
            job.write("best.pt", tensors(job.step, serial=next(self.serials)), "copy")
        save.best = contents(self.out).get(self.out / "best.pt")
        self.rotate(self.keeps)
        job.train(job.step + 1)
        save.is_held = True
        for _ in range(self.random.randint(0, 4)):
            self.pause()
        if self.chance(0.6):
            self.note("catch up")
            self.run.catch_up()

    def write(self, save, flaw):
        job, name = self.run.job, self.name.format(save.step)
        first = name if not self.renames else f"{name}.tmp" if "." in self.files else f"tmp-{name}"
        took_state = set()
        flawed = self.random.choice([i for i, names in enumerate(self.files.values()) if names])
        for index, (path, names) in enumerate(
            zip(self.paths(save.step, first), self.files.values(), strict=True)
        ):
            job.rank = index % len(job.pids)
            if index < len(job.pids) and path.parent != self.out:
                job.mkdir(path.parent)
            if names and job.rank not in took_state:
                took_state.add(job.rank)
                job.take_state()
                self.pause()
            value = math.nan if flaw == "nan" and index == flawed else save.step
            state = {"global_step": save.step, "serial": next(self.serials)}
            data = tensors(value, names, state["serial"]) if names else json.dumps(state).encode()
            save.files[path] = data[:-5] if flaw == "torn" and index == flawed else data
            job.write(path, save.files[path])
            if len(save.files) < len(self.files) or self.renames:
                self.pause()
        job.rank = 0
        if self.renames:
            self.publish(first, name)
            save.files = dict(zip(self.paths(save.step), save.files.values(), strict=True))
        save.is_complete = True

    def publish(self, first, name):
        target = self.out / name
        if target.exists() and self.chance(0.5):
            if (self.out / f"{name}.old").is_dir():
                self.remove(f"{name}.old")
            self.run.job.rename(name, f"{name}.old")
            self.pause()
        if target.is_dir():
            self.remove(name)
        self.run.job.rename(first, name)

    def point_at(self, name):
        if self.pointer == "text":
            self.run.job.write("latest", name.encode())
        elif self.pointer == "link":
            self.run.job.symlink("latest", name)

    def rotate(self, keeps):
        is_series = "{" in self.name + "".join(self.files)
        for save in self.saves[: max(0, len(self.saves) - keeps)] if is_series else ():
            folder = [self.out / self.name.format(save.step)] if self.name else []
            save.is_rotated = True
            for path in filter(Path.exists, folder or self.paths(save.step)):
                self.remove(path)

    # The stranger.

    def intrude(self):
        self.random.choice(
            [self.same_series, self.inside, self.overwrite, self.overwrite, self.copy, self.move]
        )()

    def is_open(self, path):
        """No record can tell who wrote a file until mendrun has seen the job finish it."""
        newest = self.saves[-1] if self.saves else None
        unsure = [s for s in self.saves if not s.is_stored or (s is newest and not s.is_held)]
        paths = [file for save in unsure for file in (*save.files, *self.paths(save.step))]
        return path in paths or "tmp" in str(path.relative_to(self.out))

    def put(self, path, data=None, replace=False):
        self.note_stored()
        if self.is_open(path):
            return
        value = self.random.choice([7, 7, math.nan])
        data = data or tensors(value, serial=next(self.serials))[: self.random.choice([None, -5])]
        self.note("stranger:", "replaces" if replace else "writes", path)
        if replace:
            path.unlink(missing_ok=True)
        elif path.exists():  # the write reaches the held copy too
            for save in self.saves:
                save.is_held &= path.read_bytes() not in save.files.values()
            same = [file for file in self.foreign if file.exists() and file.samefile(path)]
            self.foreign |= dict.fromkeys(same, data)
        self.foreign[put(path, data)] = data

    def own_save(self):
        found = contents(self.out)
        present = [save for save in self.saves[-3:] if save.is_complete and save.is_in(found)]
        return self.random.choice(present) if present else None

    def same_series(self):
        for path in self.paths(self.run.job.step // 10 * 10 + self.random.choice([5, 10, 500])):
            self.put(path)

    def inside(self):
        folders = [path for path in sorted(self.out.iterdir()) if path.is_dir()]
        folder = self.random.choice(folders or [self.out]).resolve()
        name = self.random.choice(["notes.txt", "merged.safetensors", "eval/scores.pt"])
        self.put(folder / name, b"notes %d" % next(self.serials) if "txt" in name else None)

    def overwrite(self):
        if self.saves:
            path = self.random.choice(self.paths(self.random.choice(self.saves[-3:]).step))
            self.put(path, replace=self.chance(0.5))

    def copy(self):
        if save := self.own_save():
            name = self.name.format(save.step + 1000) if "{" in self.name else f"copy_{self.name}"
            for path, data in zip(self.paths(save.step, name), save.files.values(), strict=True):
                self.put(path, data, replace=True)

    def move(self):
        """The user renames one of our checkpoints, which makes it theirs."""
        self.note_stored()
        save = self.own_save()
        if save and self.name and not any(map(self.is_open, save.files)):
            source = self.out / self.name.format(save.step)
            target = self.out / f"mine_{next(self.serials)}_{source.name}"
            self.changing("rename", source, target, by="stranger")
            source.rename(target)
            self.foreign |= contents(target) if target.is_dir() else {target: target.read_bytes()}
            self.was_moved = True

    # The roll-back.

    def note_stored(self):
        stored = json.loads((self.run.folder / "state.json").read_text())["saves"]
        steps = {save["step"] for save in stored if save["parts"]}
        for save in self.saves:
            save.is_stored |= save.step in steps

    def recover(self):
        trouble, is_rerun = self.run.job.trouble_since, self.chance(0.35)
        before = trouble if not is_rerun and self.chance(0.8) else None
        self.note("mendrun is killed" if is_rerun else "the job dies", "before", before)
        if not is_rerun:
            self.run.job_died()
        if self.chance(self.intrusion * 5):
            self.intrude()
        self.note_stored()
        found = contents(self.out)
        if is_rerun:  # a rerun cannot know a save that was removed before the state was stored
            self.saves = [save for save in self.saves if save.is_stored or not save.is_rotated]
        least = self.newest_good(found, before, is_rerun)
        if is_rerun:
            self.run.rerun()
        chosen = self.run.roll_back(before)
        self.note("chose", chosen and chosen.step, *self.run.moves)
        self.check_files(found, before)
        self.check_choice(chosen, least, before)
        self.saves = [save for save in self.saves if chosen and save.step <= chosen.step]
        if chosen:
            self.saves[-1].best = contents(self.out).get(self.out / "best.pt")
        for save in self.saves:
            save.is_held = save.step == chosen.step and save.is_complete
        self.note_stored()

    def newest_good(self, found, before, is_rerun):
        """Only the newest good save is held. An older one counts while it is in its place."""
        good = [save for save in self.saves if save.is_good and save.is_complete]
        good = [save for save in good if save.step < (before or math.inf)]
        if self.has_best:  # a save that the job was not seen to leave may lack its best.pt
            good = [save for save in good if save.is_held and (save.is_stored or not is_rerun)]
            if self.intrusion or good[-1:] != [s for s in self.saves if s.is_good][-1:]:
                return None
        may_be_held = not (is_rerun and self.was_moved)
        for save in reversed(good):
            is_held = save.is_held and may_be_held and (save.is_stored or not is_rerun)
            is_free = self.foreign.keys().isdisjoint(save.files)
            if is_free and (is_held or save.is_in(found)):
                return save
            may_be_held &= not (save.is_stored or save.is_held)
        return None

    def check_files(self, found, before):
        now = contents(self.out)
        for path, data in self.foreign.items():
            assert now.get(path) == data, f"the stranger's {path} was moved or changed"
        everything = {*now.values(), *contents(self.run.folder / "set-aside").values()}
        for path, data in found.items():
            assert data in everything, f"{path} was destroyed"

    def check_choice(self, chosen, least, before):
        now = contents(self.out)
        assert not least or (chosen and chosen.step >= least.step), f"{least.step} was lost"
        if chosen is None:
            return
        (save,) = [save for save in self.saves if save.step == chosen.step]
        used = {part.path / name for part in chosen.essential for name in part.stamp}
        assert used.isdisjoint(self.foreign), "a stranger's file was resumed from"
        assert save.step < (before or math.inf), "it was saved after the trouble began"
        if len(save.files) == len(self.files) and save.is_in(now):
            assert save.is_good, "a bad save was chosen"
        else:
            # Nothing shows that a first save lacks a file, and a whole one needs no companion.
            is_excused = not (save.is_complete or (least and self.layout != "with JSON"))
            is_excused |= self.layout == "with JSON" and self.intrusion > 0
            assert is_excused, "the chosen save is not whole, or not in place"
            assert all(now[path] == save.files[path] for path in used)
        if save.is_held and not self.intrusion:
            assert now.get(self.out / "best.pt") == save.best, "best.pt is another step's"
        self.check_nothing_misleads(save, chosen.main.path, before)

    def check_nothing_misleads(self, save, path, before):
        """A job that looks for its newest checkpoint by itself must find the chosen one."""
        now = contents(self.out)
        for later in self.saves[self.saves.index(save) + 1 :]:
            is_bad = not later.is_good or later.step >= (before or math.inf)
            is_left = later.is_complete and is_bad and later.is_in(now)
            assert not is_left, f"the job would find the bad save {later.step}"
            folder = self.paths(later.step)[0].parent
            if "{" in self.name and folder != self.out and folder.exists() and not self.intrusion:
                is_rotated = later is not self.saves[-1] and not any(folder.iterdir())
                assert is_rotated, f"the job would find what is left of {later.step}"
        # An empty file that was never seen to name a save is not known to be a pointer.
        if (name := now.get(self.out / "latest")) and save.is_complete and not self.intrusion:
            assert os.fsdecode(name) == path.name, "the pointer names another save"


@pytest.mark.parametrize("first", SEEDS[::50])
def test_no_strangers_file_is_touched_and_no_good_save_is_lost(first, tmp_path, monkeypatch):
    monkeypatch.setattr(state_file, "TypeAdapter", cache(state_file.TypeAdapter))  # for speed
    for seed in range(first, min(first + 50, SEEDS.stop)):
        (folder := tmp_path / str(seed)).mkdir()
        history = History(seed, folder)
        try:
            history.play()
        except Exception:
            print(f"Seed {seed}", *history.log, sep="\n")
            raise
        shutil.rmtree(folder)
