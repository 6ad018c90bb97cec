"""The probe's GPU path, on a stand-in for an asynchronous device."""

import pytest

from harness import NO_SNAPSHOTS, PARTS, SCALED_UPDATE, TWO_RANKS

pytestmark = [pytest.mark.trains, pytest.mark.long]

STAND_IN = "import fake_cuda\nmodel.cuda()\n"
JOB = "exec python train.py"
HALF = """
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.mse_loss(net(x).float(), y)
"""


@pytest.fixture(autouse=True)
def _stand_in(trial):
    trial.copy("fake_cuda")


def waits(trial):
    """The steps on which the probe waited for the device."""
    return [int(line.split()[0]) for line in (trial.dir / "waits.log").read_text().splitlines()]


def losses(trial):
    lines = (trial.dir / "run/attempt-1/losses.csv").read_text().splitlines()
    return [float(line.split(",")[2]) for line in lines]


def test_a_loss_scaler_that_starts_far_too_high_is_healthy(trial):
    trial.script(
        setup=STAND_IN + 'scaler = torch.amp.GradScaler("cpu", 2.0**80); args.steps = 100',
        forward=HALF,
        update=SCALED_UPDATE,
        save="",
        end="assert scaler.get_scale() < 2**20",
    )
    assert trial.run(f"{NO_SNAPSHOTS} {JOB}", 0, [None])["verified"]
    assert len(losses(trial)) == 100 and set(waits(trial)) <= {1, 100}


def test_a_sharded_scaler_has_its_losses_read_unscaled(trial):
    setup = """
        import fake_cuda
        model.cuda()
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        scaler = ShardedGradScaler("cpu", 2.0**10)
    """
    trial.script(setup=setup, forward=HALF, update=SCALED_UPDATE, save="")
    assert trial.run("--standalone train.py", 0, [None])["verified"]
    assert 0 < min(losses(trial)) <= max(losses(trial)) < 100


def test_a_loss_whose_memory_the_next_pass_reuses_is_read_as_it_was(trial):
    """As with CUDA graphs under accumulation."""
    update = """
        for level in (1.0, 3.0):
            loss = net(x).sum() * 0 + level
            loss.backward()
            loss.data.fill_(1000.0)
        optimizer.step()
    """
    trial.script(setup=STAND_IN, forward="", update=update, save="")
    trial.run(JOB, 0, [None])
    assert set(losses(trial)) == {2.0}


def test_a_pickle_on_every_step_costs_few_waits_whatever_the_model(trial):
    model = "model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(100)), nn.Linear(8, 1))"
    before = 'Path(f"metrics_{step}.pkl").write_bytes(b".")'
    trial.script(model=model, setup=STAND_IN, before=before, save="")
    trial.run(f"{JOB} --steps 100", 0, [None])
    assert max(map(waits(trial).count, range(101))) < 20 and len(set(waits(trial))) < 50


def test_a_sticky_assert_is_diagnosed_and_breaks_no_hook(trial):
    before = 'if step == 13: fake_cuda.fail("assert"); x.cuda().sum().item()'
    trial.script(setup=STAND_IN, before=before)
    summary = trial.run(JOB, 93, ["device_assert", "device_assert"])
    assert summary["attempts"][0]["last_step"] == 12


def test_a_stuck_device_does_not_keep_the_job_from_exiting(trial):
    end = 'sys.modules["_mendrun_probe.device"].EXIT_SECONDS = 0.5; fake_cuda.fail("stall")'
    trial.script(setup=STAND_IN, end=end, save="")
    assert trial.run(JOB, 0, [None])["verified"] is False


def test_a_rank_that_dies_is_known_to_have_taken_its_last_step(trial):
    trial.script(setup=STAND_IN, before="if step == 14 and once(): die()")
    first, second = trial.run(JOB, 0, ["crash", None])["attempts"]
    assert (first["last_step"], first["steps_lost"]) == (13, 3)
    assert second["resumed_from"] == "out/ckpt_10.pt"


def test_a_nan_loss_just_before_a_crash_is_its_cause(trial):
    before = """
        if step == 13 and once(): x = x * float("nan")
        if step == 14 and once("crashed"): raise ValueError("no class was predicted")
    """
    trial.script(setup=STAND_IN, before=before)
    trial.run(JOB, 0, ["nonfinite", None])
    assert trial.result["started_at"] == 10


def test_a_rank_in_a_sync_is_seen_to_wait_for_the_one_that_hangs(trial):
    """Neither stack ends in a collective, and rank 0 comes first where nothing tells them apart."""
    trial.script(
        model=PARTS["model"] + "\n" + STAND_IN,
        before="x, y = x.cuda(), y.cuda()\nif step == 18 and rank == 1 and once(): time.sleep(999)",
        update=PARTS["update"] + "\nloss.item()",
    )
    job = f"--mend-set hang.timeout=4s {TWO_RANKS} train.py"
    first = trial.run(job, 0, ["hang", None])["attempts"][0]
    assert first["rank"] == 1 and "Rank 1 differs" in first["evidence"][0]
