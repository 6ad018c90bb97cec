"""The main job: a run that overflows in fp16 goes on in bf16 from its last good checkpoint."""

import json
import math

import pytest

from fake_nvml.fake_machine import V100, FakeMachine
from harness import SCALED_UPDATE, TWO_RANKS, free_port

pytestmark = pytest.mark.trains

RAW_DATA = "if 12 <= step <= 14: x = (x * 60_000).clamp(-60_000, 60_000)"
BIG_STEM = """
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))
    model[0].weight.data *= 4
"""
AUTOCAST = """
    with torch.autocast("cpu", torch.float16):
        y_hat = net(x)
    loss = nn.functional.mse_loss(y_hat.float(), y)
"""
NOTE_DTYPE = 'result["dtype"] = str(y_hat.dtype)'
HARD_CODED = dict(model=BIG_STEM, before=RAW_DATA, forward=AUTOCAST, end=NOTE_DTYPE)


@pytest.mark.long
@pytest.mark.cold
def test_two_ranks_with_fp16_as_the_default(trial):
    trial.copy("ddp_overflow.py")
    job = f"{TWO_RANKS} ddp_overflow.py --quiet --output_dir out"
    summary = trial.run(job, 0, ["nonfinite", None])
    second, result = summary["attempts"][1], trial.read("out/result.json")
    assert second["changes"] == ["--precision fp16 -> bf16"]
    assert (second["resumed_from"], second["resume"]) == ("out/ckpt_20.pt", "full")
    assert summary["verified"] and summary["numerics_changed"]
    assert result["resumed_from"] == 20 and result["weights_finite"] and result["final_loss"] < 0.1
    # Rank 1's alarm may or may not end the attempt before rank 0 has saved the NaN of step 25.
    verdicts = [e for e in trial.events("checkpoint") if e["path"].endswith("ckpt_25.pt")]
    assert (verdicts[-1]["attempt"], verdicts[-1]["state"]) == (2, "sound")
    set_aside = [path.name for path in trial.dir.glob("run/set-aside/*/*")]
    assert "ckpt_25.pt" in set_aside or verdicts[0]["attempt"] == 2


@pytest.mark.long
def test_a_launcher_and_its_output_inside_a_shell_script(trial):
    trial.copy("ddp_overflow.py")
    job = f"torchrun {TWO_RANKS} --max-restarts 2 ddp_overflow.py --precision=fp16 --output_dir out"
    trial.write("train.sh", f"{job} >train.log 2>&1\necho done\n")
    trial.run("exec bash train.sh", 0, ["nonfinite", None])
    result = trial.read("out/result.json")
    assert (result["precision"], result["resumed_from"]) == ("bf16", 20)


@pytest.mark.long
@pytest.mark.cold
def test_trainer_with_a_yaml_whose_rotation_evicts_the_good_checkpoint(trial):
    trial.copy("hf_trainer.py", "hf_fp16.yaml")
    config = (trial.dir / "hf_fp16.yaml").read_text().replace("save_steps: 10", "save_steps: 5")
    trial.write("hf_fp16.yaml", config + "save_total_limit: 1\n")
    summary = trial.run(f"{TWO_RANKS} hf_trainer.py hf_fp16.yaml", 0, ["nonfinite", None])
    result = trial.read("out/hf_fp16/result.json")
    assert (result["precision"], result["resumed_from"]) == ("bf16", 20)
    assert result["weights_finite"] and 0 < result["final_loss"] < 0.3
    assert "hf_fp16.yaml fp16 true -> false" in summary["attempts"][1]["changes"]


@pytest.mark.long
@pytest.mark.cold
def test_deepspeed_student_and_teacher(trial):
    trial.copy("ds_distill.py", "ds_zero1_autocast_fp16.json")
    launcher = f"deepspeed --num_gpus 2 --master_port {free_port()} --no_local_rank"
    job = "ds_distill.py --deepspeed_config ds_zero1_autocast_fp16.json --teacher-model-fp16"
    trial.run(f"exec {launcher} {job} --output_dir out", 0, ["nonfinite", None])
    result = trial.read("out/result.json")
    assert (result["precision"], result["resumed_from"], result["optimizer_steps"]) == (
        "bf16",
        20,
        60,
    )
    assert result["teacher_precision"] != "fp16"


@pytest.mark.long
def test_fabric_with_no_checkpoint_starts_again(trial):
    trial.copy("fabric_generate.py")
    trial.run(
        "exec python fabric_generate.py --output_dir out --step_seconds 0.01",
        0,
        ["nonfinite", None],
    )
    assert trial.read("out/result.json")["precision"] == "bf16-true"
    assert "no checkpoint" in trial.stderr


