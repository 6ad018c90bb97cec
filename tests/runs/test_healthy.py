"""A healthy job is left alone, however alarming it looks."""

import pytest

from harness import SCALED_UPDATE, TWO_RANKS

pytestmark = pytest.mark.trains

STEP = "optimizer.zero_grad()\nloss.backward()\noptimizer.step()\n"
LOADER = "torch.utils.data.DataLoader"
JOBS = {
    "a loss scaler that starts far too high": dict(
        setup='scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40); args.steps = 45',
        forward="""
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(net(x).float(), y)
        """,
        update=SCALED_UPDATE,
        end="assert scaler.get_scale() < 2**20",
    ),
    "a NaN batch that the script skips": dict(
        before='if step % 7 == 0: y = y * float("nan")',
        update="optimizer.zero_grad(); loss.backward()\nif loss.isfinite(): optimizer.step()",
    ),
    "a rollback of the script's own": dict(
        before='if step == 12 and once(): x = x * float("nan")',
        update=STEP + 'if loss.isnan(): step = load(out / "ckpt_10.pt")',
    ),
    "a micro-batch with no labels in every step": dict(
        update="""
            optimizer.zero_grad()
            loss.backward()
            nn.functional.cross_entropy(net(x), torch.full((16,), -100)).backward()
            optimizer.step()
        """
    ),
    "accumulation over hundreds of passes": dict(
        setup="args.steps = 3",
        update="for _ in range(300): (net(x).square().mean() / 300).backward()\noptimizer.step()",
    ),
    "two optimizers": dict(
        setup="critic = nn.Linear(1, 1); other = torch.optim.SGD(critic.parameters(), lr=0.01)",
        update=STEP + "other.zero_grad(); critic(y).tanh().mean().neg().backward(); other.step()",
    ),
    "no optimizer step": dict(
        update="""
            model.zero_grad()
            loss.backward()
            for p in model.parameters():
                p.data -= 0.01 * p.grad
        """
    ),
    "an optimizer with a closure": dict(
        setup="optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)",
        update="""
            def closure():
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(net(x), y)
                loss.backward()
                return loss
            optimizer.step(closure)
        """,
    ),
    "a compiled step": dict(
        setup="""
            def train(x, y):
                loss = nn.functional.mse_loss(net(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            train = torch.compile(train, backend="aot_eager")
        """,
        forward="",
        update="train(x, y)",
    ),
    "a whole-graph compile with autocast": dict(
        setup="""
            def forward(x):
                with torch.autocast("cpu", torch.bfloat16):
                    return model(x)
            net = torch.compile(forward, backend="aot_eager", fullgraph=True)
        """
    ),
    "reentrant activation checkpointing": dict(
        top="from torch.utils.checkpoint import checkpoint",
        forward="loss = checkpoint(net, x.requires_grad_(), use_reentrant=True).square().mean()",
    ),
    "loader workers, and an empty validation set": dict(
        setup=f"""
            batches = iter({LOADER}(torch.randn(480, 8), 16, num_workers=2))
            empty = {LOADER}([])
        """,
        before="x = next(batches); list(empty)",
    ),
    "errors printed and survived": dict(
        top="import traceback",
        before="""
            try:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            except RuntimeError:
                traceback.print_exc()
            print("eval loss nan")
        """,
    ),
    "a helper process that fails": dict(
        top="import subprocess",
        before='if step == 3: subprocess.run([sys.executable, "-c", "1 / 0"])',
    ),
    "a negative loss that rises by design": dict(
        setup="args.steps = 80",
        forward="loss = net(x).mean() * 1e-3 - 50 + step",
    ),
    "a loss near zero with a spike": dict(
        setup="args.steps = 80",
        forward="loss = net(x).square().mean() * (1e-2 if step > 40 else 1e-7)",
    ),
    "masks, metrics and a parameter that hold infinities": dict(
        setup="""
            model.register_buffer("mask", torch.full((4, 4), -float("inf")).triu(1))
            model.register_parameter("unused", nn.Parameter(torch.tensor([-float("inf"), 0])))
        """,
        save='torch.save({**state(), "best_loss": torch.tensor(float("inf"))}, out / "last.pt")',
    ),
    "a backward pass on meta tensors": dict(
        setup='nn.Linear(2, 2, device="meta")(torch.empty(2, device="meta")).sum().backward()'
    ),
    "a long, quiet evaluation": dict(
        end="""
            with torch.no_grad():
                for _ in range(25):
                    model(x)
                    time.sleep(0.2)
        """
    ),
    "a slow save": dict(
        end="""
            with open(out / "export.bin", "wb", buffering=0) as file:
                for _ in range(25):
                    file.write(bytes(4096))
                    time.sleep(0.2)
        """
    ),
}

COMMONEST = ("a loss scaler", "a NaN batch", "a long, quiet", "errors printed", "loader workers")


@pytest.mark.parametrize(
    "name",
    [n if n.startswith(COMMONEST) else pytest.param(n, marks=pytest.mark.long) for n in JOBS],
)
@pytest.mark.long
def test_no_alarm(trial, name):
    trial.script(**JOBS[name])
    summary = trial.run("exec --mend-set hang.timeout=3s python train.py", 0, [None])
    assert summary["verified"] and not summary["numerics_changed"]
    assert "[mendrun]" not in trial.stderr or "by design" in name
    assert not trial.events("set_aside") and not list(trial.dir.glob("run/held/*"))


@pytest.mark.cold
def test_output_and_numbers_equal_torchruns(trial):
    trial.copy("healthy_amp.py")
    job = f"{TWO_RANKS} healthy_amp.py --step_seconds 0.01 --output_dir"
    assert trial.start(f"{job} plain", ["torchrun"]).wait() == 0
    plain = [line for line in trial.stderr.splitlines() if "nanoGPT" in line]
    trial.run(f"{job} out", 0, [None])
    assert [line for line in trial.stderr.splitlines() if "nanoGPT" in line] == plain
    assert trial.read("out/result.json") == trial.read("plain/result.json")
    assert trial.read("out/result.json")["skipped_steps"] > 0


def test_a_probe_hook_that_raises_removes_itself(trial):
    trial.script(setup='sys.modules["_mendrun_probe.training.weights"].TrainedWeights = None')
    assert trial.start("exec python train.py").wait() == 0
    assert trial.stderr.count("probe hook failed") == 1 and trial.result["step"] == 30
