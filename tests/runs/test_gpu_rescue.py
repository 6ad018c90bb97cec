"""Rescues on the stand-in device, where Python runs ahead of a collective that may never end."""

import signal

import pytest

from gpu.loops import REPLICATED, STAND_IN
from harness import TWO_RANKS, wait_for
from rescues import COLD, SCRIPT, TORCHRUN, starts, struck, undisturbed
from snapshots.frameworks import framework_script
from snapshots.loops import OPTIONS, undisturbed_ranks

pytestmark = [pytest.mark.trains, pytest.mark.long]

KNOWN_ERROR = "time.sleep(1); fake_cuda.nccl.watchdog.error = 'COMM_ERROR'"
IN_BACKWARD = "calls == 13 and torch.cuda.synchronize(); loss.register_hook(lambda _: fault())"
NO_SYNC = """--options '{"logging_nan_inf_filter": false, "ddp_find_unused_parameters": false}'"""


@pytest.fixture(autouse=True)
def _job(trial):
    trial.copy(SCRIPT, "fake_cuda")


def run_two_ranks(trial, job, faults, attempts, env=()):
    """The stand-in computes as the CPU does, so the undisturbed run needs none."""
    command = f"exec {COLD} {TORCHRUN} {SCRIPT} {job.replace('{}', faults)} --device stand-in"
    summary = trial.run(command, 0, ["crash"] * (attempts - 1) + [None], env=env)
    assert struck(trial) == len(faults.split())
    plain = undisturbed(trial, f"{TORCHRUN} {SCRIPT} {job.replace('{}', '')}")
    assert trial.read("out/result.json") == plain
    return summary


def test_a_lightning_survivor_goes_back_past_its_queued_update_and_outlives_the_watchdog(trial):
    """Step 16 is the last of an epoch. The watchdog would end the slow save after a second."""
    faults = "kill:forward:5:1 slow:save:any:0 kill:forward:16:0"
    env = {"FAKE_NCCL_NETWORK": "250"}
    summary = run_two_ranks(trial, "lightning {} --optimizer adamw", faults, 3, env)
    assert starts(summary) == [4, 15]
    assert [attempt["exact"] for attempt in summary["attempts"][1:]] == [True, True]


def test_so_does_a_trainer_without_its_sync_but_not_once_nccl_has_aborted(trial):
    """The abort lets the update of step 13 run on one rank's gradients."""
    faults = "kill:forward:5:1 slow:forward:13:1 kill:forward:13:1 abort:callback:13:0"
    summary = run_two_ranks(trial, f"trainer {{}} --optimizer adamw {NO_SYNC}", faults, 3)
    assert starts(summary) == [4, 4] and summary["attempts"][1]["exact"]
    assert "NCCL has aborted" in trial.stderr


def test_an_optimizer_that_replaces_its_tensors_is_not_saved_from_behind_its_update(trial):
    summary = run_two_ranks(trial, "lightning {}", "kill:forward:5:1", 2)
    assert starts(summary) == [0] and "No rescue" in trial.stderr


@pytest.mark.parametrize("kind", REPLICATED)
def test_a_hand_written_loop_goes_back_past_its_queued_update(trial, kind):
    """Step 20 is the last of an epoch, and step 31 the first."""
    trial.write("train.py", STAND_IN + REPLICATED[kind])
    (trial.dir / "site-packages").symlink_to(".")
    wanted = undisturbed_ranks(trial)
    faults = {"FAULTS": "kill:14:0,kill:20:1,raise:25:1,kill:31:0"}
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env=faults)
    assert starts(summary) == [13, 19, 24, 30], trial.stderr
    assert all(each["exact"] is not False for each in summary["attempts"]), trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.parametrize("step", [14, 15])
