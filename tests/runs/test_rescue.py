"""Rescues under real frameworks: at a failure, on a signal, on request and on a timer."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import MENDRUN, NO_SNAPSHOTS, ONE_PROCESS, PAUSE_ON_18, free_port, wait_for
from rescues import (
    COLD,
    RESTART_ON_ERRORS,
    SCRIPT,
    TORCHRUN,
    leftovers,
    starts,
    steps_run,
    struck,
    undisturbed,
)

pytestmark = [pytest.mark.trains, pytest.mark.long]

ALL_STEPS = list(range(1, 25))
TRAINER = f"python {SCRIPT} trainer"
LIGHTNING = f"python {SCRIPT} lightning"
PROGRAMS = Path(__file__).parents[2] / "programs"


@pytest.fixture(autouse=True)
def _job(trial):
    trial.copy(SCRIPT)


def start_training(trial, command, steps=3):
    process = trial.start(command)
    wait_for(lambda: len(steps_run(trial.dir)) >= steps or process.poll() is not None)
    assert process.poll() is None, trial.stderr[-6000:]
    return process


@pytest.mark.cold
def test_either_rank_saves_alone_and_one_inside_its_update_does_not(trial):
    job = f"{TORCHRUN} {SCRIPT} trainer {{}} --accumulation 2"
    faults = "kill:accumulation:5:1 kill:forward:13:0 kill:update:20:all"
    summary = trial.run(f"exec {COLD} {job.format(faults)}", 0, ["crash"] * 3 + [None])
    assert starts(summary) == [4, 12, 12] and struck(trial) >= 3
    assert [attempt["resume"] for attempt in summary["attempts"][1:]] == ["full"] * 3
    assert trial.read("out/result.json") == undisturbed(trial, job.format(""))
    assert summary["verified"] and not leftovers(trial)
    assert [path.name for path in trial.dir.glob("out/checkpoint-*")] == ["checkpoint-24"]


def test_a_mistake_in_the_evaluation_costs_no_training(trial):
    options = '{"eval_strategy": "steps", "eval_steps": 10, "save_total_limit": 1}'
    command = f"exec {TRAINER} raise:evaluation:10:0 --save_steps 4 --options '{options}'"
    summary = trial.run(command, 93, ["user_error"])
    assert "add --resume_from_checkpoint out/checkpoint-10" in summary["explanation"]
    assert "before the evaluation" in summary["warnings"][0] and "KeyError" in trial.stderr
    saved = sorted(path.name for path in trial.dir.glob("out/checkpoint-*"))
    assert saved == ["checkpoint-10", "checkpoint-8"], "the job's own was rotated away"
    trial.run(f"{command} --resume_from_checkpoint out/checkpoint-10", 0, [None])
    assert steps_run(trial.dir) == ALL_STEPS and not leftovers(trial)


def test_a_rescue_that_fails_gives_way_to_the_jobs_own_checkpoint(trial):
    """The disk is full, then the rank dies as it saves, and then it takes too long."""
    faults = [
        f"raise:forward:{step}:0 {kind}:save:{step}:0"
        for step, kind in ((7, "full"), (13, "kill"), (18, "hang"))
    ]
    flags = f"{RESTART_ON_ERRORS} --mend-set rescue.timeout=3s"
    summary = trial.run(f"exec {flags} {TRAINER} {' '.join(faults)} --save_steps 5")
    assert starts(summary) == [5, 10, 15] and struck(trial) == 6
    said = " ".join(event["text"] for event in trial.events("not_rescued"))
    assert all(why in said for why in ("No space left", "died while it saved", "rescue.timeout"))
    assert trial.read("out/result.json") == undisturbed(trial, TRAINER) and not leftovers(trial)


def test_a_job_that_cannot_load_its_rescue_goes_back_to_its_own_checkpoint(trial):
    refusal = 'assert "rescue" not in str(args.resume_from_checkpoint)\nRANK, WORLD ='
    trial.write(SCRIPT, (trial.dir / SCRIPT).read_text().replace("RANK, WORLD =", refusal))
    faults = "raise:forward:8:0 --save_steps 5"
    summary = trial.run(f"exec {RESTART_ON_ERRORS} {TRAINER} {faults}")
    resumed = [Path(attempt["resumed_from"]).name for attempt in summary["attempts"][1:]]
    assert resumed == ["checkpoint-7", "checkpoint-5"]
    assert "could not resume from the rescue" in summary["warnings"][0]
    assert trial.read("out/result.json") == undisturbed(trial, TRAINER)


def test_a_rescue_from_a_later_training_is_not_given_to_the_first(trial):
    main = "    trainer = Trainer(\n"
    first = "    Trainer(Regressor(), TrainingArguments('first', **settings), None, data).train()\n"
    trial.write(SCRIPT, (trial.dir / SCRIPT).read_text().replace(main, first + main))
    summary = trial.run(f"exec {RESTART_ON_ERRORS} {TRAINER} raise:forward:8:0")
    assert summary["attempts"][1]["resume"] == "full" and steps_run(trial.dir) == ALL_STEPS
    assert trial.has("first/checkpoint-24")
    assert trial.read("out/result.json") == undisturbed(trial, TRAINER)


def test_callbacks_that_add_to_a_checkpoint_are_called_and_those_that_upload_are_not(trial):
    callbacks = """
    class Average(TrainerCallback):
        def on_save(self, _, state, control, **kwargs):
            (OUT / f"checkpoint-{state.global_step}").mkdir(exist_ok=True)
            torch.save({"ema": torch.ones(1)}, OUT / f"checkpoint-{state.global_step}/ema.pt")

    class Upload(TrainerCallback):
        def on_save(self, _, state, control, **kwargs):
            print("uploading", state.global_step)
