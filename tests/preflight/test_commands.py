"""`mendrun check`, and the same checks on the way to a launch."""

import socket

import pytest

from fake_nvml.fake_machine import H100, V100, FakeMachine

# Has the look of a Trainer script, and needs no transformers to run.
PARSES_FOR_TRAINER = """
    import sys
    def main():
        from transformers import HfArgumentParser, TrainingArguments
        HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    print(*sys.argv[1:])
"""


@pytest.fixture
def machine(trial):
    fake = FakeMachine(trial.dir / "nvml.json")
    trial.env |= fake.env
    trial.write("t.py", "open('ran', 'w')")
    return fake


def test_with_no_command_it_shows_the_hardware(trial, machine):
    machine.describe(H100, H100)
    trial.run("check")
    assert trial.stdout.splitlines() == [
        "Hardware: 2 x NVIDIA H100 80GB HBM3, bf16",
        "GPU health: healthy (no GPU fault found)",
    ]


@pytest.mark.parametrize(
    ("snapshots", "outlook"), [("true", "only by snapshots, since"), ("false", "not possible:")]
)
def test_a_program_that_cannot_resume_may_still_get_snapshots(trial, machine, snapshots, outlook):
    profile = "--mend-set 'programs.own={match: t.py, cannot_resume: it loads nothing}'"
    trial.run(f"check {profile} --mend-set rescue.snapshots={snapshots} t.py")
    assert f"Rescue: {outlook} it loads nothing" in trial.stdout


@pytest.mark.parametrize("command", ["--standalone t.py", "t.py", "-- python t.py"])
def test_a_warning_exits_0_and_nothing_is_launched(trial, machine, command):
    machine.describe(V100)
    trial.run(f"check {command} --bf16")
    assert "Warning (bf16_unsupported): --bf16 asks for bf16" in trial.stdout
    assert not trial.has("ran") and not trial.has("run")


def test_a_certain_failure_exits_93(trial, machine):
    trial.run("check python gone.py", code=93)
    assert "Error (user_error): The script gone.py does not exist" in trial.stdout


def test_a_sick_gpu_exits_75(trial, machine):
    machine.describe({"ecc_volatile": 2})
    trial.run("check python t.py", code=75)
    assert "GPU health: unhealthy" in trial.stdout


def test_a_warning_changes_nothing_in_a_launch(trial, machine):
    machine.describe(V100)
    summary = trial.run("exec python t.py --bf16", causes=[None])
    assert trial.has("ran") and summary["attempts"][0]["changes"] == []
    assert "V100" in trial.stderr


def test_a_certain_failure_that_no_rule_mends_is_refused(trial):
    summary = trial.run("exec python gone.py", code=2, causes=[])
    assert summary["cause"] == "user_error"


def test_a_certain_conflict_is_mended_before_the_launch_unless_observing(trial):
    trial.write("t.py", PARSES_FOR_TRAINER)
    trial.run("exec python t.py --fp16 --bf16", causes=[None])
    assert trial.stdout == "--bf16\n"
    trial.run("exec --mend-observe --mend-dir observed python t.py --fp16 --bf16")
    assert trial.stdout == "--fp16 --bf16\n"


@pytest.mark.trains
def test_torchrun_is_moved_off_a_busy_port(trial):
    trial.write("t.py", "import os; print(os.environ['MASTER_PORT'])")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        summary = trial.run(f"--master_port {port} t.py", causes=[None])
    assert summary["attempts"][0]["changes"] == [f"master port {port} -> {int(trial.stdout)}"]


def test_check_names_a_config_that_it_cannot_read_and_a_launch_is_silent(trial, machine):
    trial.write("c.yaml", "a: 1\na: 2\n")
    trial.run("check python t.py c.yaml")
    assert "c.yaml:2: duplicate key 'a'" in trial.stdout
    trial.run("exec python t.py c.yaml")
    assert trial.has("ran") and "c.yaml" not in trial.stderr
