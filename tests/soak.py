"""Injects seeded faults into real jobs: `python tests/soak.py --faults 200`.

Each run must end with the weights of an undisturbed one, leave no process behind, and after
every fault resume from the last checkpoint that was saved before it. The seed also picks
how the job saves and resumes, its other habits, and who else writes in its output folder. What
those others write must stay as it is. Two seeds in five run a framework, and test rescues.
"""

import argparse
import functools
import io
import json
import math
import random
import shutil
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import torch

from harness import NO_SNAPSHOTS, TWO_RANKS, Trial
from soak_rescue import soak_rescue

KINDS = ["kill", "kill in the update", "hang", "nan", "torn save", "kill at the restart"]
SPACING = 20  # steps between faults, so that there is progress after each
# A dropped update would leave other weights than an undisturbed run's, so each NaN is rolled back.
FLAGS = "--mend-set hang.timeout=4s --mend-set numerics.max_skipped=0"

FAULTS = """
    faults = json.loads(Path("faults.json").read_text())

    def strikes(kind, at):
        for number, fault in enumerate(faults):
            mine = fault["rank"] == int(os.environ.get("RANK", 0))
            if mine and fault["kind"] == kind and at == fault["step"]:
                return once(f"fault-{number}")
        return False
"""
AT_THE_START = """
    if (out / "last_epoch.txt").exists() and rank == 0:
        print("epoch", (out / "last_epoch.txt").read_text() or 0, flush=True)
    for fault in faults:
        if fault["kind"] == "kill at the restart" and fault["step"] == step:
            if strikes(fault["kind"], step): die()
"""
BEFORE = """
    if step == started_at + 1 and rank == 0:
        print("started at", started_at, flush=True)
    if strikes("kill", step): die()
    if strikes("hang", step): time.sleep(3600)
    if strikes("nan", step): x = x * float("nan")
"""
UPDATE = """
    optimizer.zero_grad()
    loss.backward()
    if strikes("kill in the update", step): die()
    optimizer.step()
"""
# Where the state of a step goes.
LAYOUTS = {
    "numbered": "run1_step{step}.pt",
    "in place": "run1_last.pt",
    "folders": "run1_step{step}/state.pt",
}
SAVE = """
    path, previous = out / LAYOUT.format(step=step), out / LAYOUT.format(step=step - 5)
    path.parent.mkdir(exist_ok=True)
    written = path.with_suffix(".tmp") if "atomic rename" in HABITS else path
    torch.save(state(), written)
    if "pointer" in HABITS and written == path: point_to(path)
    if strikes("torn save", step):
        os.truncate(written, written.stat().st_size // 2)
        die()
    if written != path:
        os.replace(written, path)
        if "pointer" in HABITS: point_to(path)
    if previous.parent != out: shutil.rmtree(previous.parent, ignore_errors=True)
    elif previous != path: previous.unlink(missing_ok=True)
"""
HELPERS = """
    import shutil

    def point_to(path):
        (out / "latest").write_text(path.relative_to(out).parts[0])

    def load_from(path):
        return load(path / "state.pt" if path.is_dir() else path)
"""
RESUMES = {
    "option": "if args.resume: step = load_from(Path(args.resume))",
    "newest": """
        saved = list(out.glob(LAYOUT.format(step="*")))
        number = lambda path: int("".join(filter(str.isdigit, str(path))))
        if saved: step = load(max(saved, key=number))
    """,
    "pointer": 'if (out / "latest").exists(): step = load_from(out / (out / "latest").read_text())',
}
AFTER_A_SAVE = {
    "best.pt": 'if step % 15 == 0: torch.save(model.state_dict(), out / "best.pt")',
    "samples": 'if step % 10 == 0: torch.save(x, path.with_name(f"samples_{step}.pt"))',
    "small files": """
        if step % 35 == 0:
            (out / "features").mkdir(exist_ok=True)
            for index in range(200): torch.save(y, out / f"features/{step}_{index}.pt")
    """,
    "linear probe": """
        if step % 15 == 10:
            head = nn.Linear(8, 1)
            fitter = torch.optim.SGD(head.parameters(), lr=0.01)
            for _ in range(3):
                head(torch.ones(8)).square().sum().backward()
                fitter.step()
            del head, fitter
    """,
    "last_epoch.txt": '(out / "last_epoch.txt").write_text(str(1 + step // 100))',
}
JOB_HABITS = ["atomic rename", "pointer", *AFTER_A_SAVE]
STRANGERS = ["neighbour", "user's copy"]


@dataclass(frozen=True)
class Style:
    """How a job saves and resumes, and what else happens in its output folder."""

    layout: str = "in place"
    resume: str = "newest"
    habits: tuple[str, ...] = ()


def plan_style(rng):
    habits = tuple(habit for habit in JOB_HABITS + STRANGERS if rng.random() < 0.5)
    resumes = ["option", "newest", "pointer"] if "pointer" in habits else ["option", "newest"]
    if "neighbour" in habits:  # mendrun has to choose, and could choose a stranger's
        resumes = ["option"]
    return Style(rng.choice(list(LAYOUTS)), rng.choice(resumes), habits)


def plan_faults(rng, count, ranks):
    faults, step = [], 0
    while len(faults) < count:
        kind, rank = rng.choice(KINDS), rng.randrange(ranks)
        if kind == "kill at the restart":
            if faults and faults[-1]["kind"] != kind:
                faults.append(dict(kind=kind, rank=rank, step=last_save_before(faults[-1])))
        elif kind == "torn save":
            step += SPACING
            faults.append(dict(kind=kind, rank=0, step=step))
        else:
            step += SPACING
            # After the backward pass, the other rank could still finish the step and save it.
            offset = rng.randint(2, 4 if kind == "kill in the update" else 5)
            faults.append(dict(kind=kind, rank=rank, step=step + offset))
    return faults


