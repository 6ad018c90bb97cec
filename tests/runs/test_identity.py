"""A save goes to the training that made it, and a rerun goes on only with the same job."""

import json
from dataclasses import asdict

import pytest

from differential_soak import RESTART_ON_ERRORS, Habits, printed
from harness import NO_SNAPSHOTS, ONE_PROCESS, PAUSE_ON_18, script, wait_for

pytestmark = pytest.mark.trains

ORDINARY = Habits(
    loop="trainer",
    folds=1,
    folders="one",
    skips_finished=False,
    order="shuffle",
    generator="global",
    dropout=True,
    seeded=True,
    optimizer="adamw",
    schedule="cosine",
    ema=None,
    early_stopping=False,
    saves="epoch",
    keeps="all",
    resume="none",
    forgets=["random"],
)


def with_habits(trial, **habits):
    trial.copy("habits.py")
    trial.write("habits.json", json.dumps(asdict(ORDINARY) | habits))
    return printed(trial.undisturbed("habits.py"), "results")


CASES = {
    "folds in one folder": ("kill:forward:2:3", dict(folds=3)),
    "a fold's save that an earlier one writes over": ("kill:forward:1:15", dict(folds=2)),
    "finished folds skipped": ("raise:forward:1:9", dict(folds=3, skips_finished=True)),
    "an option that every fold gets": ("kill:forward:0:9", dict(folds=2, resume="option")),
    "right after its own save": ("kill:saved:0:12", {}),
    "right after a save in mid-epoch": ("kill:saved:0:10", dict(saves="mid-epoch")),
    "at a save that a validation follows": ("kill:saved:0:30", dict(saves="mid-epoch")),
    "at the start of an epoch": ("raise:forward:0:13", dict(early_stopping=True)),
    "in a stream": ("raise:forward:0:15", dict(order="stream")),
    "after early stopping": ("raise:recorded:0:LAST", dict(early_stopping=True)),
}


@pytest.mark.long
@pytest.mark.parametrize("loop", ["trainer", "lightning"])
@pytest.mark.parametrize(("strike", "habits"), CASES.values(), ids=CASES)
def test_a_framework_ends_as_if_undisturbed(trial, loop, strike, habits):
    expected = with_habits(trial, loop=loop, **habits)
    strike = strike.replace("LAST", str(json.loads(expected[0])[0]["steps"]))
    summary = trial.run(f"exec {RESTART_ON_ERRORS} python habits.py --strike {strike}")
    assert trial.has("fault") and printed(trial, "results") == expected
    is_stream = (loop, habits.get("order")) == ("trainer", "stream")  # Trainer loses its place
    assert is_stream or summary["attempts"][-1]["exact"] is not False, summary["warnings"]


@pytest.mark.long
@pytest.mark.parametrize("strike", ["kill:forward:0:9", "kill:ended:0:36"])
def test_a_plain_loop_s_next_fold_never_trains_from_the_first_one_s_save(trial, strike):
    habits = dict(loop="plain", folds=2, folders="several", resume="option", forgets=[])
    expected = with_habits(trial, **habits)
    trial.run(f"exec python habits.py --strike {strike}")
    assert trial.has("fault") and printed(trial, "results") == expected


# Reruns.

SEEDED = script(before=PAUSE_ON_18).replace("seed(0)", 'seed(int(os.environ.get("SEED", 0)))')


def interrupt(trial, text=SEEDED, flags=NO_SNAPSHOTS):
    (trial.dir / "train.py").write_text(text)
    process = trial.start_and_pause(f"exec {flags} python train.py")
    process.terminate()
    trial.finish(process, 143)


def rerun(trial, text, flags="", code=0, **env):
    trial.write("train.py", text)
    return trial.run(f"exec {flags} python train.py", code, env=env)


EDITS = {
    "its rate": (SEEDED.replace("lr=1e-2", "lr=5e-2"), {}, "lr was 0.01, and is 0.05"),
    "its seed, in a variable": (SEEDED, {"SEED": "1"}, "seed"),
    "its loss": (SEEDED.replace("mse_loss", "l1_loss"), {}, "train.py has changed"),
    "its data": (SEEDED.replace("2 * step", "3 * step"), {}, "other samples"),
}


@pytest.mark.long
@pytest.mark.parametrize(("text", "env", "why"), EDITS.values(), ids=EDITS)
def test_a_changed_job_starts_afresh_and_keeps_the_old_files(trial, text, env, why):
    interrupt(trial)
    old = (trial.dir / "out/ckpt_15.pt").read_bytes()
    summary = rerun(trial, text, **env)
    assert trial.result == trial.undisturbed(env=env).result
    assert why in summary["warnings"][0] and "Confirmed" not in trial.stderr
    assert old in [path.read_bytes() for path in trial.dir.rglob("ckpt_15.pt")]


