"""Real CUDA: NCCL, fp16 with a loss scaler, device asserts, out-of-memory, and the probe's cost."""

import math
import shutil
from textwrap import dedent

import pytest

from harness import (
    JOBS,
    KILL_ON_18,
    NEWEST_BY_ITSELF,
    NO_SNAPSHOTS,
    SCALED_UPDATE,
    WAIT_FOR_STANDBY,
)

pytestmark = [pytest.mark.cold, pytest.mark.gpu, pytest.mark.trains]

MODEL = "model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)).cuda()"
TO_GPU = "x, y = x.cuda(), y.cuda()\n"
NCCL = {"BACKEND": "nccl"}
FP16 = dict(
    model=MODEL + "\nmodel[0].weight.data *= 4",
    forward="""
        with torch.autocast("cuda"):
            y_hat = net(x)
        loss = nn.functional.mse_loss(y_hat.float(), y)
    """,
    update=SCALED_UPDATE,
    end='result["dtype"] = str(y_hat.dtype)',
)
SCALER = "scaler = torch.amp.GradScaler(init_scale=2.0**24); args.steps = 80\n"
FUSED = "optimizer.param_groups[0]['fused'] = True; optimizer._step_supports_amp_scaling = True\n"
# Accelerate takes the stand-in for a CPU, so it neither moves the model nor makes a scaler.
# The stand-in cannot queue fused attention, which torch tags as drawing random numbers.
TRAINER_ON_STAND_IN = """\
    resumed_from = None
    model.cuda().config._attn_implementation = "eager"
    if args.fp16:
        trainer.accelerator.scaler = torch.amp.GradScaler()
"""


@pytest.mark.parametrize("fused", ["", FUSED], ids=["plain", "fused"])
def test_an_overflow_under_a_loss_scaler_resumes_in_bf16_over_nccl(trial, script, fused):
    raw = "if step >= 22: x = (x * 60_000).clamp(-60_000, 60_000)"
    script(**FP16, setup=SCALER + fused, before=TO_GPU + raw)
    summary = trial.run("--standalone train.py", 0, ["nonfinite", None], env=NCCL)
    assert (trial.result["dtype"], trial.result["started_at"]) == ("torch.bfloat16", 20)
    assert summary["attempts"][1]["resume"] == "full" and math.isfinite(trial.result["weights"])


def test_gradients_that_overflow_at_every_scale_are_a_collapse(trial, script):
    hook = "model[0].weight.register_hook(lambda g: g / (y_hat.dtype != torch.float16))"
    script(**FP16, setup=SCALER + FUSED + hook, before=TO_GPU)
    trial.run("exec python train.py", 0, ["loss_scale_collapse", None])
    assert trial.result["dtype"] == "torch.bfloat16"


def test_the_probe_forces_no_sync(trial, script):
    """The first update and the exit sync, and a save does twice: as it is written, and once more
    before the next update. The steps after a save are recorded ones. For snapshots, a look at all
    of the job's objects syncs too: as the loop begins, and when its variables are rearranged.
    """
    setup = """
        import warnings
        data, syncs = torch.randn(16, 8, device="cuda"), []
        def note(message, category, filename, line, *_):
            if "called a synchronizing" in str(message): syncs.append([step, filename, line])
        def wait_for_event(event, wait=torch.cuda.Event.synchronize):  # torch does not warn of it
            if is_steady: warnings.warn("called a synchronizing wait for an event", stacklevel=2)
            wait(event)
        def steady(is_on):
            global is_steady
            is_steady = is_on
            torch.cuda.set_sync_debug_mode("warn" if is_on else "default")
        warnings.simplefilter("always")
        warnings.showwarning, torch.cuda.Event.synchronize = note, wait_for_event
    """
    before = """
        steady(step > 1)
        x, y = data, data.sum(dim=1, keepdim=True)
        if step == 70: data.sum().item()
    """
    save = """
        if step in (20, 50):
            steady(False)
            torch.save(state(), out / f"ckpt_{step}.pt")
        if step == args.steps: steady(False)
    """
    script(
        **FP16 | {"end": 'result["syncs"] = syncs'},
        setup=SCALER.replace("**24", "**8") + FUSED + dedent(setup),
        before=before,
        save=save,
    )
    summary = trial.run("exec python train.py", 0, [None])
    syncs = trial.result["syncs"]
    steps = {step for step, *_ in syncs}
    assert steps - {2, 21, 51, 71} == {70}, f"only the script's own sync should be seen: {syncs}"
    losses = (trial.dir / "run/attempt-1/losses.csv").read_text().splitlines()
    assert summary["verified"] and len(losses) == 80