def test_a_hard_coded_autocast_is_changed_in_process(trial):
    trial.script(**HARD_CODED)
    summary = trial.run("exec python train.py", 0, ["nonfinite", None])
    assert (trial.result["dtype"], trial.result["started_at"]) == ("torch.bfloat16", 10)
    assert "autocast dtype fp16 -> bf16 (in-process)" in summary["attempts"][1]["changes"]


@pytest.mark.long
def test_hard_coded_half_weights_are_changed_in_process(trial):
    half = "y_hat = net(x.half()); loss = nn.functional.mse_loss(y_hat.float(), y)"
    setup = "optimizer.param_groups[0]['eps'] = 1e-3"
    trial.script(
        **HARD_CODED | {"model": BIG_STEM + "    model.half()", "forward": half}, setup=setup
    )
    trial.run("exec python train.py", 0, ["nonfinite", None])
    assert trial.result["dtype"] == "torch.bfloat16" and math.isfinite(trial.result["weights"])


@pytest.mark.long
def test_a_collapsed_loss_scale_on_gpus_without_bf16_gets_fp32(trial):
    machine = FakeMachine(trial.dir / "nvml.json")
    machine.describe(V100)
    trial.script(
        **HARD_CODED | {"before": RAW_DATA.replace("<= 14", "")},
        setup='scaler = torch.amp.GradScaler("cpu"); args.steps = 60',
        update=SCALED_UPDATE,
    )
    trial.run("exec python train.py", 0, ["nonfinite", None], env=machine.env)
    assert (trial.result["dtype"], trial.result["started_at"]) == ("torch.float32", 10)


def test_a_remedy_that_does_not_take_stops_the_job_before_it_saves(trial):
    out_of_reach = """
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", torch.float16)
        loss = nn.functional.mse_loss(net(x).float(), y)
        torch.clear_autocast_cache()
    """
    trial.script(model=BIG_STEM, before=RAW_DATA, forward=out_of_reach)
    summary = trial.run("exec python train.py", 93, ["nonfinite", "user_error"])
    assert "still has fp16" in summary["explanation"]
    assert sorted(path.name for path in trial.dir.glob("out/*")) == ["ckpt_10.pt", "ckpt_5.pt"]


@pytest.mark.long
def test_an_edit_that_the_script_rejects_is_reverted_for_free(trial):
    trial.script(**HARD_CODED)
    trial.write("mendrun.yaml", """
        restarts: {max: 1}
        programs: {mine: {match: train.py, style: flags, defaults: {dtype: fp16}}}
    """)  # fmt: skip
    summary = trial.run("exec python train.py", 0, ["nonfinite", "user_error", None])
    assert summary["attempts"][2]["changes"][0] == "reverted --dtype"
    assert (trial.result["dtype"], trial.result["started_at"]) == ("torch.bfloat16", 10)


@pytest.mark.long
def test_nan_weights_from_the_very_last_step_are_noticed(trial):
    trial.script(setup="args.steps = 7", before='if step == 7: x = x * float("nan")')
    # Nothing tells this loop from one that quits at its first NaN.
    summary = trial.run("exec python train.py", 93, ["nonfinite", "nonfinite"])
    assert summary["skipped_steps"] == [7] and not summary["verified"]
    assert math.isfinite(trial.result["weights"])


def test_observing_changes_nothing(trial):
    trial.script(**HARD_CODED)
    summary = trial.run("exec --mend-observe python train.py", 0, ["nonfinite"])
    assert trial.result["step"] == 30 and math.isnan(trial.result["weights"])
    assert len(list(trial.dir.glob("out/*"))) == 6 and not summary["verified"]
    assert "fp16 -> bf16" in trial.stderr and "out/ckpt_10.pt" in trial.stderr


@pytest.mark.hub
@pytest.mark.long
def test_trainer_on_a_pretrained_model(trial):
    trial.copy("finetune_distilgpt2.py")
    trial.write("ft.json", json.dumps({"output_dir": "out", "torch_dtype": "float16"}))
    summary = trial.run("exec python finetune_distilgpt2.py ft.json", 0, ["nonfinite", None])
    result = trial.read("out/result.json")
    assert summary["attempts"][1]["resume"] == "full" and summary["attempts"][1]["first_step"] > 1
    assert result["dtype"] == "torch.bfloat16" and result["loss_after"] < result["loss_before"]
