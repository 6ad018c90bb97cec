"""Saves that fail without the script's knowing, and files that lie beside a checkpoint."""

import pytest

from harness import ONE_PROCESS

pytestmark = [pytest.mark.trains, pytest.mark.long]

SAVE_IN_MANY_WAYS = """
    import contextlib, pickle, resource, threading
    from safetensors.torch import save_file

    def dump():
        with open(out / "model.p", "wb") as file:
            pickle.dump(model, file)

    def in_a_child():
        if not os.fork():
            with contextlib.suppress(Exception):
                torch.save(model, out / "final")
            os._exit(0)
        os.wait()

    def in_a_thread():
        thread = threading.Thread(target=torch.save, args=(state(), out / "w.pt"), daemon=True)
        thread.start()
        thread.join()

    model.register_buffer("ballast", torch.ones(100_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["LIMIT"]), limits[1]))
    for save in (
        lambda: torch.save(state(), out / "best.pt"),
        lambda: save_file(model.state_dict(), out / "model.safetensors"),
        dump,
        in_a_child,
        in_a_thread,
    ):
        with contextlib.suppress(Exception):
            save()
    (out / "best.pt.lock").touch()
"""
NAMES = ["best.pt", "model.safetensors", "model.p", "final", "w.pt"]


def test_every_save_that_is_cut_short_is_named(trial):
    trial.script(save="", end=SAVE_IN_MANY_WAYS)
    summary = trial.run(ONE_PROCESS, causes=[None], env={"LIMIT": "100000"})
    words = " ".join(summary["warnings"]).replace(",", "").split()
    assert not summary["verified"] and {f"out/{name}" for name in NAMES} <= set(words)


def test_the_same_saves_are_verified_if_they_are_whole(trial):
    trial.script(save="", end=SAVE_IN_MANY_WAYS)
    summary = trial.run(ONE_PROCESS, causes=[None], env={"LIMIT": "10000000"})
    assert summary["verified"] and all(trial.has(f"out/{name}") for name in NAMES)


def test_a_script_that_searches_everywhere_resumes_with_the_ema_of_its_checkpoint(trial):
    trial.script(
        options="",
        resume="""
            ema = [p.detach().clone() for p in model.parameters()]
            if found := sorted(Path().rglob("ckpt_*.pt"), key=lambda path: int(path.stem[5:])):
                step, ema = load(found[-1]), torch.load(out / "ema.pt")
        """,
        update="""
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ema = [0.9 * old + 0.1 * new.detach() for old, new in zip(ema, model.parameters())]
        """,
        save="""
            torch.save(state(), out / f"ckpt_{step}.pt")
            if step == 20 and once(): die()
            torch.save(ema, out / "ema.pt")
        """,
        end="""
            result["ema"] = sum(p.double().sum().item() for p in ema)
            result["found"] = len(list(Path().rglob("*.pt")))
        """,
    )
    assert trial.run(ONE_PROCESS, causes=["crash", None])["verified"] and trial.has("fault")
    resumed = trial.result
    assert resumed["started_at"] == 15 and resumed["found"] == 7
    for path in list((trial.dir / "out").iterdir()):
        path.unlink()
    trial.run(ONE_PROCESS, causes=[None])
    assert trial.result == {**resumed, "started_at": 0}


def test_a_file_that_the_next_step_writes_does_not_make_a_save_look_cut_short(trial):
    """Only the first save has a best model beside it."""
    save = """
        torch.save(state(), out / f"ckpt_{step}.pt")
        if step == 5: torch.save(state(), out / "best.pt")
    """
    update = """
        optimizer.zero_grad()
        loss.backward()
        if step == 11: time.sleep(1), (out / "status.txt").write_text("updating")
        optimizer.step()
    """
    trial.script(save=save, update=update, before="if step == 12 and once(): die()")
    trial.run(ONE_PROCESS, causes=["crash", None])
    assert trial.result["started_at"] == 10 and not trial.events("set_aside"), trial.stderr