@pytest.mark.gpu_alone
def test_the_probe_changes_no_weight(trial, script, is_stand_in, record_property):
    """It also records what a step costs, which is no part of the test."""
    setup = """
        time.sleep, times = lambda _: None, []
        data = torch.randn(16, 8, device="cuda")
    """
    before = """
        x, y = data, data.sum(dim=1, keepdim=True)
        if step % (args.steps // 20) == 0:
            torch.cuda.synchronize()
            times.append(time.perf_counter())
    """
    end = """
        blocks = sorted(later - earlier for earlier, later in zip(times, times[1:]))
        result["microseconds"] = round(blocks[len(blocks) // 2] / (args.steps // 20) * 1e6)
    """
    script(model=MODEL, setup=setup, before=before, save="", end=end)
    job = f"train.py --steps {200 if is_stand_in else 4000}"
    trial.run(job, launcher=["python"])
    plain = trial.result
    trial.run(f"exec python {job}", 0, [None])
    record_property("µs a step with the probe", trial.result["microseconds"])
    record_property("µs a step without", plain["microseconds"])
    assert trial.result["weights"] == plain["weights"]


@pytest.mark.gpu_alone
def test_a_killed_rank_comes_back_as_it_does_under_torchrun(trial, script, record_property):
    """It also records the time from the kill to the end of the next step."""
    before = """
        x, y = x.cuda(), y.cuda()
        if step == 18 and once():
            if "MENDRUN_PROBE" in os.environ: wait_for_standby()
            Path("killed").write_text(str(time.time()))
            die()
        if step == started_at + 2:
            torch.cuda.synchronize()
            stepped = time.time()
    """
    end = 'result["seconds"] = round(stepped - float(Path("killed").read_text()), 2)'
    script(**NEWEST_BY_ITSELF, top=WAIT_FOR_STANDBY, model=MODEL, before=before, end=end)
    trial.run("--standalone --max-restarts 1 train.py", launcher=["torchrun"], env=NCCL)
    plain = trial.result
    shutil.rmtree(trial.dir / "out")
    (trial.dir / "fault").unlink()
    trial.run("--standalone train.py", 0, ["crash", None], env=NCCL)
    record_property("seconds from a kill to the next step", trial.result["seconds"])
    record_property("seconds under torchrun", plain["seconds"])
    assert trial.events("standby_released"), trial.stderr[-6000:]
    assert trial.result["started_at"] == plain["started_at"] == 15
    assert trial.result["weights"] == plain["weights"]


def test_a_captured_cuda_graph_is_left_alone(trial, script):
    capture = """
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
        data = torch.randn(16, 8, device="cuda")
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        def train():
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()
        with torch.cuda.stream(side):
            for _ in range(3): train()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph): train()
    """
    script(model=MODEL, setup=capture, forward="", update="graph.replay()")
    trial.run("exec python train.py", 0, [None])
    assert trial.result["step"] == 30


def test_a_device_assert_names_the_id_and_the_table(trial, script):
    script(
        model="model = nn.Embedding(50, 1).cuda()",
        before='x = torch.full((16,), 7 if step < 13 else 57, device="cuda"); y = y.cuda()',
    )
    summary = trial.run("exec python train.py", 93, ["index_out_of_range"] * 2)
    assert "Id 57" in summary["explanation"] and "50 rows" in summary["explanation"]
    assert "CUDA_LAUNCH_BLOCKING" in summary["attempts"][1]["changes"][0]


def test_another_device_assert_is_traced_to_its_true_line(trial, is_stand_in):
    wrong = "if step == 13: torch._assert_async(x.sum() > 1e9)"
    # The stand-in raises from Python, so its frames must pass for a library's.
    (trial.dir / "site-packages").symlink_to(JOBS)
    top = 'sys.path.insert(0, os.path.abspath("site-packages")); import fake_cuda' * is_stand_in
    trial.script(top=top, model=MODEL, before=TO_GPU + wrong)
    summary = trial.run("exec python train.py", 93, ["device_assert"] * 2)
    line = (trial.dir / "train.py").read_text().splitlines().index(f"    {wrong}") + 1
    assert f"train.py:{line}" in summary["explanation"]


@pytest.mark.gpu_alone
def test_cuda_out_of_memory_halves_the_micro_batch(trial, script):
    options = """
        parser.add_argument("--resume")
        parser.add_argument("--batch_size", type=int, default=16)
        parser.add_argument("--grad_accum", type=int, default=1)
    """
    update = """
        optimizer.zero_grad()
        for part, target in zip(x.split(args.batch_size), y.split(args.batch_size)):
            if step > 12:
                each = torch.cuda.mem_get_info()[1] // 12
                torch.empty(len(part), each, dtype=torch.uint8, device="cuda")
            (nn.functional.mse_loss(net(part), target) / args.grad_accum).backward()
        optimizer.step()
    """
    script(model=MODEL, options=options, before=TO_GPU, forward="", update=update)
    summary = trial.run("exec python train.py", 0, ["gpu_oom", None])
    assert summary["attempts"][1]["changes"] == ["--batch_size 16 -> 8", "--grad_accum 1 -> 2"]


