"""A resume is called full only if the same model goes on from where it was."""

import pytest
import torch

from harness import KILL_ON_18, ONE_PROCESS, PAUSE_ON_18

pytestmark = pytest.mark.trains

# Each launch marks its saves, so that one which is written over never has the same bytes.
MARKED_SAVE = 'torch.save(state() | {"pid": os.getpid()}, out / f"ckpt_{step}.pt")'
RENAMED_KEYS = """
    if args.resume:
        saved = torch.load(args.resume)
        model.load_state_dict({f"module.{k}": v for k, v in saved["model"].items()}, strict=False)
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
"""
FALSE_RESUMES = {
    "renamed keys": dict(resume=RENAMED_KEYS),
    "renamed keys in fine-tuning": dict(
        resume=RENAMED_KEYS, setup='optimizer.param_groups[0]["lr"] = 1e-6'
    ),
    "the loop starts again": dict(resume="if args.resume: load(args.resume)"),
    "all but the weights, as in a reward model's trainer": dict(
        resume="""
            if args.resume:
                saved = torch.load(args.resume)
                optimizer.load_state_dict(saved["optimizer"])
                step = saved["step"]
        """
    ),
    "the head is initialised after the load": dict(setup="model[2].reset_parameters()"),
}
# `owner` travels with the weights, and so shows which fold they were first trained for.
FOLDS = """
    for fold in range(3):
        torch.manual_seed(fold)
        model, step = nn.Linear(8, 1), 0
        model.register_buffer("owner", torch.tensor(fold))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        last = out / f"fold{fold}/last.pt"
        last.parent.mkdir(exist_ok=True)
        LOAD
        print(fold, step, flush=True)
        while step < 20:
            step += 1
            if (fold, step) == (1, 13) and once(): die()
            x = torch.randn(16, 8)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True)).backward()
            optimizer.step()
            time.sleep(0.02)
            if step % 5 == 0: torch.save(state(), last)
"""


@pytest.mark.parametrize("parts", FALSE_RESUMES.values(), ids=FALSE_RESUMES)
def test_a_false_resume_is_stopped_before_it_saves(trial, parts):
    trial.script(**parts, save=MARKED_SAVE, before=f"{PAUSE_ON_18}\n{KILL_ON_18}")
    process = trial.start_and_pause()
    saves = sorted(trial.dir.glob("out/*.pt"))
    trial.protect(*saves)
    trial.go_on()
    summary = trial.finish(process, 93)
    assert trial.has("fault") and summary["attempts"][-1]["resume"] != "full"
    assert len(saves) == 3 and sorted(trial.dir.glob("out/*.pt")) == saves


@pytest.mark.long
def test_redoing_the_saved_epoch_only_warns(trial):
    trial.script(resume="if args.resume: step = load(args.resume) - 5", before=KILL_ON_18)
    summary = trial.run(ONE_PROCESS, 0, ["crash", None])
    assert (trial.result["started_at"], trial.result["step"]) == (10, 30)
    assert summary["warnings"]


def owners(trial):
    saves = sorted(trial.dir.glob("out/fold*/last.pt"))
    return [int(torch.load(path)["model"]["owner"]) for path in saves]


@pytest.mark.long
def test_no_fold_is_given_the_weights_of_another(trial):
    """This script loads its resume option into every fold. mendrun may start over, or stop."""
    folds = FOLDS.replace("LOAD", "if args.resume: step = load(args.resume) - 5")
    trial.script(resume="", setup=folds)
    process = trial.start(f"{ONE_PROCESS} --steps 0")
    code = process.wait(120)
    trial.finish(process, code)
    assert trial.has("fault") and (code, owners(trial)) in [(0, [0, 1, 2]), (93, [0, 1])]


@pytest.mark.long
def test_folds_that_resume_by_themselves_each_go_on(trial):
    folds = FOLDS.replace("LOAD", "if last.exists(): step = load(last)")
    trial.script(options="", resume="", setup=folds)
    trial.run(f"{ONE_PROCESS} --steps 0", 0, ["crash", None])
    assert trial.stdout.splitlines() == ["0 0", "1 0", "0 20", "1 10", "2 0"]
    assert owners(trial) == [0, 1, 2]


@pytest.mark.long
def test_a_linear_probe_is_not_a_new_model(trial):
    before = f"""
        if step % 8 == 1 and step > 1:
            head = nn.Linear(16, 1)
            fitter = torch.optim.Adam(head.parameters())
            for _ in range(10):
                fitter.zero_grad()
                nn.functional.mse_loss(head(model[0](x).detach()), 30 * y).backward()
                fitter.step()
            del head, fitter
            gc.collect()
        {KILL_ON_18}
    """
    trial.script(top="import gc", before=before)
    summary = trial.run(ONE_PROCESS, 0, ["crash", None])
    first, second = summary["attempts"]
    assert trial.result["started_at"] == 15
    assert second["difference"].endswith("its random numbers are others than before (torch).")
    assert (first["last_step"], second["last_step"]) == (17, 30) and summary["verified"]


@pytest.mark.long
def test_two_optimizers_make_one_step(trial):
    resume = """
        optimizer = torch.optim.AdamW(model[:2].parameters(), lr=1e-2)
        second = torch.optim.SGD(model[2].parameters(), lr=1e-3, momentum=0.9)
        if args.resume:
            step = load(args.resume)
            second.load_state_dict(torch.load(args.resume)["second"])
    """
    trial.script(
        resume=resume,
        before=KILL_ON_18,
        update="model.zero_grad(); loss.backward(); optimizer.step(); second.step()",
        save='torch.save(state() | {"second": second.state_dict()}, out / f"ckpt_{step}.pt")',
    )
    first, second = trial.run(ONE_PROCESS, 0, ["crash", None])["attempts"]
    assert (trial.result["started_at"], second["resume"]) == (15, "full")
    assert (first["last_step"], first["steps_lost"], second["last_step"]) == (17, 2, 30)


@pytest.mark.long
def test_find_unused_parameters_is_confirmed(trial):
    trial.script(model="model = nn.Linear(8, 1); model.spare = nn.Parameter(torch.zeros(1))")
    trial.run("--standalone train.py", 0, ["unused_parameters", None])
    confirmed = [line for line in trial.stderr.splitlines() if "Confirmed" in line]
    assert "find_unused_parameters" in confirmed[0]


@pytest.mark.long
def test_a_thread_may_write_the_saves_under_a_temporary_name(trial):
    top = """
        import copy, threading
        def write(saved):
            torch.save(saved, out / "last.pt.tmp")
            os.replace(out / "last.pt.tmp", out / "last.pt")
    """
    save = "(writer := threading.Thread(target=write, args=[copy.deepcopy(state())])).start()"
    trial.script(top=top, save=save, before="if step == 18 and once(): writer.join(), die()")
    summary = trial.run(ONE_PROCESS, 0, ["crash", None])
    assert (trial.result["started_at"], summary["attempts"][1]["resume"]) == (15, "full")


@pytest.mark.long
def test_weights_that_no_longer_change_get_a_warning(trial):
    setup = "import copy; model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)"
    trial.script(setup=setup, save='if step % 10 == 0: torch.save(state(), out / f"{step}.pt")')
    trial.run(f"{ONE_PROCESS} --steps 100", 0, [None])
    assert "have not changed from one save to the next" in trial.stderr
