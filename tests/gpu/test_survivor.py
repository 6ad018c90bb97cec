"""Rescues from a GPU, while the training thread waits for work that does not end."""

import signal
import time

import pytest

from harness import wait_for
from rescues import SCRIPT, TORCHRUN, leftovers, starts, struck, undisturbed

pytestmark = [pytest.mark.cold, pytest.mark.gpu, pytest.mark.trains]

TRAINER = pytest.mark.needs("transformers", "accelerate")
LIGHTNING = pytest.mark.needs("lightning")
NO_FILTER = """--options '{"logging_nan_inf_filter": false, "ddp_find_unused_parameters": false}'"""


@pytest.fixture
def device(trial, is_stand_in):
    trial.copy(SCRIPT)
    return f"--device {'stand-in' if is_stand_in else 'cuda'}"


def wait_for_fault(trial, process):
    wait_for(lambda: struck(trial) or process.poll() is not None)
    assert process.poll() is None, trial.stderr[-6000:]
    time.sleep(1)  # the host runs ahead, so the GPU may still be in the step before


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        pytest.param("trainer", "", marks=TRAINER, id="Trainer"),
        pytest.param("lightning", "", marks=LIGHTNING, id="Lightning"),
        pytest.param("trainer", NO_FILTER, marks=TRAINER, id="Trainer with no NaN filter"),
    ],
)
def test_killing_one_of_two_nccl_ranks_loses_no_step(trial, device, framework, options):
    """In the last two, nothing syncs between the dead all-reduce and the update."""
    job = f"{TORCHRUN} {SCRIPT} {framework} {{}} --optimizer adamw {device}"
    process = trial.start(f"exec {job.format('wait:forward:13:1 kill:forward:13:1')} {options}")
    wait_for_fault(trial, process)
    trial.go_on()
    summary = trial.finish(process, 0, ["crash", None])
    assert trial.has("out/struck-kill:forward:13:1-1")
    assert starts(summary) == [12], trial.stderr[-6000:]
    assert summary["attempts"][1]["resume"] == "full" and not leftovers(trial)
    assert trial.read("out/result.json") == undisturbed(trial, job.format(""))


@TRAINER
def test_a_survivor_in_a_sync_that_never_ends_saves_on_sigterm(trial, device):
    """Under torchrun, where Trainer counts even one rank as distributed."""
    job = f"torchrun --standalone {SCRIPT} trainer {{}} {device}"
    command = f"exec {job.format('stall:forward:6:0')}"
    process = trial.start(command)
    wait_for_fault(trial, process)
    process.send_signal(signal.SIGTERM)
    assert "out/checkpoint-5" in trial.finish(process, 143)["explanation"]
    summary = trial.run(command, 0, [None, None])
    assert starts(summary) == [5] and summary["attempts"][1]["resume"] == "full"
    assert trial.read("out/result.json") == undisturbed(trial, job.format(""))
