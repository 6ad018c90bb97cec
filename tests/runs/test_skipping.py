"""`skip_steps` on real loops: a bad batch costs its own update, and nothing else."""

import pytest

from harness import ONE_PROCESS, TWO_RANKS

pytestmark = pytest.mark.trains

NORM = "model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))"
BUFFERS = 'result["mean"] = model[1].running_mean.sum().item()'
SPIKES = "--mend-set 'rules.spikes={when: {cause: diverged}, try: [{skip_steps: %s}]}'"
LOADER = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self): return 4000
        def __getitem__(self, index):
            x = torch.randn(8, generator=torch.Generator().manual_seed(index))
            return x * (float("nan") if index == 141 else 1)
    own = range(8 * step + rank, 4000, 2)
    batches = iter(torch.utils.data.DataLoader(Rows(), 4, sampler=own, num_workers=1))
"""


@pytest.mark.long
def test_bad_batches_leave_the_weights_and_buffers_of_a_run_that_never_saw_them(trial):
    """The first comes right after the checkpoint, and the second needs no rollback."""
    bad, parts = "step in (16, 24)", dict(model=NORM, end=BUFFERS)
    trial.script(**parts, before=f"if {bad}: continue")
    trial.run("train.py", launcher=["python"])
    expected = trial.result
    closure = """
        def closure():
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(net(x), y)
            loss.backward()
            return loss
        optimizer.step(closure)
        assert model[0].weight.grad is not None
    """
    before = f"if {bad}: x[3, 3] = float('nan')"
    trial.script(**parts, before=before, forward="", update=closure)
    summary = trial.run(ONE_PROCESS, 0, ["nonfinite", None])
    assert summary["skipped_steps"] == [16, 24] and summary["numerics_changed"]
    assert [trial.result[key] for key in ("weights", "mean")] == [
        expected["weights"],
        expected["mean"],
    ]
    assert summary["verified"]


@pytest.mark.long
def test_the_report_names_the_step_and_the_samples_of_the_rank_that_read_them(trial):
    trial.script(setup=LOADER, before="x = next(batches); y = x.sum(dim=1, keepdim=True)")
    assert trial.run(f"{TWO_RANKS} train.py", 0, ["nonfinite", None])["skipped_steps"] == [18]
    report = " ".join(trial.command("report run").stdout.split())
    assert "the update of step 18" in report
    assert "rank 1" in report and "137, 139, 141, 143" in report


@pytest.mark.long
def test_a_finite_loss_with_nan_gradients_is_the_step_that_is_skipped(trial):
    forward = (
        "loss = nn.functional.mse_loss(net(x), y) + (model[0].bias.sum() * 0 + (step != 18)).sqrt()"
    )
    trial.script(forward=forward)
    assert trial.run(ONE_PROCESS, 0, ["nonfinite", None])["skipped_steps"] == [18]


@pytest.mark.long
def test_nan_on_most_steps_is_not_hidden(trial):
    trial.script(before="if step > 16 and step % 3: x = x.log()", setup="args.steps = 34")
    summary = trial.run(ONE_PROCESS, 93)
    assert "made by `log`" in summary["explanation"] and not summary["verified"]


@pytest.mark.long
def test_a_run_that_ends_on_dropped_updates_is_not_verified(trial):
    trial.script(forward="loss = (net(x) * (step < 28)).square().sum().sqrt()")
    summary = trial.run(ONE_PROCESS, 0, ["nonfinite", None])
    assert summary["skipped_steps"] == [28, 29, 30] and not summary["verified"]


@pytest.mark.long
def test_no_more_are_dropped_than_the_policy_allows(trial):
    trial.script(before="if step in (12, 22, 32): x = x.log()", setup="args.steps = 40")
    summary = trial.run("exec --mend-set numerics.max_skipped=2 python train.py", 93)
    assert summary["skipped_steps"] == [12, 22]


@pytest.mark.long
def test_a_finite_spike_is_skipped_only_if_the_policy_asks(trial):
    trial.script(
        setup="optimizer = torch.optim.SGD(model.parameters(), 0.02); args.steps = 80",
        model="model = nn.Linear(8, 1)",
        resume="if args.resume: saved = torch.load(args.resume); step = saved['step'];"
        " model.load_state_dict(saved['model'])",
        before="if step == 42: y = y * 1e6",
    )
    assert trial.run(ONE_PROCESS, 0, [None])["skipped_steps"] == []
    summary = trial.run(f"exec {SPIKES % 3} python train.py", 0, ["diverged", None])
    assert summary["skipped_steps"] == [41, 42, 43] and summary["verified"]


@pytest.mark.long
def test_an_optimizer_that_cannot_be_skipped_is_not_said_to_have_been(trial):
    setup = """
        class Decaying(torch.optim.AdamW):
            def step(self):
                super().step()
                for weight in model.parameters(): weight.data *= 0.999
        optimizer.__class__ = Decaying
        Decaying._patch_step_function(optimizer)
    """
    trial.script(setup=setup, before="if step == 18: x = x.log()")
    summary = trial.run(ONE_PROCESS, 93, ["nonfinite", "user_error"])
    assert "still changed the weights" in summary["explanation"] and not summary["skipped_steps"]