@pytest.mark.long
def test_a_changed_input_file_counts_too(trial):
    text = SEEDED.replace("2 * step", 'int(Path("factor").read_text()) * step')
    (trial.dir / "factor").write_text("2")
    interrupt(trial, text)
    trial.write("factor", "3")
    assert "factor has changed" in rerun(trial, text)["warnings"][0]
    assert trial.result["started_at"] == 0


@pytest.mark.parametrize(
    ("flags", "env"),
    [("", {}), (NO_SNAPSHOTS, {"SLURM_RESTART_COUNT": "1", "EDITOR": "ed"})],
    ids=["past a snapshot with no replay", "with other variables"],
)
@pytest.mark.long
def test_an_edit_that_changes_nothing_goes_on(trial, flags, env):
    interrupt(trial, flags=flags)
    summary = rerun(trial, f"# A note.\n{SEEDED}", **env)
    assert (trial.result["started_at"], summary["attempts"][-1]["exact"]) == (15, True)
    assert "train.py has changed" in summary["warnings"][0]


@pytest.mark.long
def test_a_script_that_seeds_from_the_clock_goes_on(trial):
    text = script(before=PAUSE_ON_18).replace("seed(0)", "seed(time.time_ns())")
    interrupt(trial, text)
    rerun(trial, text)
    assert trial.result["started_at"] == 15


@pytest.mark.long
def test_much_work_is_not_left_behind_unasked_and_mend_resume_goes_on(trial):
    interrupt(trial)
    edited, limit = EDITS["its loss"][0], "--mend-set restarts.max_lost_work=100ms"
    assert "--mend-resume" in rerun(trial, edited, limit, 93)["explanation"]
    assert not trial.has("out/ckpt_20.pt")
    summary = rerun(trial, edited, f"{limit} --mend-resume")
    assert (trial.result["started_at"], summary["attempts"][-1]["exact"]) == (15, False)


@pytest.mark.long
def test_mend_resume_finds_a_failed_run_and_no_finished_one(trial):
    del trial.env["MENDRUN_DIR"]
    rerun(trial, script(before="if step == 18: {}['typo']"), NO_SNAPSHOTS, code=93)
    rerun(trial, script(), "--mend-resume")
    assert trial.result["started_at"] == 15
    rerun(trial, script(), "--mend-resume", 2)
    assert "no unfinished or failed run of train.py" in trial.stderr
    assert "Traceback" not in trial.stderr


def test_a_script_that_is_edited_while_it_runs_is_not_restarted_as_another(trial):
    text = script(before=f"{PAUSE_ON_18}\nif step == 18 and once(): die()")
    (trial.dir / "train.py").write_text(text)
    process = trial.start_and_pause()
    trial.write("train.py", text.replace("lr=1e-2", "lr=5e-2"))
    trial.go_on()
    assert "edited while it ran" in trial.finish(process, 93)["explanation"]


@pytest.mark.parametrize("loop", ["trainer", "lightning"])
@pytest.mark.long
def test_after_a_signal_the_job_runs_on_to_make_a_trail(trial, loop):
    expected = with_habits(trial, loop=loop)
    command = "exec python habits.py --strike wait:forward:0:9"
    process = trial.start(command)
    wait_for(lambda: trial.has("fault"))
    process.terminate()
    wait_for(lambda: trial.events("rescue"))
    trial.go_on()
    trial.finish(process, 143)
    first, second = trial.run(command)["attempts"]
    assert first["last_step"] <= 10 and (second["first_step"], second["exact"]) == (10, True)
    assert printed(trial, "results") == expected


# Whose failure it is.

WORKER = script(before='if step == 18 and "FAULT" in os.environ and once(): die()')


@pytest.mark.long
def test_a_mere_wrapper_is_not_judged_by_its_exit(trial):
    trial.write("worker.py", WORKER)
    trial.write("train.py", "import subprocess; subprocess.run(['python', 'worker.py'])")
    assert len(trial.run(ONE_PROCESS, env={"FAULT": "1"})["attempts"]) == 2
    assert trial.result["step"] == 30


@pytest.mark.long
def test_a_driver_may_replace_its_workers(trial):
    trial.copy("own_workers.py")
    trial.run("exec python own_workers.py", 0, [None], env={"KILL": "1"})
    assert (trial.dir / "launches.txt").read_text() == "driver\n" and trial.has("store-1")


@pytest.mark.long
def test_a_driver_may_end_its_workers_with_a_signal_that_they_answer_by_an_exit_code(trial):
    trial.copy("own_workers.py")
    trial.run("exec python own_workers.py", 0, [None], env={"END": "TERM"})
