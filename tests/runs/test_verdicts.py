"""A run is verified only if it was seen to be sound, and stopped only for its own training."""

import pytest

from harness import ONE_PROCESS

pytestmark = pytest.mark.trains

UNSOUND = {
    "the loss climbs from the first steps": dict(
        setup="optimizer.param_groups[0].update(maximize=True, lr=0.05); once()"
    ),
    "NaN in the statistics of BatchNorm": dict(
        model="model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))",
        before="""
            if step == 12:
                once()
                with torch.no_grad(): model(x / 0)
        """,
    ),
    "NaN from updates without an optimizer": dict(
        update="""
            grads = torch.autograd.grad(loss, list(model.parameters()))
            if step > 10: once()
            for weight, grad in zip(model.parameters(), grads):
                weight.data -= (1e9 if step > 10 else 0.01) * grad
        """
    ),
    "NaN from updates without an optimizer, after backward": dict(
        update="""
            model.zero_grad()
            loss.backward()
            if step > 26: once()
            for weight in model.parameters():
                weight.data -= (1e20 if step > 26 else 0.01) * weight.grad
        """,
        save="",
    ),
    "the last save is torn": dict(
        save="""
            with open(out / f"ckpt_{step}.pt", "wb") as file:
                torch.save(state(), file)
                if step == 30:
                    once()
                    file.truncate(1000)
        """
    ),
}
TRAIN_FOR_EVER = """
    def distil():
        student = nn.Linear(8, 1)
        fitter = torch.optim.SGD(student.parameters(), lr=0.01)
        for count in range(10**9):
            student(torch.ones(8)).sum().backward()
            fitter.step()
            if count == 5: once("helper trains")
            time.sleep(0.01)

    if sys.argv[1:] == ["--steps=-1"]: distil()
"""
RATES = {"first": [1e9, 0.02, 0.01], "middle": [0.02, 1e9, 0.01]}
SWEEP = """
    for number, rate in enumerate(RATES):
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for step in range(1, 41):
            x = torch.randn(16, 8)
            loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.02)
            if step % 10 == 0: torch.save(state(), out / f"trial{number}_{step}.pt")
        print(bool(loss.isfinite()))
"""
# The mean over no rows is NaN, and its gradients are zero.
AUXILIARY = "auxiliary = head(model[0](x).detach()[y[:, 0] > 99]).mean(); assert auxiliary.isnan()"
AUXILIARY_UPDATES = {
    "its own optimizer": "loss.backward(); optimizer.step(); auxiliary.backward(); own.step()",
    "its own backward pass": "loss.backward(); auxiliary.backward(); optimizer.step()",
    "added to the loss": "(loss + auxiliary).backward(); optimizer.step()",
}


@pytest.mark.parametrize("parts", UNSOUND.values(), ids=UNSOUND)
def test_an_unsound_run_is_not_verified(trial, parts):
    trial.script(**parts)
    process = trial.start("exec --mend-set restarts.max=0 python train.py")
    summary = trial.finish(process, process.wait(120))
    assert trial.has("fault") and not summary["verified"]


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("multiprocessing.Process(target=distil); helper.start()", "terminate(); helper.join()"),
        ("multiprocessing.Process(target=distil); helper.start()", "kill(); helper.join()"),
        (
            'subprocess.Popen([sys.executable, __file__, "--steps=-1"])',
            "terminate(); helper.wait()",
        ),
        ('subprocess.Popen([sys.executable, __file__, "--steps=-1"])', "kill(); helper.wait()"),
    ],
    ids=["fork-TERM", "fork-KILL", "program-TERM", "program-KILL"],
)
@pytest.mark.long
def test_a_script_may_end_its_own_helper(trial, start, end):
    before = f"""
        if step == 8:
            helper = {start}
            while not Path("helper trains").exists(): time.sleep(0.02)
        if step == 12:
            helper.{end}
            time.sleep(1)
    """
    trial.script(top="import multiprocessing, subprocess", setup=TRAIN_FOR_EVER, before=before)
    summary = trial.run(ONE_PROCESS, 0, [None])
    assert trial.result["step"] == 30 and summary["verified"]


@pytest.mark.parametrize("rates", RATES.values(), ids=RATES)
@pytest.mark.long
def test_a_trial_may_blow_up_in_a_sweep_in_one_process(trial, rates):
    trial.script(setup=SWEEP.replace("RATES", str(rates)))
    trial.run(f"{ONE_PROCESS} --steps 0", 0, [None])
    assert trial.stdout.split() == [str(rate < 1) for rate in rates]
    assert len(list(trial.dir.glob("out/*.pt"))) == 12


@pytest.mark.parametrize("rates", RATES.values(), ids=RATES)
@pytest.mark.long
def test_a_trial_may_blow_up_in_a_sweep_in_a_shell_script(trial, rates):
    trial.script(
        options='parser.add_argument("--lr", type=float)',
        resume="optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)",
        save='torch.save(state(), out / f"lr{args.lr}_{step}.pt")',
        end="print(bool(loss.isfinite()))",
    )
    words = " ".join(map(str, rates))
    trial.write("sweep.sh", f"for rate in {words}; do python train.py --lr $rate; done")
    trial.run("exec bash sweep.sh", 0, [None])
    assert trial.stdout.split() == [str(rate < 1) for rate in rates]
    assert len(list(trial.dir.glob("out/*.pt"))) == 18


@pytest.mark.long
def test_an_evaluation_may_print_nan_for_empty_classes(trial):
    before = """
        if step == 20:
            with torch.no_grad():
                errors = (model(x) - y).square()
            for label in range(40):
                print(f"class {label} loss: {errors[y.round() == label].mean():.4f}", flush=True)
                time.sleep(0.05)
    """
    trial.script(before=before)
    summary = trial.run(ONE_PROCESS, 0, [None])
    assert trial.stdout.count("loss: nan") > 25 and summary["verified"]


@pytest.mark.parametrize("update", AUXILIARY_UPDATES.values(), ids=AUXILIARY_UPDATES)
@pytest.mark.long
def test_an_auxiliary_loss_may_be_nan_beside_finite_weights(trial, update):
    own = "; own = torch.optim.SGD(head.parameters(), lr=0.1)" if "own" in update else ""
    trial.script(
        setup=f"head = nn.Linear(16, 1){own}",
        update=f"optimizer.zero_grad()\n{AUXILIARY}\n{update}",
        end='result["loss"] = loss.item()',
    )
    trial.run(f"{ONE_PROCESS} --steps 80", 0, [None])
    assert trial.result["loss"] < 1


@pytest.mark.long
def test_a_copy_in_the_background_is_waited_for(trial):
    trial.script()
    trial.write("job.sh", "python train.py\n(sleep 3; cp out/ckpt_30.pt backup.pt) &\n")
    summary = trial.run("exec bash job.sh", 0, [None])
    assert (trial.dir / "backup.pt").read_bytes() == (trial.dir / "out/ckpt_30.pt").read_bytes()
    assert not summary["warnings"]


@pytest.mark.long
def test_what_is_still_in_the_background_after_the_wait_is_ended_and_named(trial):
    trial.script(top="import subprocess", end='subprocess.Popen(["tail", "-f", "train.py"])')
    summary = trial.run("exec --mend-set signals.background=1s python train.py", 0, [None])
    assert any("tail" in warning for warning in summary["warnings"])
