"""No single fault costs more than the steps since the last good checkpoint."""

import os
import shutil
import signal

import pytest

from harness import NEWEST_BY_ITSELF, TWO_RANKS, Trial, wait_for

pytestmark = pytest.mark.trains

KILL = "if step == 18 and once(): die()"
IN_PLACE = dict(
    options="",
    resume='step = load(out / "last.pt") if (out / "last.pt").exists() else 0',
    save='torch.save(state(), out / "last.pt")',
)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    plain = Trial(tmp_path_factory.mktemp("undisturbed"))
    plain.script()
    assert plain.start("train.py", ["python"]).wait() == 0
    return plain.result["weights"]


def recovered(trial, step, weights):
    return trial.has("fault") and (trial.result["started_at"], trial.result["weights"]) == (
        step,
        weights,
    )


@pytest.mark.long
def test_a_killed_rank_is_blamed_and_not_the_one_that_noticed(trial):
    trial.copy("faulty.py")
    summary = trial.run(f"{TWO_RANKS} faulty.py --fault kill --output_dir out", 0, ["crash", None])
    assert (summary["attempts"][0]["rank"], summary["attempts"][0]["steps_lost"]) == (1, 0)
    assert trial.read("out/result.json")["final_loss"] == pytest.approx(0.026346, rel=1e-4)


def test_a_save_torn_over_the_only_checkpoint(trial, undisturbed):
    torn = """
        torch.save(state(), out / "last.pt")
        if step == 20 and once():
            os.truncate(out / "last.pt", 1000)
            die()
    """
    trial.script(**IN_PLACE | {"save": torn})
    trial.run("exec python train.py", 0, ["crash", None])
    assert recovered(trial, 15, undisturbed) and trial.events("put_back")


@pytest.mark.long
def test_a_kill_between_the_files_of_one_save(trial, undisturbed):
    save = """
        folder = out / f"step_{step}"
        folder.mkdir(exist_ok=True)
        torch.save(state(), folder / "a.pt")
        if step == 20 and once(): die()
        torch.save({"step": step}, folder / "b.pt")
    """
    resume = """
        if args.resume:
            saved = torch.load(Path(args.resume, "a.pt"))
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = torch.load(Path(args.resume, "b.pt"))["step"]
    """
    trial.script(save=save, resume=resume)
    trial.run("exec python train.py", 0, ["crash", None])
    assert recovered(trial, 15, undisturbed)


@pytest.mark.long
def test_best_ema_and_earlier_experiments_are_not_resumed_from(trial, undisturbed):
    (trial.dir / "out").mkdir()
    trial.write("out/ckpt_900.pt", "from last week")
    os.utime(trial.dir / "out/ckpt_900.pt", (1e9, 1e9))
    save = """
        torch.save(state(), out / "next.tmp")
        os.replace(out / "next.tmp", out / f"ckpt_{step}.pt")
    """
    extras = (
        'torch.save(state(), out / "best.pt"); torch.save(model.state_dict(), out / "model_ema.pt")'
    )
    trial.script(save=save, before=f"if step == 17: {extras}\n{KILL}")
    trial.run("exec python train.py", 0, ["crash", None])
    moved = {os.path.basename(event["path"]) for event in trial.events("set_aside")}
    assert recovered(trial, 15, undisturbed) and moved == {"best.pt", "model_ema.pt"}


@pytest.mark.long
def test_a_resume_option_that_wants_the_folder(trial, undisturbed):
    resume = """
        saved = sorted(Path(args.resume or "none").glob("ckpt_*.pt"), key=os.path.getmtime)
        step = load(saved[-1]) if saved else 0
    """
    trial.script(resume=resume, before=KILL)
    trial.run("exec --mend-set restarts.max=1 python train.py")
    assert recovered(trial, 15, undisturbed)