"""
    source = (
        (trial.dir / SCRIPT).read_text().replace("[Faults()]", "[Faults(), Average(), Upload()]")
    )
    trial.write(SCRIPT, source.replace("TrainingArguments\n", f"TrainingArguments\n{callbacks}", 1))
    options = """--save_steps 5 --options '{"save_total_limit": 1}'"""
    command = f"exec {RESTART_ON_ERRORS} {TRAINER} raise:forward:8:0 wait:forward:9:0 {options}"
    process = trial.start(command)
    wait_for(lambda: struck(trial) == 2 or process.poll() is not None)
    assert list(trial.dir.glob("run/rescue/*/checkpoint-7/ema.pt")), trial.stderr[-3000:]
    assert not trial.has("out/checkpoint-7")
    trial.go_on()
    summary = trial.finish(process, 0, ["user_error", None])
    assert "uploading 7" not in trial.stdout and "uploading 10" in trial.stdout
    assert not summary["warnings"] and not trial.events("kept")


def test_saves_on_request_and_on_a_timer_leave_a_healthy_job_alone(trial):
    command = f"exec --mend-set rescue.every=1s {TRAINER} wait:forward:23:0 --seconds 0.25"
    process = start_training(trial, command)
    asked = trial.command("save run")
    assert asked.returncode == 0 and "Saved and verified step" in asked.stdout, asked
    wait_for(lambda: struck(trial))
    assert len(trial.events("rescued")) >= 2 and len(list(trial.dir.glob("run/rescue/*"))) <= 3
    trial.go_on()
    summary = trial.finish(process, 0, [None])
    assert trial.read("out/result.json") == undisturbed(trial, TRAINER)
    assert summary["verified"] and not summary["warnings"] and not leftovers(trial)
    assert [path.name for path in trial.dir.glob("out/checkpoint-*")] == ["checkpoint-24"]


def test_a_signal_in_a_step_that_never_ends_still_saves_the_one_before(trial):
    process = start_training(trial, f"exec {TRAINER} hang:forward:7:0", steps=6)
    wait_for(lambda: struck(trial))
    process.send_signal(signal.SIGTERM)
    assert "out/checkpoint-6" in trial.finish(process, 143)["explanation"]


def test_a_job_that_saves_on_the_signal_itself_is_left_to(trial):
    options = json.dumps({"enable_jit_checkpoint": True})
    process = start_training(
        trial, f"exec {TRAINER} --steps 999 --seconds 0.1 --options '{options}'"
    )
    process.send_signal(signal.SIGTERM)
    trial.finish(process, 143)
    assert list(trial.dir.glob("out/checkpoint-*/trainer_state.json")) and not trial.events(
        "rescue"
    )


def test_lightning_goes_on_with_the_right_batch_and_random_state(trial):
    """The first rescue also gets a launcher's SIGTERM, after Lightning has torn itself down."""
    faults = "raise:evaluation:8:0 wait:save:8:0 raise:forward:12:0 raise:callback:13:0"
    process = trial.start(f"exec {RESTART_ON_ERRORS} {LIGHTNING} {faults}")
    marker = trial.dir / "out/struck-wait:save:8:0-0"
    os.kill(int(wait_for(lambda: marker.exists() and marker.read_text())), signal.SIGTERM)
    trial.go_on()
    summary = trial.finish(process)
    assert starts(summary) == [8, 11, 13] and steps_run(trial.dir) == ALL_STEPS
    assert trial.read("out/result.json") == undisturbed(trial, LIGHTNING)
    assert "Changed: weights_only" not in trial.stderr, (
        "Lightning could not load it without mendrun"
    )