@pytest.mark.gpu_alone
@pytest.mark.needs("transformers")
def test_a_parked_standby_holds_no_gpu_memory(trial, script, nvml_env):
    measure = """
        x, y = x.cuda(), y.cuda()
        if step == 6 and once():
            pynvml = __import__(os.environ.get("NVML", "pynvml"), fromlist=["nvmlInit"])
            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
            before = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
            wait_for_standby()
            Path("growth").write_text(str(pynvml.nvmlDeviceGetMemoryInfo(gpu).used - before))
            die()
    """
    top = WAIT_FOR_STANDBY + "    import transformers.trainer"
    script(top=top, model=MODEL, before=measure)
    if nvml_env:  # under another name, or torch would import it and the standby would be dropped
        nvml_env |= {"PYTHONPATH": str(JOBS.parent), "NVML": "fake_nvml.pynvml"}
    trial.run("--standalone train.py", 0, ["crash", None], env=NCCL | nvml_env)
    assert trial.events("standby_released") and trial.read("growth") < 2**24  # a context is larger


@pytest.mark.needs("transformers", "accelerate")
def test_trainer_in_fp16_resumes_in_bf16_past_its_saved_scaler(trial, is_stand_in):
    source = (JOBS / "hf_trainer.py").read_text()
    flags = "--max_steps 80 --save_steps 10 --per_device_train_batch_size 8 --learning_rate 5e-3"
    if is_stand_in:
        source = source.replace("    resumed_from = None\n", TRAINER_ON_STAND_IN)
        source = source.replace("import torch\n", "import fake_cuda, torch\n")
        flags += " --use_cpu"
    trial.write("train.py", source)
    summary = trial.run(f"--standalone train.py {flags} --report_to none --fp16 --output_dir out")
    result = trial.read("out/result.json")
    assert summary["attempts"][0]["cause"] in ("nonfinite", "loss_scale_collapse")
    assert (result["precision"], result["resumed_from"]) == ("bf16", 20)
    assert result["weights_finite"] and trial.has("out/checkpoint-20/scaler.pt")


@pytest.mark.real_gpu
def test_a_label_beyond_the_classes_is_an_index_out_of_range(trial, script):
    label = 'torch.full((16,), 0 if step < 13 else 5, device="cuda")'
    forward = f"loss = nn.functional.cross_entropy(net(x.cuda()), {label})"
    script(model=MODEL, forward=forward)
    summary = trial.run("exec python train.py", 93)
    assert summary["cause"] == "index_out_of_range" and not trial.events("rescued")


@pytest.mark.real_gpu
@pytest.mark.needs("deepspeed")
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_s_own_fp16_resumes_in_bf16(trial, stage):
    trial.copy("ds_native_fp16.py")
    summary = trial.run(f"--standalone ds_native_fp16.py --stage {stage}")
    assert (trial.result["dtype"], trial.result["started_at"]) == ("torch.bfloat16", 10)
    assert summary["verified"] and trial.result["loss"] < 0.1


@pytest.mark.real_gpu
def test_an_overflow_with_no_checkpoint_goes_on_in_bf16_from_a_timed_snapshot(trial, script):
    raw = "if step >= 42: x = (x * 60_000).clamp(-60_000, 60_000)"
    setup = SCALER.replace("**24", "**8").replace("80", "120")
    script(**FP16, setup=setup, before=TO_GPU + raw, save="")
    summary = trial.run("--mend-set rescue.every=200ms exec python train.py")
    assert 1 < summary["attempts"][1]["first_step"] <= 42, trial.stderr
    assert trial.result["dtype"] == "torch.bfloat16" and math.isfinite(trial.result["weights"])


@pytest.mark.real_gpu
def test_the_probe_takes_next_to_no_gpu_memory(trial, script):
    """Its looks, its timed snapshots and the job's saves all sum the weights."""
    large = """
        model.frozen = nn.Embedding(2**16, 2**12, device="cuda", dtype=torch.bfloat16)
        model.frozen.requires_grad_(False).forward = lambda x: x
        model.trained = nn.Embedding(2**13, 2**12, device="cuda", dtype=torch.bfloat16)
        model.trained.forward = lambda x: x + model.trained.weight[0, 0]
    """
    script(
        model=MODEL + dedent(large),
        before=TO_GPU,
        save="if step == 20: torch.save(state(), out / 'ckpt_20.pt')",
        end="result = {'peak': torch.cuda.max_memory_allocated()}",
    )
    trial.run("train.py --steps 90", launcher=["python"])
    plain = trial.result["peak"]
    trial.run("--mend-set rescue.every=500ms exec python train.py --steps 90", 0, [None])
    assert trial.events("rescued") and trial.result["peak"] - plain < 2**22


def test_a_tensor_that_the_job_s_checkpoint_forgets_is_named(trial, script):
    """No step of the replay uses it, and it is not back at its first values either."""
    forward = "loss = nn.functional.mse_loss(net(x), y); seen[step] = loss.detach()"
    script(
        model=MODEL,
        setup='seen = torch.zeros(99, device="cuda")',
        before=TO_GPU + KILL_ON_18,
        forward=forward,
    )
    resumed = trial.run(f"{NO_SNAPSHOTS} exec python train.py")["attempts"][1]
    assert resumed["exact"] is False and "`seen` has other values" in resumed["difference"]
