"""The soak's runs under a framework, in which no fault may cost more than one step."""

import random

from harness import Trial
from rescues import RESTART_ON_ERRORS, SCRIPT, TORCHRUN, leftovers, starts, steps_run

SPACING = 16  # steps between faults, so that each rescue counts as progress
SAVE_STEPS = 50
FAULTS = [
    "kill:forward", "kill:accumulation", "kill:update", "kill:callback", "hang:forward",
    "raise:forward", "raise:accumulation", "raise:callback",
]  # fmt: skip


def plan_faults(rng, count, framework):
    """Faults in an epoch's last step are left out: Lightning would not validate after it."""
    faults = []
    for number in range(count):
        step = SPACING * (number + 1) + rng.randint(1, 7 if framework == "lightning" else 5)
        faults.append(f"{rng.choice(FAULTS)}:{step}:{rng.randrange(2)}")
    return faults


def run(folder, arguments, **options):
    folder.mkdir(parents=True)
    trial = Trial(folder)
    trial.copy(SCRIPT)
    try:
        summary = trial.run(arguments, **options)
        trial.check_clean()
    finally:
        trial.kill_survivors()
    return trial, summary


def soak_rescue(root, seed, count):
    rng = random.Random(seed)
    framework = ["trainer", "lightning"][seed % 2]
    faults = plan_faults(rng, count, framework)
    job = f"{SCRIPT} {framework} {{}} --accumulation 2 --steps {SPACING * (count + 2)}"
    job = f"{job} --save_steps {SAVE_STEPS}"
    flags = f"{RESTART_ON_ERRORS} --mend-set hang.timeout=8s"
    trial, summary = run(
        root / f"seed-{seed}", f"exec {flags} {TORCHRUN} {job.format(' '.join(faults))}"
    )
    assert len(list(trial.dir.glob("out/struck-*"))) == count, "a fault did not fire"
    assert len(summary["attempts"]) == count + 1 and summary["verified"] and not leftovers(trial)
    for fault, start in zip(faults, starts(summary), strict=True):
        assert int(fault.split(":")[2]) - start in (0, 1), f"{fault} went back to step {start}"
    assert len(steps_run(trial.dir)) <= SPACING * (count + 2) + count
    launcher, *arguments = TORCHRUN.split()
    plain, _ = run(
        root / f"plain-{seed}", f"{' '.join(arguments)} {job.format('')}", launcher=[launcher]
    )
    assert trial.read("out/result.json")["weights"] == plain.read("out/result.json")["weights"]