@pytest.mark.long
def test_a_script_that_ignores_its_resume_flag_is_stopped_before_it_saves(trial):
    import torch

    trial.script(resume="", before=KILL, save=IN_PLACE["save"])
    summary = trial.run("exec python train.py", 93)
    assert "did not resume" in summary["explanation"]
    assert torch.load(trial.dir / "out/last.pt")["step"] == 15


def test_too_much_work_is_never_redone_unasked(trial):
    trial.script(before=KILL, save="")
    summary = trial.run(
        "exec --mend-set restarts.max_lost_work=100ms python train.py", 93, ["crash", "user_error"]
    )
    assert "max_lost_work" in summary["explanation"]


@pytest.mark.long
def test_a_weights_only_resume_is_foretold_and_named(trial):
    trial.script(
        save='torch.save(model.state_dict(), out / f"ckpt_{step}.pt")',
        resume="if args.resume: model.load_state_dict(torch.load(args.resume))",
        before=KILL,
    )
    summary = trial.run("exec python train.py", 0, ["crash", None])
    assert summary["attempts"][1]["resume"] == "weights-only"
    assert "no optimizer state" in summary["warnings"][0]


@pytest.mark.long
def test_a_torn_checkpoint_from_before_the_run_yields_to_its_predecessor(trial, undisturbed):
    trial.script(**NEWEST_BY_ITSELF)
    assert trial.start("train.py --steps 20", ["python"]).wait() == 0
    os.truncate(trial.dir / "out/ckpt_20.pt", 2000)
    trial.run("exec python train.py", 0, ["corrupt_checkpoint", None])
    assert (trial.result["started_at"], trial.result["weights"]) == (15, undisturbed)


@pytest.mark.long
def test_progress_refills_the_budget_and_no_progress_ends_the_run(trial):
    kills = 'if (step == 7 and once("a")) or (step == 17 and once("b")) or step == 22: die()'
    trial.script(before=kills)
    summary = trial.run("exec --mend-set restarts.max=2 python train.py", 93, ["crash"] * 4)
    assert "same step" in summary["explanation"]


def test_a_save_on_sigterm_cannot_destroy_the_last_good_checkpoint(trial):
    import torch

    handler = """
        def save_garbage(*_):
            once()
            model[0].weight.data.fill_(float("nan"))
            torch.save(state(), out / "last.pt")
            sys.exit(0)
        signal.signal(signal.SIGTERM, save_garbage)
    """
    trial.script(**IN_PLACE, setup=handler, before="if step == 18: time.sleep(600)")
    process = trial.start("exec python train.py")
    wait_for(lambda: len(trial.events("checkpoint")) == 3)
    process.terminate()
    trial.finish(process, 143)
    assert trial.has("fault") and torch.load(trial.dir / "out/last.pt")["step"] == 15


@pytest.mark.long
def test_a_killed_mendrun_goes_on_with_its_remedies(trial):
    trial.write("mendrun.yaml", "rules: {r: {when: {log: flaky}, try: [{args: {--steps: 25}}]}}")
    trial.script(before="""
        if step == 8 and args.steps == 30: raise RuntimeError("flaky")
        if step == 18 and once(): time.sleep(600)
    """)  # fmt: skip
    del trial.env["MENDRUN_DIR"]
    process = trial.start("exec python train.py")
    wait_for(lambda: trial.has("fault"))
    process.kill()
    process.wait()
    trial.check_clean()
    trial.run("exec python train.py")
    assert (trial.result["started_at"], trial.result["step"]) == (15, 25)
    assert len(list(trial.dir.glob(".mendrun/*/summary.json"))) == 1


@pytest.mark.long
def test_removing_the_output_folder_asks_for_a_fresh_start(trial):
    trial.script(before="if step == 18 and once(): time.sleep(600)")
    process = trial.start("exec python train.py")
    wait_for(lambda: trial.has("fault"))
    process.send_signal(signal.SIGINT)
    trial.finish(process, 130)
    shutil.rmtree(trial.dir / "out")
    trial.run("exec python train.py")
    assert trial.result["started_at"] == 0


