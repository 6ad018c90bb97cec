"""The real supervisor over forked jobs behaves as it does over cold ones."""

import signal

import pytest

from harness import KILL_ON_18, ONE_PROCESS, PAUSE_ON_18, wait_for
from rescues import SCRIPT, starts

pytestmark = pytest.mark.trains


def test_a_killed_loop_resumes(trial):
    trial.script(before=KILL_ON_18)
    trial.run(ONE_PROCESS, causes=["crash", None])
    assert trial.result["started_at"] == 15
    assert trial.result["weights"] == trial.undisturbed().result["weights"]


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_killed_framework_resumes(trial, framework):
    trial.copy(SCRIPT)
    job = f"{SCRIPT} {framework} {{}} --steps 12 --save_steps 8"
    summary = trial.run(f"exec python {job.format('kill:forward:11:0')}")
    assert starts(summary) == [8]
    plain = trial.undisturbed(job.format(""))
    assert trial.read("out/result.json") == plain.read("out/result.json")


def test_a_signal_reaches_the_job_and_the_same_command_goes_on(trial):
    trial.script(before=PAUSE_ON_18)
    process = trial.start_and_pause()
    process.terminate()
    trial.finish(process, 128 + signal.SIGTERM)
    assert trial.run(ONE_PROCESS)["attempts"][1]["first_step"] == 18
    assert trial.result == trial.undisturbed().result


def test_the_guard_ends_the_job_of_a_killed_mendrun(trial):
    trial.script(before=PAUSE_ON_18)
    process = trial.start_and_pause()
    assert len(trial.survivors()) >= 3  # mendrun, the guard and the job
    process.kill()
    assert process.wait() == -signal.SIGKILL
    wait_for(lambda: not trial.survivors(), 10)


def test_only_a_first_launch_draws_what_the_undisturbed_run_draws(trial):
    draw = "print(random.random(), numpy.random.rand(), torch.rand(1).item())"
    trial.write("train.py", f"import random, numpy, torch; {draw}")
    draws = []
    for _ in range(2):
        trial.run("train.py", launcher=["python"])
        draws.append(set(trial.stdout.split()))
    assert draws[0] == set(trial.undisturbed().stdout.split())
    assert draws[0].isdisjoint(draws[1])
