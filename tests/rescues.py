"""Runs jobs/framework_faults.py, and compares it with an undisturbed run."""

import fcntl
import hashlib
import json
import shlex

SCRIPT = "framework_faults.py"
TORCHRUN = "torchrun --standalone --nproc_per_node 2"
# So that one run can have several faults of a kind that would end it.
RESTART_ON_ERRORS = (
    "--mend-set 'rules.again={when: {cause: user_error}, try: [{restart: true, repeat: true}]}'"
)
# The standby's imports would only compete with the other test that is running.
COLD = "--mend-set standby=false"


def undisturbed(trial, command, env=()):
    """The result without mendrun. Tests in any process of one pytest run share it."""
    root = next(p for p in trial.dir.parents if not p.name.startswith("popen-"))
    folder = root / f"undisturbed-{hashlib.sha256(command.encode()).hexdigest()[:8]}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        plain = trial.beside(folder)
        if not plain.has("out/result.json"):
            plain.copy(SCRIPT, "fake_cuda")
            program, *arguments = shlex.split(command)
            try:
                plain.run(shlex.join(arguments), launcher=[program], env=env)
            finally:
                plain.kill_survivors()
    return json.loads((folder / "out/result.json").read_text())


def steps_run(folder):
    path = folder / "out/steps.txt"
    return [int(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def struck(trial):
    return len(list(trial.dir.glob("out/struck-*")))


def starts(summary):
    """The step that each later attempt went on from."""
    return [attempt["first_step"] - 1 for attempt in summary["attempts"][1:]]


def leftovers(trial):
    return [path for path in trial.dir.rglob("*") if "rescue" in path.relative_to(trial.dir).parts]