@pytest.mark.long
def test_the_drill_proves_a_resume_and_spends_no_budget(trial):
    trial.script(before="if step == 8 and once(): time.sleep(600)")
    summary = trial.run("exec --mend-drill --mend-set restarts.max=0 python train.py")
    assert [attempt["resume"] for attempt in summary["attempts"]] == [None, "full"]
    assert trial.result["started_at"] == 5


@pytest.mark.long
def test_trainer_resumes_an_fp16_checkpoint_that_holds_a_scaler(trial):
    trial.copy("hf_trainer.py")
    saves_a_scaler = """
        import runpy, torch, transformers
        def save_scaler(self, folder):
            if self.args.fp16:
                torch.save(torch.amp.GradScaler("cpu").state_dict(), f"{folder}/scaler.pt")
        transformers.Trainer._save_scaler = save_scaler  # as it does on a GPU
        runpy.run_path("hf_trainer.py", run_name="__main__")
    """
    trial.write("job.py", saves_a_scaler)
    flags = "--use_cpu --max_steps 30 --save_steps 10 --report_to none --step_seconds 0"
    trial.run(f"exec python job.py {flags} --fp16 --output_dir out", 0, ["nonfinite", None])
    assert trial.has("out/checkpoint-20/scaler.pt")
    assert trial.read("out/result.json")["resumed_from"] == 20


@pytest.mark.long
def test_lightning_resumes_though_the_script_passes_no_checkpoint(trial):
    trial.write("job.py", """
        import os, lightning as L, torch
        from lightning.pytorch.callbacks import ModelCheckpoint

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                print("at", self.global_step, flush=True)
                if self.global_step == 12 and not os.path.exists("fault"):
                    open("fault", "w").close()
                    os.kill(os.getpid(), 9)
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        saver = ModelCheckpoint("out", save_last=True)
        trainer = L.Trainer(max_epochs=4, callbacks=[saver], enable_progress_bar=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(5, 4)))
    """)  # fmt: skip
    summary = trial.run("exec python job.py", 0, ["crash", None])
    steps = [int(line[3:]) for line in trial.stdout.splitlines() if line.startswith("at ")]
    assert steps == [*range(13), *range(10, 20)] and summary["attempts"][1]["resume"] == "full"


@pytest.mark.long
def test_saving_into_the_output_folder_itself_leaves_its_other_files_alone(trial, undisturbed):
    (trial.dir / "out").mkdir()
    trial.write("out/notes.txt", "mine")
    os.utime(trial.dir / "out/notes.txt", (1e9, 1e9))
    save = """
        print(step, file=log, flush=True)
        torch.save({"epoch": step}, out / "scheduler.pt")
        torch.save(state(), out / "model.pt")
        if step == 20 and once():
            os.truncate(out / "model.pt", 1000)
            die()
    """
    resume = 'step = load(out / "model.pt") if (out / "model.pt").exists() else 0'
    trial.script(options="", resume=resume, save=save, setup='log = open(out / "train.log", "a")')
    trial.run("exec python train.py", 0, ["crash", None])
    assert recovered(trial, 15, undisturbed)
    assert (trial.dir / "out/train.log").read_text().split() == [
        "5",
        "10",
        "15",
        "20",
        "20",
        "25",
        "30",
    ]


@pytest.mark.long
def test_of_a_shell_scripts_trainings_only_the_one_that_failed_is_resumed(trial):
    end = 'print(args.steps, "from", started_at)'
    trial.script(
        before=KILL, end=end, setup='out = Path(f"out{args.steps}"); out.mkdir(exist_ok=True)'
    )
    trial.write("all.sh", "set -e; for n in 10 20 6; do python train.py --steps $n; done")
    trial.run("exec bash all.sh", 0, ["crash", None])
    assert trial.stdout.splitlines() == ["10 from 0", "10 from 0", "20 from 15", "6 from 0"]


