import pytest

from harness import TWO_RANKS

pytestmark = pytest.mark.trains

SOON = "--mend-set hang.timeout=4s"


@pytest.mark.long
@pytest.mark.cold
def test_the_rank_that_differs_is_named_first(trial):
    trial.script(
        top="def stuck():\n    while True: time.sleep(0.01)",
        before="if step == 18 and rank == 1 and once(): stuck()",
    )
    first = trial.run(f"{SOON} {TWO_RANKS} train.py", 0, ["hang", None])["attempts"][0]
    assert (
        first["rank"] == 1
        and "Rank 1" in first["evidence"][0]
        and "in stuck" in first["evidence"][0]
    )
    assert any("Rank 0" in line for line in first["evidence"])
    assert (first["last_step"], first["steps_lost"]) == (17, 0)


@pytest.mark.long
def test_a_stopped_process(trial):
    trial.script(before="if step == 18 and once(): os.kill(os.getpid(), signal.SIGSTOP)")
    summary = trial.run(f"exec {SOON} python train.py", 0, ["hang", None])
    assert "stopped" in summary["attempts"][0]["explanation"]


@pytest.mark.long
def test_a_rank_that_exits_0_while_the_other_waits(trial):
    trial.script(before="if step == 18 and rank == 1 and once(): sys.exit(0)")
    first = trial.run(f"{SOON} {TWO_RANKS} train.py", 0, ["hang", None])["attempts"][0]
    assert "Rank 1" in first["explanation"] and first["steps_lost"] == 0


@pytest.mark.long
def test_a_stale_build_lock_is_set_aside(trial):
    (trial.dir / "build").mkdir()
    (trial.dir / "build/lock").touch()
    trial.write("job.py", """
        from torch.utils.file_baton import FileBaton
        baton = FileBaton("build/lock")
        baton.release() if baton.try_acquire() else baton.wait()
    """)  # fmt: skip
    summary = trial.run(f"exec {SOON} python job.py", 0, ["hang", None])
    assert "build/lock" in summary["attempts"][0]["explanation"]
