"""The habits of large jobs, on one node: Megatron's loop, saves in a child, compiled models."""

import signal

import pytest

from harness import ONE_PROCESS, TWO_RANKS

pytestmark = [pytest.mark.trains, pytest.mark.long]


def test_a_loop_that_calls_the_engine_and_skips_its_optimizer_moves_to_bf16(trial):
    trial.copy("engine_backward.py")
    job = "exec python engine_backward.py --fp16 --save out --load out"
    trial.run(job, causes=["nonfinite", None])
    result = trial.read("out/result.json")
    assert result["bf16"] and result["resumed_from"] == 10


def test_megatron_cores_pipeline_and_optimizer_move_to_bf16(trial):
    trial.copy("megatron_pipeline.py")
    summary = trial.run(f"{TWO_RANKS} megatron_pipeline.py --fp16", causes=["nonfinite", None])
    assert trial.result == {"started_at": 10, "bf16": True}
    # The job draws its inputs from a generator that it does not save.
    assert summary["verified"] and "random numbers" in summary["attempts"][1]["difference"]
    lines = (trial.dir / "run/attempt-1/losses.csv").read_text().splitlines()
    assert all(0.1 < float(line.split(",")[2]) < 2 for line in lines[:15])


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_deepspeeds_own_fp16_moves_to_bf16(trial, stage):
    trial.copy("ds_native_fp16.py")
    job = f"--standalone ds_native_fp16.py --stage {stage}"
    summary = trial.run(job, causes=["loss_scale_collapse" if stage else "nonfinite", None])
    assert (trial.result["started_at"], trial.result["dtype"]) == (10, "torch.bfloat16")
    assert summary["verified"] and trial.result["loss"] < 0.1


def test_a_compiled_job_resumes_from_what_its_child_process_saved(trial):
    trial.copy("async_saves.py")
    job = "--standalone async_saves.py --output_dir out"
    summary = trial.run(job, causes=["nonfinite", None], env={"DCP_USE_PREFIX_STORE": "1"})
    assert trial.read("out/result.json")["resumed_from"] == 40
    assert "random numbers" in summary["attempts"][1]["difference"]  # which it does not save


def test_a_nan_is_traced_inside_a_model_that_is_compiled_whole(trial):
    setup = """
        from torch.nn.attention.flex_attention import flex_attention
        def scores(x, shift):
            return (net(x).abs() + shift).sqrt()
        compiled = torch.compile(scores, backend="aot_eager", fullgraph=True)
    """
    forward = """
        if step == 13:
            with torch.no_grad():
                flex_attention(*[torch.ones(1, 1, 4, 16)] * 3)
        loss = compiled(x, torch.tensor(1.0 if step < 13 else -1e6)).mean()
    """
    trial.script(setup=setup, forward=forward)
    summary = trial.run(ONE_PROCESS, 93, ["nonfinite", "nonfinite"])
    assert "`sqrt`" in summary["explanation"]


def test_the_casts_of_bitsandbytes_stay_float16(trial):
    """Its int8 kernel needs a GPU, so a module of its name stands in for it."""
    (trial.dir / "bitsandbytes").mkdir()
    trial.write("bitsandbytes/functions.py", "def quantize(x):\n    return x.half().dtype")
    trial.script(
        setup="from bitsandbytes.functions import quantize; model.half()",
        forward="""
            y_hat = net(x.half())
            kinds = [str(y_hat.dtype), str(quantize(y_hat))]
            loss = nn.functional.mse_loss(y_hat.float(), y)
        """,
        end='result["kinds"] = kinds',
    )
    trial.run(ONE_PROCESS)
    assert trial.result["kinds"] == ["torch.bfloat16", "torch.float16"]


def test_an_exception_is_found_behind_a_group_that_is_never_destroyed(trial):
    setup = """
        dist.distributed_c10d._update_default_pg = lambda group: time.sleep(600)  # as NCCL can
    """
    before = """
        try:
            ratio = 1 / (8 - step)
        finally:
            if step == 8: dist.destroy_process_group()
    """
    trial.script(setup=setup, before=before)
    summary = trial.run("--mend-set hang.timeout=6s --standalone train.py", 93, ["user_error"])
    assert "ZeroDivisionError" in summary["explanation"]


def test_torchrun_does_not_cut_a_save_short_when_it_is_signalled_too(trial):
    setup = """
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(4)
            Path("saved").touch()
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
    """
    trial.script(setup=setup, before="if step == 8: pause()")
    process = trial.start_and_pause("--standalone --shutdown-timeout 1 train.py")
    process.send_signal(signal.SIGTERM)
    trial.finish(process, 143)
    assert trial.has("saved")


def test_what_a_signal_handler_raises_inside_a_hook_reaches_the_script(trial):
    setup = """
        class Preempted(Exception): pass
        def handler(*_): raise Preempted
        signal.signal(signal.SIGALRM, handler)
        class Name:
            def __fspath__(self):
                if "probe" in sys._getframe(2).f_code.co_filename and once():
                    signal.raise_signal(signal.SIGALRM)
                return "other.pt"
        try:
            torch.save({}, Name())
        except Preempted:
            Path("caught").touch()
    """
    trial.script(setup=setup)
    trial.run(ONE_PROCESS, causes=[None])
    assert trial.has("fault") and trial.has("caught")
