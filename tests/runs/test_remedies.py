"""Failures other than an overflow: each is cured, or explained and stopped."""

import socket

import pytest

from fake_nvml.fake_machine import FakeMachine
from harness import TWO_RANKS, free_port

pytestmark = pytest.mark.trains


def line_of(trial, name, text):
    lines = (trial.dir / name).read_text().splitlines()
    return f"{name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.long
def test_padding_then_precision_are_both_kept(trial):
    trial.copy("ds_reward.py", "reward_tokenizer")
    job = "ds_reward.py --model_name_or_path reward_tokenizer --output_dir out"
    summary = trial.run(f"exec deepspeed --num_gpus 1 --master_port {free_port()} {job}")
    result = trial.read("out/result.json")
    assert summary["attempts"][0]["cause"] == "padding_side" and len(summary["attempts"]) == 3
    assert (result["precision"], result["padding_side"]) == ("bf16", "right")


def test_a_token_beyond_the_table_is_named(trial):
    trial.copy("hf_trainer.py", "hf_wrong_template.yaml")
    trial.write("job.yaml", (trial.dir / "hf_wrong_template.yaml").read_text().replace("ddp_", "#"))
    summary = trial.run("exec python hf_trainer.py job.yaml", 93, ["index_out_of_range"])
    for words in ("<|eot_id|> (id 24)", "24 rows", "template", "resize"):
        assert words in summary["explanation"]


def test_the_line_that_made_the_nan_is_found_past_masks_and_harmless_nans(trial):
    forward = """
        keep = torch.arange(16)[:, None] < (16 if step < 13 else 8)
        harmless = (torch.zeros(1) / torch.zeros(1)).nan_to_num()
        scores = net(x).masked_fill(~keep, -float("inf"))
        scores = scores * keep + harmless
        assert (
            torch.isfinite(scores).all()
        )
        loss = scores.square().mean()
    """
    trial.script(forward=forward)
    summary = trial.run("exec python train.py", 93, ["nonfinite", "nonfinite"])
    for words in (line_of(trial, "train.py", "scores * keep"), "`mul`", "step 13"):
        assert words in summary["explanation"]


def test_a_nan_made_in_the_backward_pass_is_traced_to_its_forward_line(trial):
    forward = """
        distance = (net(x) * (step < 13)).square().sum().sqrt()
        loss = distance / 16
    """
    trial.script(forward=forward)
    summary = trial.run("exec python train.py", 93, ["nonfinite", "nonfinite"])
    assert line_of(trial, "train.py", "distance = ") in summary["explanation"]


def test_a_save_between_dropped_updates_is_no_progress_once_they_are_too_many(trial):
    wait_for_progress = """
        for _ in range(600 if step == 17 and started_at else 0):
            if '"progress"' not in Path("run/events.jsonl").read_text():
                time.sleep(0.05)
    """
    forward = "loss = (net(x) * (step < 13 or step in (15, 16))).square().sum().sqrt() / 16"
    trial.script(before=wait_for_progress, forward=forward)
    trial.run("exec python train.py", 93, ["nonfinite", "nonfinite"])
    assert [event["step"] for event in trial.events("progress")] == [15]


def test_masked_labels_are_a_data_problem_even_in_fp16(trial):
    forward = """
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(net(x), torch.full((16,), -100))
    """
    trial.script(forward=forward)
    summary = trial.run("exec python train.py", 93, ["nonfinite"])
    assert "Every label" in summary["explanation"] and not summary["numerics_changed"]


def test_an_empty_loader_stops_a_job_that_would_never_end(trial):
    trial.copy("empty_loader.py")
    summary = trial.run("exec python empty_loader.py --output_dir out", 93, ["no_data"])
    assert "No batch was ever read" in summary["explanation"]
    assert "[metric][batch=0]" in trial.stdout, "buffered output was lost"