@pytest.mark.cold
def test_lightning_survives_its_first_rank_and_stops_on_request(trial):
    job = f"{TORCHRUN} {SCRIPT} lightning {{}} --accumulation 2"
    command = f"exec {COLD} {job.format('kill:accumulation:5:0')} --seconds 0.1"
    process = start_training(trial, command, steps=7)
    asked = trial.command("stop run")
    assert asked.returncode == 0 and "is saved in out/epoch=" in asked.stdout, asked
    trial.finish(process, 143, ["crash", None])
    trial.run(command, 0, ["crash", None, None])
    assert steps_run(trial.dir) == ALL_STEPS
    assert trial.read("out/result.json")["weights"] == undisturbed(trial, job.format(""))["weights"]


@pytest.mark.cold
def test_composer_saves_alone_and_on_a_signal(trial, tmp_path_factory):
    install = (
        "import sys, pathlib, venvs; from catalog import composer;"
        " print(venvs.ensure(composer.PROGRAMS[0].install, pathlib.Path(sys.argv[1])))"
    )
    root = os.environ.get("PROGRAM_VENVS") or tmp_path_factory.mktemp("venvs")
    found = subprocess.check_output([sys.executable, "-c", install, root], cwd=PROGRAMS, text=True)
    job = f"{found.strip()}/composer --nproc 2 --master_port {free_port()} {SCRIPT} composer"
    command = f"exec {job} kill:forward:5:0 --seconds 0.2"
    process = start_training(trial, command, steps=10)
    process.send_signal(signal.SIGTERM)
    trial.finish(process, 143, ["crash", None])
    trial.run(command, 0, ["crash", None, None])
    assert steps_run(trial.dir) == ALL_STEPS
    assert trial.read("out/result.json")["weights"] == undisturbed(trial, job)["weights"]


@pytest.mark.parametrize("job", ["trainer {} --sharding zero2", "lightning {} --sharding fsdp"])
def test_sharded_ranks_save_together_on_a_signal_and_after_one_exception(trial, job):
    job = f"{TORCHRUN} {SCRIPT} {job}"
    command = f"exec {COLD} {RESTART_ON_ERRORS} {job.format('raise:callback:3:all')} --seconds 0.2"
    process = start_training(trial, command, steps=5)
    process.send_signal(signal.SIGTERM)
    assert "sharded" in trial.finish(process, 143, ["user_error", None])["rescue"]
    summary = trial.run(command, 0, ["user_error", None, None])
    assert [attempt["resume"] for attempt in summary["attempts"][1:]] == ["full"] * 2
    steps = steps_run(trial.dir)  # Lightning finishes the step that it runs on to for its trail
    assert sorted(set(steps)) == ALL_STEPS and len(steps) <= 24 + ("lightning" in job)
    assert trial.read("out/result.json") == undisturbed(trial, job.format(""))


def test_a_job_with_no_rescue_is_stopped_after_its_own_next_save(trial):
    trial.script(before=PAUSE_ON_18, setup="args.steps = 10_000")
    process = trial.start_and_pause(f"{NO_SNAPSHOTS} {ONE_PROCESS}")
    asked = trial.command("save run")
    assert asked.returncode == 1 and "a training loop of its own" in asked.stdout
    assert "Not possible" in trial.command("report run").stdout
    stop = subprocess.Popen([*MENDRUN, "stop", "run"], cwd=trial.dir, stdout=subprocess.PIPE)
    wait_for(lambda: trial.events("stopping"))
    assert process.poll() is None
    trial.go_on()
    assert trial.finish(process, 143)["outcome"] == "interrupted"
    assert b"own next good checkpoint" in stop.communicate(timeout=60)[0] and stop.returncode == 0
    assert trial.has("out/ckpt_20.pt")