@pytest.mark.long
def test_accelerate_launch_with_its_own_state_folders(trial):
    trial.write("job.py", """
        import argparse, os, torch, accelerate
        parser = argparse.ArgumentParser()
        parser.add_argument("--resume_from_checkpoint")
        start = parser.parse_args().resume_from_checkpoint
        accelerator = accelerate.Accelerator()
        model = torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        if start:
            accelerator.load_state(start)
        for step in range(int(start.rpartition("_")[2]) + 1 if start else 1, 10):
            print("at", step, flush=True)
            if step == 8 and not start:
                os.kill(os.getpid(), 9)
            optimizer.zero_grad()
            accelerator.backward(model(torch.randn(4)).square().mean())
            optimizer.step()
            if step % 3 == 0:
                accelerator.save_state(f"out/step_{step}")
    """)  # fmt: skip
    summary = trial.run("exec accelerate launch --cpu job.py", 0, ["crash", None])
    assert trial.stdout.split()[1::2] == list("12345678789")
    assert summary["attempts"][1]["resume"] == "full"


@pytest.mark.long
def test_the_distributed_checkpoint_recipe_in_folders_of_any_name(trial, undisturbed):
    top = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    """
    resume = """
        if args.resume:
            weights, moments = get_state_dict(model, optimizer)
            saved = {"model": weights, "optim": moments, "step": 0}
            dcp.load(saved, checkpoint_id=args.resume)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            step = saved["step"]
    """
    save = """
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optim": moments, "step": step}, checkpoint_id=f"out/v{step}")
    """
    trial.script(top=top, resume=resume, save=save, before=KILL)
    summary = trial.run("exec python train.py", 0, ["crash", None])
    assert recovered(trial, 15, undisturbed) and summary["attempts"][1]["resume"] == "full"


@pytest.mark.long
def test_a_format_that_cannot_be_verified_is_used_when_there_is_no_other(trial, undisturbed):
    save = """
        (out / f"it{step}").mkdir()
        (out / f"it{step}/state.pkl").write_bytes(pickle.dumps(state()))
    """
    resume = """
        if args.resume:
            saved = pickle.loads(Path(args.resume, "state.pkl").read_bytes())
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = saved["step"]
    """
    trial.script(top="import pickle", resume=resume, save=save, before=KILL)
    trial.run("exec python train.py", 0, ["crash", None])
    assert recovered(trial, 15, undisturbed) and "could not be verified" in trial.stderr


@pytest.mark.long
def test_a_click_option_is_found(trial, undisturbed):
    options = """
        import click
        command = click.Command("train", params=[click.Option(["--resume"])])
        given = command.make_context("train", sys.argv[1:]).params
        parser.parse_args = lambda: argparse.Namespace(steps=30, **given)
    """
    trial.script(options=options, before=KILL)
    trial.run("exec python train.py", 0, ["crash", None])
    assert recovered(trial, 15, undisturbed)


@pytest.mark.long
def test_starting_over_does_not_cost_the_best_model_so_far(trial):
    import torch

    trial.script(save='torch.save(state(), out / "best.pt")', before=KILL)
    trial.run("exec python train.py", 0, ["crash", None])
    (kept,) = trial.dir.glob("run/set-aside/*/best.pt")
    assert (torch.load(kept)["step"], trial.result["started_at"]) == (15, 0)


@pytest.mark.long
def test_a_compiled_optimizer_s_steps_are_counted(trial):
    setup = 'update = torch.compile(lambda: optimizer.step(), backend="aot_eager")'
    trial.script(
        setup=setup, update="optimizer.zero_grad(); loss.backward(); update()", before=KILL
    )
    summary = trial.run("exec python train.py", 0, ["crash", None])
    assert (trial.result["started_at"], summary["attempts"][1]["last_step"]) == (15, 30)
    assert summary["attempts"][1]["resume"] == "full"
