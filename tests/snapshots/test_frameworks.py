"""Trainer and Lightning end as undisturbed runs do, with the state that they forget."""

import json

import pytest

from harness import ONE_PROCESS, TWO_RANKS
from rescues import starts
from snapshots.frameworks import PLAIN_TRAINER, framework_script
from snapshots.loops import OPTIONS, TIMED, script, struck, undisturbed_ranks

pytestmark = pytest.mark.trains
FRAMEWORKS = ["trainer", "lightning"]


def run_alone(trial, framework, faults, options="", **env):
    trial.write("train.py", framework_script(framework))
    summary = trial.run(f"{OPTIONS} {options} {ONE_PROCESS}", env={**env, "FAULTS": faults})
    assert struck(trial) == len(faults.split(",")), trial.stderr
    wanted = trial.undisturbed(
        env={"DATA": env.get("DATA", "rows"), "SAVES": env.get("SAVES", "0")}
    ).read("result-0.json")
    assert trial.read("result-0.json") == wanted, trial.stderr
    assert all(each["exact"] is not False for each in summary["attempts"]), trial.stderr
    return summary


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.long
def test_a_rescue_has_the_extra_state(trial, framework):
    summary = run_alone(trial, framework, "raise:14,raise:21,term:26,raise:41")
    assert starts({"attempts": summary["attempts"][:3]}) == [13, 20], trial.stderr


@pytest.mark.parametrize("data", ["rows", "stream", "noisy"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.long
def test_the_job_s_own_checkpoint_has_the_extra_state(trial, framework, data):
    summary = run_alone(trial, framework, "kill:8,kill:23,kill:29,kill:41", SAVES="5", DATA=data)
    assert [each["first_step"] for each in summary["attempts"]] == [1, 6, 21, 26, None]
    assert [each["exact"] for each in summary["attempts"][1:4]] == [True] * 3


@pytest.mark.long
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_survivor_writes_a_dead_rank_s_extra_state(trial, framework):
    trial.write("train.py", framework_script(framework))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": "kill:8:0,kill:14:1"})
    assert starts(summary) == [7, 13], trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


_HISTORY = """
    from transformers import Trainer, TrainerCallback, TrainingArguments
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = net(nn.BatchNorm1d(8))
        def forward(self, x):
            fault()
            return {"loss": error(self.layers, x)}
    history = []
    class Noting(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            history.append(state.global_step)
    args = TrainingArguments(
        "out", use_cpu=True, report_to="none", max_steps=20, per_device_train_batch_size=4,
        save_steps=5, ddp_backend="gloo", ddp_broadcast_buffers=False,
    )
    model = Model()
    Trainer(model, args, train_dataset=[{"x": x} for x in ROWS], callbacks=[Noting()]).train()
    finish(model, history=history)
    leave_group()
"""


@pytest.mark.long
def test_a_rescue_that_lacks_a_list_is_passed_over(trial):
    """A survivor cannot write the extra state of a rank with statistics of its own."""
    trial.write("train.py", script(_HISTORY))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": "kill:13:1"})
    assert "it lacks `history`" in trial.stderr and starts(summary) == [10]
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


_SWITCHED = """
    from transformers import Trainer, TrainerCallback, TrainingArguments
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.act = net(), torch.relu
        def forward(self, x):
            fault()
            return {"loss": error(self.layers, self.act(x))}
    history = []
    class Switching(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            history.append(state.global_step)
            if state.global_step == 7:
                model.act = torch.tanh
    args = TrainingArguments(
        "out", use_cpu=True, report_to="none", max_steps=20, per_device_train_batch_size=4,
        save_strategy="no",
    )
    model = Model()
    Trainer(model, args, train_dataset=[{"x": x} for x in ROWS], callbacks=[Switching()]).train()
    finish(model, history=history)
"""


@pytest.mark.long
def test_a_rescue_whose_extra_state_cannot_be_restored_is_called_inexact(trial):
    trial.write("train.py", script(_SWITCHED))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:14"})
    assert "had replaced it" in trial.stderr
    assert trial.read("result-0.json") != trial.undisturbed().read("result-0.json")
    assert summary["attempts"][-1]["exact"] is False
    assert "it lacks the state that its framework does not save" in trial.stderr


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.long
def test_a_timed_snapshot_runs_none_of_the_job_s_save_code(trial, framework):
    summary = run_alone(trial, framework, "kill:28,kill:39", **TIMED)
    assert all(starts(summary)) and not trial.has("saved"), trial.stderr
    assert summary["attempts"][1]["resumed_from"].endswith("snapshot")


@pytest.mark.long
def test_a_timed_snapshot_knows_the_batches_that_trainer_s_own_resume_passed_over(trial):
    trial.write("train.py", script(PLAIN_TRAINER))
    # It raises before the first timed snapshot, or one of the same step might stand for the rescue.
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={**TIMED, "FAULTS": "raise:2,kill:38"})
    first, second = (each["resumed_from"] for each in summary["attempts"][1:])
    assert first.endswith("checkpoint-1") and second.endswith("snapshot"), trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.long
@pytest.mark.needs("deepspeed")
@pytest.mark.parametrize("stage", [3])
def test_a_dead_rank_s_shard_comes_from_a_timed_snapshot_of_trainer(trial, stage):
    config = {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": "auto"}
    config.update(zero_force_ds_cpu_optimizer=False, gradient_clipping="auto")
    source = framework_script("trainer").replace("self.add(model)", "self.add(nn.Identity())")
    more = json.dumps(json.dumps({"deepspeed": config}))
    trial.write("train.py", source.replace('"{}"', more))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={**TIMED, "FAULTS": "kill:34:1"})
    assert all(starts(summary)) and len(summary["attempts"]) == 2, trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted
