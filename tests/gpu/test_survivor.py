"""A rescue from a real GPU, while the training thread waits for work that does not end."""

import signal

import pytest

from harness import wait_for
from rescues import SCRIPT, struck, undisturbed

pytestmark = [pytest.mark.gpu, pytest.mark.trains]

JOB = f"python {SCRIPT} trainer {{}} --device cuda"


def test_a_survivor_saves_from_behind_a_stuck_stream(trial):
    trial.copy(SCRIPT)
    command = f"exec {JOB.format('stall:forward:6:0')}"
    process = trial.start(command)
    wait_for(lambda: struck(trial))
    process.send_signal(signal.SIGTERM)
    assert "out/checkpoint-5" in trial.finish(process, 143)["explanation"]
    assert trial.run(command, 0, [None, None])["attempts"][1]["resume"] == "full"
    assert trial.read("out/result.json") == undisturbed(trial, JOB.format(""))