def last_save_before(fault):
    return (fault["step"] - 1) // 5 * 5


def prepare(folder, faults, style):
    folder.mkdir(parents=True)
    trial = Trial(folder)
    trial.write("faults.json", json.dumps(faults))
    constants = f"LAYOUT, HABITS = {LAYOUTS[style.layout]!r}, {style.habits!r}"
    extras = [code for habit, code in AFTER_A_SAVE.items() if habit in style.habits]
    trial.script(
        top=joined(constants, FAULTS, HELPERS),
        resume=joined(RESUMES[style.resume], AT_THE_START),
        before=BEFORE,
        update=UPDATE,
        save=joined(SAVE, *extras),
        **({} if style.resume == "option" else {"options": ""}),
    )
    return trial


def joined(*parts):
    return "\n".join(map(dedent, parts))


def look_alike(content, number):
    """A checkpoint of the same shape with other weights. Some are NaN, and some are torn."""
    saved, buffer = torch.load(io.BytesIO(content)), io.BytesIO()
    factor = math.nan if number % 5 == 0 else 0.5
    saved["model"] = {name: factor * tensor for name, tensor in saved["model"].items()}
    torch.save(saved | {"step": saved["step"] + 5}, buffer)
    return buffer.getvalue()[: 1000 if number % 7 == 0 else None]


def write_as_strangers(trial, style, done):
    """Under names that differ from the job's only in their digits."""
    layout, number = LAYOUTS[style.layout], 0
    while not done.wait(0.5):
        content = b""
        with suppress(OSError, StopIteration):  # there is no save yet, or it has just gone
            saves = trial.dir.glob(f"out/{layout.format(step='*')}")
            content = next(saves).read_bytes()
        if not zipfile.is_zipfile(io.BytesIO(content)):
            continue
        number, files = number + 1, {}
        if "neighbour" in style.habits:
            name = layout.replace("run1", f"run{1 + number}").format(step=5 * number)
            files[name] = look_alike(content, number)
        if "user's copy" in style.habits:
            files[layout.replace("run1", f"run{9000 + number}").format(step=5 * number)] = content
        for name, data in files.items():
            trial.inputs[f"out/{name}"] = data
            (trial.dir / "out" / name).parent.mkdir(exist_ok=True)
            (trial.dir / "out" / name).write_bytes(data)


@contextmanager
def strangers(trial, style):
    """This process is no part of the job, so what a thread of it writes is a stranger's."""
    done, own = threading.Event(), len(trial.inputs)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write_as_strangers, trial, style, done)
        try:
            yield
        finally:
            done.set()
    writing.result()
    assert len(trial.inputs) > own or not set(STRANGERS) & set(style.habits), "no stranger wrote"


@functools.cache
def undisturbed(root, ranks, steps):
    plain = prepare(Path(tempfile.mkdtemp(dir=root)) / "plain", [], Style())
    launcher = ["torchrun", *TWO_RANKS.split()] if ranks == 2 else ["python"]
    assert plain.start(f"train.py --steps {steps}", launcher).wait() == 0
    return plain.result["weights"]


def soak(root, seed, count, style=None):
    rng = random.Random(seed)
    ranks, steps = 1 + seed % 2, (count + 1) * SPACING
    faults = plan_faults(rng, count, ranks)
    style = style or plan_style(rng)
    trial = prepare(root / f"seed-{seed}", faults, style)
    launcher = TWO_RANKS if ranks == 2 else "exec"
    command = "train.py" if ranks == 2 else "python train.py"
    try:
        with strangers(trial, style):
            summary = trial.run(f"{launcher} {FLAGS} {NO_SNAPSHOTS} {command} --steps {steps}")
        trial.check_clean()
    finally:
        trial.kill_survivors()
    assert all(trial.has(f"fault-{number}") for number in range(count)), "a fault did not fire"
    assert len(summary["attempts"]) == count + 1 and summary["verified"]
    starts = [int(line.split()[-1]) for line in trial.stdout.splitlines() if "started at" in line]
    saves = [last_save_before(f) for f in faults if f["kind"] != "kill at the restart"]
    assert starts == [0, *saves], f"resumed from {starts[1:]}, not {saves}"
    epochs = [int(line.split()[-1]) for line in trial.stdout.splitlines() if "epoch" in line]
    assert max(epochs, default=0) <= 1 + steps // 100, "last_epoch.txt was rewritten"
    assert trial.result["weights"] == undisturbed(root, ranks, steps)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--faults-per-run", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="soak-"))
    seeds = range(args.first_seed, args.first_seed + args.faults // args.faults_per_run)
    with ThreadPoolExecutor(2) as pool:
        kinds = {seed: soak_rescue if seed % 5 < 2 else soak for seed in seeds}
        runs = {seed: pool.submit(kinds[seed], root, seed, args.faults_per_run) for seed in seeds}
        for seed, run in runs.items():
            print(
                f"seed {seed}: {run.exception()!r}" if run.exception() else f"seed {seed}: ok",
                flush=True,
            )
    failed = sum(bool(run.exception()) for run in runs.values())
    print(f"{len(runs) - failed} passed, {failed} failed")
    if failed:
        sys.exit(f"The runs are kept in {root}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