def test_a_job_that_exits_0_without_a_batch_has_not_succeeded(trial):
    loader = "torch.utils.data.DataLoader(range(10), 64, drop_last=True)"
    trial.script(setup=f"args.steps = 0\nfor epoch in range(2): list({loader})")
    assert "64" in trial.run("exec python train.py", 93, ["no_data"])["explanation"]


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_numbers(trial):
    trial.copy("faulty.py")
    job = "faulty.py --fault oom --per_device_train_batch_size 8 --gradient_accumulation_steps 2"
    trial.run(f"{TWO_RANKS} {job} --step_seconds 0.01 --output_dir out", 0, ["host_oom", None])
    result = trial.read("out/result.json")
    assert (result["micro_batch"], result["accumulation"], result["resumed_from"]) == (4, 4, 20)
    assert result["final_loss"] == pytest.approx(0.026346, rel=1e-3)


@pytest.mark.long
def test_a_killed_loader_worker_means_fewer_of_them(trial):
    setup = """
        class Greedy(torch.utils.data.TensorDataset):
            def __getitem__(self, index):
                info = torch.utils.data.get_worker_info()
                if index == 200 and info.num_workers > 1 and once():
                    while not Path("step_13").exists():  # its earlier batches have been fetched
                        time.sleep(0.02)
                    die()
                return self.tensors[0][index]
        loader = torch.utils.data.DataLoader(Greedy(torch.randn(480, 8)), 16, num_workers=2)
        batches = iter(loader)
    """
    trial.script(
        setup=setup,
        before='Path(f"step_{step}").touch(); x = next(batches)',
        end='result["workers"] = loader.num_workers',
    )
    trial.run("exec python train.py", 0, ["host_oom", None])
    assert trial.has("fault") and trial.result["workers"] == 1


@pytest.mark.long
def test_unused_parameters(trial):
    model = """
        model = nn.Linear(8, 1)
        model.spare = nn.Parameter(torch.zeros(1))
    """
    trial.script(model=model)
    trial.run("--standalone train.py", 0, ["unused_parameters", None])
    assert trial.result["step"] == 30


def test_a_busy_port_inside_a_shell_script(trial):
    trial.write("job.py", "import os\nprint(os.environ['MASTER_PORT'])")
    with socket.create_server(("", 0)) as squatter:
        port = squatter.getsockname()[1]
        trial.write("train.sh", f"torchrun --master_port {port} job.py")
        trial.run("exec bash train.sh", 0, ["port_in_use", None])
    assert int(trial.stdout) != port


@pytest.mark.long
def test_divergence_names_the_rate_and_leaves_a_checkpoint_from_before_it(trial):
    import torch

    trial.copy("diverge.py")
    summary = trial.run("exec python diverge.py --output_dir out --step_seconds 0.01", 93)
    assert "learning rate" in summary["explanation"]
    assert 30 <= torch.load(trial.dir / "out/ckpt.pt")["step"] <= 70


@pytest.mark.long
def test_a_rule_that_scales_the_rate_cures_divergence(trial):
    trial.copy("diverge.py")
    trial.write("mendrun.yaml", "rules: {calm: {when: {cause: diverged}, try: [{scale_lr: 0.1}]}}")
    trial.run("exec python diverge.py --output_dir out", 0, ["diverged", None])
    result = trial.read("out/result.json")
    assert result["final_loss"] < 0.2 and 30 <= result["resumed_from"] <= 70


def test_a_gpu_that_breaks_ends_the_run_with_75_and_blocks_the_next(trial):
    machine = FakeMachine(trial.dir / "nvml.json")
    machine.describe({})
    trial.write("job.py", """
        from fake_machine import FakeMachine
        FakeMachine("nvml.json").describe({"ecc_volatile": 2})
        raise RuntimeError("CUDA error: unspecified launch failure")
    """)  # fmt: skip
    summary = trial.run("exec python job.py", 75, ["gpu_hardware"], env=machine.env)
    assert "ECC" in summary["explanation"]
    assert "Not launched" in trial.run("exec python job.py", 75, env=machine.env)["explanation"]
