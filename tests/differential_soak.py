"""Compares jobs that meet one fault under mendrun with their undisturbed runs.

Each seed draws the habits of jobs/habits.py, and a fault at any moment that the undisturbed run
went through. One seed in ten draws a sharded loop on two ranks instead. The job must end with that
run's bits, or be told that it is not exact and what differs, or be stopped with an explanation.

These jobs are over long before the first timed snapshot would be due. So the interval is short, and
four steps at a random place before the fault are slow.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from forked.trial import ForkedTrial, WarmProcesses
from harness import TWO_RANKS, wait_for
from snapshots import loops

SCRIPT = "habits.py"
WRONG = "WRONG"
# The job's exception does not come back, which mendrun cannot know without a rule.
RESTART_ON_ERRORS = "--mend-set 'rules.again={when: {cause: user_error}, try: [{restart: true}]}'"
# The job waits at its moment while the soak signals mendrun.
STRIKES = {"SIGKILL": "kill", "exception": "raise", "SIGTERM": "wait"}
TIMED = {"SNAPSHOT_SECONDS": "0.1"}
LEAST_EXACT = 0.95
WHAT_DIFFERS = re.compile(
    r"random|data|sample|input|order|schedul|rate|weight|loss|optimizer|\bema\b|state|step", re.I
)


@dataclass(frozen=True)
class Habits:
    loop: str
    folds: int
    folders: str
    skips_finished: bool
    order: str
    generator: str
    dropout: bool
    seeded: bool
    optimizer: str
    schedule: str
    ema: str | None
    early_stopping: bool
    saves: str
    keeps: str
    resume: str
    forgets: list[str]  # in its own resume

    def __str__(self):
        shown = {**asdict(self), "forgets": "+".join(self.forgets)}
        return " ".join(k if v is True else f"{k}={v}" for k, v in shown.items() if v)


@dataclass(frozen=True)
class Outcome:
    seed: int
    habits: Habits | str
    fault: str
    kind: str
    detail: str

    def __str__(self):
        head = f"seed {self.seed}: {self.kind}; {self.fault}"
        return "\n    ".join(filter(None, (head, str(self.habits), self.detail)))


def draw_habits(rng):
    """Leaves out only what no script can do, and what has no one result to compare with."""
    loop = rng.choice(["plain", "trainer", "lightning"])
    folds = rng.choice([1, 1, 2, 3])
    resume = rng.choice(["option", "option", "itself", "itself", "none"])
    # Trainer's names for its checkpoints would not tell a script which fold they are from.
    needs_folders = (loop, resume) == ("trainer", "itself")
    skips_finished = folds > 1 and rng.random() < 0.5
    ema = rng.choice([None, "checkpoint", "beside", None if loop == "plain" else "callback"])
    early_stopping = rng.random() < 0.4
    can_forget = {
        "random": loop != "trainer",
        "scheduler": loop != "trainer",
        "ema": ema and (loop == "plain" or ema != "checkpoint"),
        "patience": early_stopping,
        "position": loop != "lightning",  # which never keeps it
    }
    return Habits(
        loop=loop,
        folds=folds,
        folders="several" if folds > 1 and (needs_folders or rng.random() < 0.5) else "one",
        skips_finished=skips_finished,
        order=rng.choice(["stream", "shuffle", "fixed"]),
        generator=rng.choice(["global", "private"]),
        dropout=rng.random() < 0.6,
        # With no seed, a fold's draws would depend on whether those before it were skipped.
        seeded=skips_finished or rng.random() < 0.75,
        optimizer=rng.choice(["adamw", "momentum"]),
        schedule=rng.choice(["constant", "warm-up", "multi-step", "cyclic", "cosine"]),
        ema=ema,
        early_stopping=early_stopping,
        saves=rng.choice(["epoch", "mid-epoch", *["never"] * (resume == "none")]),
        keeps=rng.choice(["all", "last"]),
        resume=resume,
        forgets=[what for what, can in can_forget.items() if can and rng.random() < 0.25],
    )


def draw_moment(rng, plain):
    """Each place is as likely as any other, however rarely the job comes to it."""
    moments = printed(plain, "moment")
    place = rng.choice(sorted({moment.partition(":")[0] for moment in moments}))
    return rng.choice([moment for moment in moments if moment.startswith(f"{place}:")])


def printed(trial, word):
    return re.findall(rf"^{word} (.*)$", trial.stdout, re.M)


def run_with_fault(trial, kind, moment, rng):
    """Returns the exit status and the summary of the last mendrun."""
    _, fold, step = moment.split(":")
    options = (
        f"--strike {STRIKES[kind]}:{moment} --slow {fold} {rng.randint(1, max(1, int(step) - 4))}"
    )
    command = f"exec {RESTART_ON_ERRORS} python {SCRIPT} {options}"
    process = trial.start(command, env=TIMED)
    if kind == "SIGTERM":
        wait_for(lambda: trial.has("fault") or process.poll() is not None)
        process.terminate()
        wait_for(lambda: trial.events("signal") or process.poll() is not None)
        trial.go_on()
        if process.wait(400) != 0:
            trial.finish(process, process.returncode)
            (trial.dir / "stderr").rename(trial.dir / "stderr-before-signal")
            process = trial.start(command)
    summary = trial.finish(process, process.wait(400))
    assert trial.has("fault"), "the fault did not fire"
    trial.check_clean()
    return process.returncode, summary


def judge(status, summary, result, expected):
    """Returns the kind of outcome, and what there is to say about it."""
    if status != 0:
        if summary["exit_code"] == status and summary["explanation"]:
            return "stopped", f"exit {status}: {summary['explanation']}"
        return WRONG, f"exit {status} with no explanation"
    claims = [attempt.get("exact") for attempt in summary["attempts"]]
    exact = False if False in claims else claims[-1]
    if result in expected:
        return f"same bits, exact {json.dumps(exact)}", " ".join(summary["warnings"])
    warnings = list(filter(WHAT_DIFFERS.search, summary["warnings"]))
    if result and exact is False and warnings:
        return "told", " ".join(warnings)
    return WRONG, f"exit 0, exact {json.dumps(exact)}: {differences(result, expected[0])}"


def differences(result, expected):
    if result is None:
        return "the job printed no results"
    folds = enumerate(zip(json.loads(result), json.loads(expected), strict=True))
    return ", ".join(
        f"fold {fold} has {got[key]} steps, not {value}" if key == "steps" else f"fold {fold} {key}"
        for fold, (got, wanted) in folds
        for key, value in wanted.items()
        if got[key] != value
    )


def soak_sharded(root, warm, seed):
    rng = random.Random(seed)
    engine = rng.choice([each for each in loops.ON_RANKS if each != "ddp"])
    fault = f"{rng.choice(['kill', 'raise', 'term'])}:{rng.randint(1, 40)}:{rng.randint(0, 1)}"
    trial = ForkedTrial(root / f"seed-{seed}" / "job", warm)
    trial.dir.mkdir(parents=True)
    trial.write("train.py", loops.script(loops.ON_RANKS[engine]))
    try:
        expected = loops.undisturbed_ranks(trial)
        env = {**TIMED, "FAULTS": fault, "PAUSE": "0.03"}
        summary = trial.run(f"{loops.OPTIONS} {TWO_RANKS} train.py", env=env)
        assert loops.struck(trial), "the fault did not fire"
        assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == expected
        last = summary["attempts"][-1]
        kind, detail = f"same bits, exact {json.dumps(last['exact'])}", f"from {last['first_step']}"
        shutil.rmtree(trial.dir.parent)
    except Exception as error:
        kind, detail = WRONG, f"{type(error).__name__}: {str(error)[-1500:]}"
    finally:
        trial.kill_survivors()
    return Outcome(seed, f"loop={engine}", fault, kind, detail)


def loop_of(seed):
    return "sharded" if seed % 10 == 9 else draw_habits(random.Random(seed)).loop


def soak(root, warm, seed):
    """Runs one seed. Its folder is kept only if the outcome is wrong."""
    if loop_of(seed) == "sharded":
        return soak_sharded(root, warm, seed)
    rng = random.Random(seed)
    habits = draw_habits(rng)
    fault = rng.choice(list(STRIKES))
    moment = None
    trial = ForkedTrial(root / f"seed-{seed}" / "job", warm)
    trial.dir.mkdir(parents=True)
    trial.copy(SCRIPT)
    trial.write("habits.json", json.dumps(asdict(habits)))
    try:
        plain = trial.undisturbed(SCRIPT, under_mendrun=not habits.seeded)
        moment = draw_moment(rng, plain)
        status, summary = run_with_fault(trial, fault, moment, rng)
        result = next(reversed(printed(trial, "results")), None)
        expected = printed(plain, "results")
        kind, detail = judge(status, summary, result, expected)
    except Exception as error:  # a failed check or a time limit must not end the other seeds
        kind, detail = WRONG, f"{type(error).__name__}: {str(error)[-1500:]}"
    finally:
        trial.kill_survivors()
    if kind != WRONG:
        shutil.rmtree(trial.dir.parent)
    return Outcome(seed, habits, f"{fault} at {moment}", kind, detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--loop", help="only the seeds that draw this one, such as plain")
    parser.add_argument("--mendrun", type=Path, help="the command in another virtual environment")
    args = parser.parse_args()
    python = args.mendrun.absolute().with_name("python") if args.mendrun else sys.executable
    root = Path(tempfile.mkdtemp(prefix="differential-soak-"))
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    seeds = [seed for seed in seeds if args.loop in (None, loop_of(seed))]
    totals = Counter()
    with closing(WarmProcesses(python)) as warm, ThreadPoolExecutor(2) as pool:
        for outcome in pool.map(lambda seed: soak(root, warm, seed), seeds):
            print(outcome, flush=True)
            totals[outcome.kind] += 1
    for kind, count in sorted(totals.items()):
        print(f"{count:4} {kind}")
    if totals[WRONG]:
        sys.exit(f"The wrong runs are kept in {root}")
    shutil.rmtree(root)
    same = sum(count for kind, count in totals.items() if kind.startswith("same bits"))
    if same < LEAST_EXACT * len(seeds):
        sys.exit(f"Only {same} of {len(seeds)} runs ended with the undisturbed run's bits.")


if __name__ == "__main__":
    main()
