"""mendrun moves, rewrites and resumes from only what it saw the job write."""

import math
import shutil
import subprocess

import pytest
import torch

from harness import (
    KILL_ON_18,
    MENDRUN,
    ONE_PROCESS,
    PAUSE_ON_18,
    WAIT_FOR_STANDBY,
    wait_for,
)

pytestmark = pytest.mark.trains

FOLDER_SAVES = dict(
    save="""
        (out / f"step_{step}").mkdir(exist_ok=True)
        torch.save(state(), out / f"step_{step}/state.pt")
    """,
    resume="""
        if args.resume:
            path = Path(args.resume)
            step = load(path / "state.pt" if path.is_dir() else path)
    """,
)
TEAR_SAVE_20 = """
    def save(path):
        torch.save(state(), path)
        if step == 20 and once():
            os.truncate(path, 1000)
            die()
"""


@pytest.mark.long
def test_the_saves_of_another_seed_in_the_same_folder_are_left_alone(trial):
    save = 'torch.save(state(), out / f"seed1_step{step}.pt")'
    trial.script(save=save, before=f"{PAUSE_ON_18}\n{KILL_ON_18}")
    process = trial.start_and_pause()
    saved = torch.load(trial.dir / "out/seed1_step15.pt")
    for step, factor in [(16, 0.5), (17, 0.25), (20, math.nan)]:
        weights = {name: tensor * factor for name, tensor in saved["model"].items()}
        theirs = saved | {"step": step, "model": weights}
        torch.save(theirs, trial.dir / f"out/seed2_step{step}.pt")
    (trial.dir / "out/seed2_step25.pt").write_bytes(b"PK\3\4 still being written")
    trial.protect(*trial.dir.glob("out/seed2_*"))
    trial.go_on()
    summary = trial.finish(process, 0, ["crash", None])
    assert summary["attempts"][1]["resumed_from"] == "out/seed1_step15.pt"


@pytest.mark.parametrize(
    ("parts", "original", "copy", "copier"),
    [
        ({}, "out/ckpt_10.pt", "out/ckpt_1017.pt", shutil.copy),
        (FOLDER_SAVES, "out/step_10", "out/step_1017", shutil.copytree),
    ],
    ids=["file", "folder"],
)
@pytest.mark.long
def test_a_copy_that_the_user_makes_meanwhile_is_left_alone(trial, parts, original, copy, copier):
    trial.script(**parts, before=f"{PAUSE_ON_18}\n{KILL_ON_18}")
    process = trial.start_and_pause()
    copier(trial.dir / original, trial.dir / copy)
    for file in list(trial.dir.glob(f"{copy}/*")) or [trial.dir / copy]:
        file.touch()
        trial.protect(file)
    trial.go_on()
    trial.finish(process, 0, ["crash", None])
    assert trial.result["started_at"] == 15


@pytest.mark.parametrize(
    ("whole", "damaged", "parts"),
    [
        (
            "tokens/part-00001.pt",
            "tokens/part-00002.pt",
            dict(before='if step in (8, 18): torch.load(f"tokens/part-{step // 10 + 1:05}.pt")'),
        ),
        (
            "base/epoch_1.pth",
            "base/epoch_2.pth",
            dict(setup='model.load_state_dict(torch.load("base/epoch_2.pth"), strict=False)'),
        ),
    ],
    ids=["data shard", "pretrained weights"],
)
def test_a_damaged_input_is_named_and_stays(trial, whole, damaged, parts):
    (trial.dir / whole).parent.mkdir()
    torch.save({"0.weight": torch.ones(16, 8)}, trial.dir / whole)
    (trial.dir / damaged).write_bytes((trial.dir / whole).read_bytes()[:700])
    trial.protect(whole, damaged)
    trial.script(**parts)
    summary = trial.run(ONE_PROCESS, 93)
    assert damaged.partition("/")[2] in summary["explanation"]
    assert whole not in [attempt["resumed_from"] for attempt in summary["attempts"]]


@pytest.mark.parametrize(
    ("folder", "name"),
    [("out/dpo_epoch2_lr1e-4", "ckpt_{step}.pt"), ("runs/70311", "last.pt")],
)
@pytest.mark.long
def test_an_output_folder_with_numbers_in_its_name_is_not_a_checkpoint(trial, folder, name):
    setup = f"""
        out = Path("{folder}")
        out.mkdir(parents=True, exist_ok=True)
        with open(out / "launches.txt", "a") as file: print(started_at, file=file)
    """
    trial.script(top=TEAR_SAVE_20, setup=setup, save=f'save(out / f"{name}")')
    trial.run(ONE_PROCESS, 0, ["crash", None])
    assert (trial.dir / folder / "launches.txt").read_text().split() == ["0", "15"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("last_epoch.txt", "step // 10", "2"), ("latest_job_id", "70311", "70311")],
)
@pytest.mark.long
def test_a_file_that_is_only_named_like_a_pointer_is_not_rewritten(trial, name, content, expected):
    save = f"""
        (out / "{name}").write_text(str({content}))
        save(out / f"ckpt_{{step}}.pt")
    """
    setup = f'if started_at: print((out / "{name}").read_text())'
    trial.script(top=TEAR_SAVE_20, save=save, setup=setup)
    trial.run(ONE_PROCESS, 0, ["crash", None])
    assert (trial.result["started_at"], trial.stdout.split()) == (15, [expected])


