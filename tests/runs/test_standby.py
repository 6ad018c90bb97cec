"""A restart from the standby cannot be told from a cold one."""

import pytest

from harness import WAIT_FOR_STANDBY

pytestmark = [pytest.mark.cold, pytest.mark.trains]

ABOVE_THE_IMPORTS = """
    import random
    os.environ["GREETING"] = "set above the imports"
    sys.path.insert(0, "vendor/site-packages")
    import draws  # as rich does, which Lightning imports
    random.seed(1)
    import library, own
"""
# The rank dies once the standby has parked or been given up, or at once where there is none.
KILL_WHEN_READY = """
    if step == 18 and once():
        if "COLD" not in os.environ: wait_for_standby()
        exec(os.environ.get("MEANWHILE", ""))
        die()
"""
FACTS = """
    changing = ("MASTER_PORT", "MENDRUN_PROBE", "TORCHELASTIC_", "COLD", "PYTHONHASHSEED")
    result["env"] = {k: v for k, v in os.environ.items() if not k.startswith(changing)}
    result["random"] = [random.random(), torch.rand(1).item()]
    result["modules"] = [library.__file__, library.GREETING, own.VERSION, torch.__file__]
    result["path"] = [entry for entry in sys.path if "/tmp/tmp" not in entry]
    result["priority"] = [os.sched_getscheduler(0), Path("/proc/self/oom_score_adj").read_text()]
"""
# mknod, since a standby that opens a file for writing is given up for that.
STUCK_IN_THE_STANDBY = """
if os.path.exists("fault") and not os.path.exists("stuck"):
    os.mknod("stuck")
    __import__("time").sleep(3600)
"""


@pytest.fixture
def job(trial):
    (trial.dir / "vendor/site-packages").mkdir(parents=True)
    (trial.dir / "own.py").write_text("VERSION = 1\nopen('ran', 'a').write('x')")
    (trial.dir / "vendor/site-packages/draws.py").write_text("import random\nrandom.random()")
    library = trial.dir / "vendor/site-packages/library.py"
    library.write_text("import os\nGREETING = os.environ['GREETING']\nos.environ['MINE'] = '1'\n")
    trial.script(top=WAIT_FOR_STANDBY + ABOVE_THE_IMPORTS, before=KILL_WHEN_READY, end=FACTS)
    return "--standalone train.py"


@pytest.mark.long
def test_it_ends_as_a_cold_start_does(trial, job):
    trial.run(f"--mend-set standby=false {job}", 0, ["crash", None], env={"COLD": "1"})
    cold = trial.result
    assert not trial.events("standby_released")
    (trial.dir / "fault").unlink()
    trial.run(job, 0, ["crash", None])
    assert trial.events("standby_released") and trial.result == cold
    assert (trial.dir / "ran").read_text() == "xxxx", "the user's code ran ahead of its attempt"


@pytest.mark.long
def test_edited_code_launches_cold_and_says_why(trial, job):
    edit = "Path('own.py').write_text('VERSION = 22')"
    trial.run(job, 0, ["crash", None], env={"MEANWHILE": edit})
    assert trial.events("standby") and trial.result["modules"][2] == 22
    assert "own.py has changed" in trial.events("cold_start")[0]["text"]


@pytest.mark.long
def test_a_library_that_draws_random_numbers_after_a_seed_launches_cold(trial, job):
    with (trial.dir / "vendor/site-packages/library.py").open("a") as library:
        library.write("import random\nrandom.random()\n")
    trial.run(job, 0, ["crash", None])
    assert "random numbers" in trial.events("cold_start")[0]["text"]


@pytest.mark.long
def test_one_that_takes_longer_than_a_cold_start_is_given_up(trial, job):
    library = trial.dir / "vendor/site-packages/library.py"
    library.write_text(f"{library.read_text()}\n{STUCK_IN_THE_STANDBY}")
    wait = "while not Path('stuck').exists(): time.sleep(0.1)"
    trial.run(job, 0, ["crash", None], env={"COLD": "1", "MEANWHILE": wait})
    assert trial.events("standby_late") and not trial.events("standby_released")
    assert "it was not ready" in trial.events("cold_start")[0]["text"]