def test_a_survivor_saves_after_its_all_reduce_has_raised(trial, step):
    """Rank 1 only drops its connections, as a lost node does, so that error is the first sign.

    On step 15 it comes behind a queued update. On step 14 the survivor's GPU is idle.
    """
    leave = """if "FAULTS" in os.environ and calls == 14 - RANK and not glob.glob(f"left-{RANK}"):
            open(f"left-{RANK}", "w").close()
            RANK and (torch.cuda.synchronize(), drop_connections(), time.sleep(60))
            time.sleep(1)
        loss.register_hook"""
    drop = """
import psutil, socket
def drop_connections():
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and each.raddr.port != int(os.environ["MASTER_PORT"]):
            socket.socket(fileno=os.dup(each.fd)).shutdown(socket.SHUT_RDWR)
"""
    source = REPLICATED["DDP with no sync, a schedule, and a meter on the GPU"]
    if step == 14:
        leave = leave.replace("14 - RANK", "13").replace("time.sleep(1)", KNOWN_ERROR)
    source = source.replace("loss.register_hook", leave)
    trial.write("train.py", STAND_IN + drop + source)
    (trial.dir / "site-packages").symlink_to(".")
    wanted = undisturbed_ranks(trial)
    env = {"FAULTS": "", "FAKE_NCCL_NETWORK": "15000"}
    trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env=env)
    assert "DistBackendError" in trial.stderr and "rank 0 saves step 13" in trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_survivor_writes_the_extra_state_from_behind_a_dead_all_reduce(trial, framework):
    """The batches are large enough that sampling one takes a kernel."""
    source = framework_script(framework).replace("= net()", "= net().cuda()")
    source = source.replace(
        "        fault()\n        return", f"        {IN_BACKWARD}\n        return"
    )
    source = source.replace("float(private.normal())}", "float(private.normal()), **wide()}")
    source = source.replace("def forward(self, x):", "def forward(self, x, image=None):")
    source = source.replace('open("saved", "w").close()', "self.saves = 1")  # as a config changes
    wide = "def wide(): return {'image': torch.ones(9000).cuda()}\n"
    trial.write("train.py", STAND_IN + wide + source)
    (trial.dir / "site-packages").symlink_to(".")
    wanted = undisturbed_ranks(trial)
    env = {"FAULTS": "kill:14:0", "PAUSE": "0.1"}
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env=env)
    assert starts(summary) == [13] and summary["attempts"][1]["exact"], trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


def test_lightning_s_extra_state_after_it_has_moved_the_model_to_the_host(trial):
    source = framework_script("lightning").replace("= net()", "= net().cuda()")
    trial.write("train.py", STAND_IN + source)
    (trial.dir / "site-packages").symlink_to(".")
    trial.run("train.py", launcher=["python"])
    wanted = trial.read("result-0.json")
    summary = trial.run(f"{OPTIONS} exec python train.py", env={"FAULTS": "raise:14"})
    assert starts(summary) == [13] and trial.read("result-0.json") == wanted, trial.stderr


def test_one_rank_under_torchrun_saves_the_list_of_states_that_trainer_expects(trial):
    import torch

    job = f"{SCRIPT} trainer raise:forward:6:0 --device stand-in"
    trial.run(f"{COLD} --standalone {job}", 93, ["user_error"])
    states = torch.load(trial.dir / "out/checkpoint-5/rng_state.pth", weights_only=False)
    assert isinstance(states["cuda"], list)


class TestOneProcess:
    def terminate_when_stuck(self, trial, faults):
        process = trial.start(f"exec python {SCRIPT} trainer {faults} --device stand-in")
        wait_for(lambda: struck(trial) or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        return trial.finish(process, 143)

    def test_a_sigterm_inside_a_sync_is_followed_by_a_rescue(self, trial):
        summary = self.terminate_when_stuck(trial, "stall:forward:6:0")
        assert "out/checkpoint-5" in summary["explanation"]
        waits = (trial.dir / "waits.log").read_text().splitlines()
        assert {int(line.split()[0]) for line in waits}.isdisjoint({4, 5})  # after the first looks
        command = f"exec python {SCRIPT} trainer stall:forward:6:0 --device stand-in"
        assert trial.run(command, 0, [None, None])["attempts"][1]["exact"]
        assert trial.read("out/result.json") == undisturbed(trial, f"python {SCRIPT} trainer ")

    def test_a_rescue_whose_copies_never_end_is_given_up(self, trial):
        self.terminate_when_stuck(trial, "stall:forward:6:0 copies:save:6:0")
        assert "its GPU no longer copies anything" in trial.stderr
        assert struck(trial) == 2 and not trial.has("out/checkpoint-5")

    def test_nothing_is_saved_after_a_cuda_error(self, trial):
        job = f"python {SCRIPT} trainer assert:forward:6:0 --device stand-in"
        assert trial.start(f"exec --mend-set restarts.max=0 {job}").wait(100) != 0
        assert "its GPU has failed" in trial.stderr and not trial.has("out/checkpoint-5")