@pytest.mark.long
def test_a_pointer_to_a_torn_save_is_turned_back(trial):
    save = """
        (out / "latest").write_text(f"ckpt_{step}.pt")
        save(out / f"ckpt_{step}.pt")
    """
    resume = 'if (out / "latest").exists(): step = load(out / (out / "latest").read_text())'
    trial.script(top=TEAR_SAVE_20, options="", resume=resume, save=save)
    trial.run(ONE_PROCESS, 0, ["crash", None])
    assert trial.result["started_at"] == 15


@pytest.mark.long
def test_the_best_model_outlives_a_resumed_job_that_forgot_its_score(trial):
    save = """
        torch.save(state(), out / f"ckpt_{step}.pt")
        if (error := abs(step - 10)) < best:
            best = error
            torch.save({"error": error, "model": model.state_dict()}, out / "best.pt")
    """
    trial.script(setup='best = float("inf")', save=save, before=KILL_ON_18)
    trial.run(ONE_PROCESS, 0, ["crash", None])
    assert trial.result["started_at"] == 15
    assert 0 in [torch.load(path)["error"] for path in trial.dir.rglob("best*.pt")]


@pytest.mark.long
def test_a_save_on_sigterm_is_whole_without_the_samples_of_earlier_ones(trial):
    setup = """
        def save():
            (out / f"step_{step}").mkdir(exist_ok=True)
            torch.save(state(), out / f"step_{step}/state.pt")

        signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit(143)))
    """
    save = """
        save()
        if step > 5: torch.save(model(x).detach(), out / f"step_{step}/samples.pt")
    """
    update = f"optimizer.zero_grad(); loss.backward(); optimizer.step()\n{PAUSE_ON_18}"
    trial.script(**FOLDER_SAVES | dict(setup=setup, save=save, update=update))
    process = trial.start_and_pause()
    process.terminate()
    trial.finish(process, 143)
    trial.protect("out/step_18/state.pt")
    trial.run(ONE_PROCESS)
    assert trial.result["started_at"] == 18


SMALL_FILES = """
    if step == 12:
        (out / "features").mkdir()
        for index in range(3000):
            torch.save(x[0].clone(), out / f"features/clip_{index}.pt")
"""


@pytest.mark.long
def test_thousands_of_small_files_are_not_checkpoints(trial):
    trial.script(before=f"{SMALL_FILES}    {KILL_ON_18}")
    process = trial.start(ONE_PROCESS)
    process.wait(60)
    trial.finish(process, 0, ["crash", None])
    assert trial.result["started_at"] == 15
    assert len(list(trial.dir.glob("out/features/*"))) == 3000


@pytest.mark.long
def test_sigterm_is_heard_after_thousands_of_small_files(trial):
    trial.script(before=f"{SMALL_FILES}    if step == 13: pause()")
    process = trial.start_and_pause()
    process.terminate()
    process.wait(30)
    trial.finish(process, 143)


@pytest.mark.long
def test_held_checkpoints_leave_the_job_the_room_that_it_needs(trial):
    """At its last save the job itself has 5.1 MiB on a disk of 5.4."""
    mount = 'mount -t tmpfs -o size=5500k tmpfs disk && exec "$@"'
    own_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    (trial.dir / "disk").mkdir()
    if subprocess.run([*own_disk, "true"], cwd=trial.dir).returncode:
        pytest.skip("needs a mount namespace")
    trial.script(
        setup='out = Path("disk/out"); out.mkdir(exist_ok=True)',
        model='model = nn.Linear(8, 1); model.register_buffer("table", torch.ones(2**18))',
        before='(out / f"rollout_{step}.txt").write_text("x" * 102_400); time.sleep(0.05)',
        save="""
            torch.save(state(), out / f"ckpt_{step}.pt")
            (out / f"ckpt_{step - 5}.pt").unlink(missing_ok=True)
        """,
    )
    trial.run(ONE_PROCESS, 0, [None], launcher=[*own_disk, *MENDRUN])


@pytest.mark.long
@pytest.mark.cold
def test_the_standby_does_not_empty_a_log_that_is_opened_above_the_imports(trial):
    top = f"""
    import threading
    log = open("train.log", "w", buffering=1)
    {WAIT_FOR_STANDBY}"""
    before = """
        print(step, file=log)
        if step == 18:  # with a limit, since mendrun may decide against a standby
            waiter = threading.Thread(target=wait_for_standby, daemon=True)
            waiter.start()
            waiter.join(15)
    """
    trial.script(top=top, before=before)
    trial.run(ONE_PROCESS, 0, [None])
    assert (trial.dir / "train.log").read_text().split() == [str(n) for n in range(1, 31)]


@pytest.mark.long
def test_a_rerun_does_not_bring_back_a_checkpoint_that_the_user_deleted(trial):
    trial.script(before=PAUSE_ON_18)
    process = trial.start_and_pause()
    wait_for(lambda: len(trial.events("checkpoint")) == 3)
    process.terminate()
    trial.finish(process, 143)
    (trial.dir / "out/ckpt_15.pt").unlink()
    trial.run(ONE_PROCESS)
    assert trial.result["started_at"] == 10


def test_a_parameter_that_always_held_minus_infinity_does_not_spoil_a_checkpoint(trial):
    model = """
        model = nn.Linear(8, 3)
        model.gate = nn.Parameter(torch.tensor([0.0, 0.0, float("-inf")]))
    """
    forward = "loss = nn.functional.mse_loss(net(x) @ model.gate.softmax(0), y[:, 0])"
    trial.script(model=model, forward=forward, before=KILL_ON_18)
    summary = trial.run(ONE_PROCESS, 0, ["crash", None])
    assert (trial.result["started_at"], summary["attempts"][1]["resume"]) == (15, "full")
    assert summary["verified"]
