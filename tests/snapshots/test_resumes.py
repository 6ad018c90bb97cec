"""Loops with no code to resume end as their undisturbed runs do."""

from textwrap import dedent

import pytest

from harness import ONE_PROCESS, TWO_RANKS, WAIT_FOR_STANDBY
from rescues import starts
from snapshots.loops import ALONE, ON_RANKS, OPTIONS, script, steps_run, struck, undisturbed_ranks

pytestmark = pytest.mark.trains


@pytest.mark.parametrize("kind", ALONE)
def test_exceptions_and_a_signal_cost_no_step(trial, kind):
    trial.write("train.py", script(ALONE[kind]))
    faults = {"FAULTS": "raise:14,term:24,raise:31"}
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env=faults)
    assert struck(trial) == 3
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")
    assert steps_run(trial) <= 43, trial.stderr
    assert all(each["exact"] is not False for each in summary["attempts"])
    assert summary["warnings"] == [] and summary["verified"]


def test_a_survivor_writes_a_dead_rank_s_part_with_its_own_variables(trial):
    trial.write("train.py", script(ON_RANKS["ddp"]))
    wanted = undisturbed_ranks(trial)
    faults = {"FAULTS": "kill:14:0,kill:21:1,raise:35:1"}
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env=faults)
    assert starts(summary) == [13, 20, 34]
    assert [each["exact"] for each in summary["attempts"][1:]] == [True] * 3
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.long
@pytest.mark.parametrize(
    "engine",
    [
        pytest.param(each, marks=pytest.mark.needs("deepspeed")) if each[-1].isdigit() else each
        for each in ON_RANKS
        if each != "ddp"
    ],
)
def test_a_dead_rank_s_shard_comes_from_a_timed_snapshot(trial, engine):
    trial.write("train.py", script(ON_RANKS[engine]))
    wanted = undisturbed_ranks(trial)
    faults = {"FAULTS": "kill:35:1", "SLOW_UNTIL_SNAPSHOT": "1"}
    summary = trial.run(f"{OPTIONS} --mend-set rescue.every=200ms {TWO_RANKS} train.py", env=faults)
    # No step was recorded after a snapshot of step 34, so no replay can prove that one.
    start = starts(summary)[0]
    assert start > 0 and summary["attempts"][1]["exact"] is (True if start < 34 else None)
    assert summary["warnings"] == [] and summary["verified"]
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.long
@pytest.mark.parametrize("engine", ["flat fsdp", "flat fsdp with its own parameters"])
def test_an_exception_on_all_of_fsdp_s_ranks(trial, engine):
    trial.write("train.py", script(ON_RANKS[engine]))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": "raise:15:0,raise:15:1"})
    assert starts(summary) == [14] and summary["warnings"] == [], trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.long
def test_a_signal_is_put_off_for_a_compiled_library_s_handler_too(trial):
    """LLVM and libfabric install theirs as MPI starts. This one exits with the signal's number."""
    handler = "import ctypes; libc = ctypes.CDLL(None); libc.signal(15, libc._exit)\n"
    trial.write("train.py", handler + script(ALONE["a GAN with spectral norm"]))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "term:24"})
    assert starts(summary) == [24] and "exited with 15" in trial.stderr, trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


def test_an_optimizer_s_state_that_a_loss_scaler_puts_off(trial):
    loop = ALONE["a while loop at module level, with a prefetched batch and accumulation"]
    trial.write("train.py", script(loop.replace("4, growth_interval=5", "2.0**127")))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:14"})
    assert starts(summary) == [13], trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.long
def test_a_model_s_module_that_torch_compile_adds_globals_to(trial):
    trial.write("models.py", """
        import torch
        SCALE = 2
        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * SCALE
    """)  # fmt: skip
    loop = """
        import atexit, models
        atexit.register(lambda: open("bye.txt", "w").close())
        model = torch.compile(models.Net(4, 1), backend="eager")
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for step in range(30):
            error(model, ROWS[step : step + 4]).backward()
            fault()
            optimizer.step(), optimizer.zero_grad()
        finish(model)
    """
    trial.write("train.py", script(loop))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:14"})
    assert starts(summary) == [13] and summary["attempts"][1]["exact"], trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.long
@pytest.mark.cold
def test_a_loop_in_an_installed_package_is_resumed_by_the_standby(trial):
    body = """
    def train(pause):
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for epoch in range(4):
            for x in DataLoader(ROWS, 4, shuffle=True):
                error(model, x).backward()
                calls == 24 and pause()
                fault()
                optimizer.step()
                optimizer.zero_grad()
        finish(model)
    """
    (trial.dir / "site-packages").mkdir()
    seeds_late = script(body).replace("torch.manual_seed(0), random.seed(0), np.random.seed(0)", "")
    trial.write(
        "site-packages/tool.py", seeds_late.replace("torch.randn(40, 4)", "torch.eye(40, 4)")
    )
    main = """
    import tool, torch
    torch.manual_seed(0)
    tool.train(wait_for_standby if "FAULTS" in os.environ else int)
    """
    trial.write(
        "train.py", "import os, time\nfrom pathlib import Path" + dedent(WAIT_FOR_STANDBY + main)
    )
    env = {"PYTHONPATH": str(trial.dir / "site-packages")}
    trial.run("train.py", launcher=["python"], env=env)
    undisturbed = trial.read("result-0.json")
    command = f"{OPTIONS} --mend-set standby=true --standalone train.py"
    summary = trial.run(command, env={**env, "FAULTS": "raise:25"})
    assert starts(summary) == [24] and summary["attempts"][1]["exact"], trial.stderr
    assert trial.events("standby_released") and trial.read("result-0.json") == undisturbed


_OWN_STATE = """
    dist.init_process_group("gloo")
    model = net({norm})
    ddp = nn.parallel.DistributedDataParallel(model, broadcast_buffers={broadcasts})
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    seen = np.zeros(400_000)
    for epoch in range(2):
        for index, x in enumerate(ROWS[RANK::2].split(4)):
            loss = error(ddp, x)
            fault()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            seen[1 + 2 * index] += {noted}
    finish(model, seen=seen.sum())
    leave_group()
"""


@pytest.mark.long
def test_a_snapshot_without_rank_0_s_statistics_is_passed_over_and_rescues_go_on(trial):
    loop = _OWN_STATE.format(norm="nn.BatchNorm1d(8)", broadcasts=True, noted="1")
    forward, fault = "loss = error(ddp, x)", "fault()"
    loop = loop.replace(forward, f"{fault}; {forward}").replace(f" {fault}\n", " pass\n")
    trial.write("train.py", script(loop))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": "kill:4:0,kill:8:1"})
    assert starts(summary) == [0, 7] and "lacks rank 0's BatchNorm" in trial.stderr
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.parametrize(
    ("norm", "broadcasts", "noted", "start"),
    [
        ("nn.BatchNorm1d(8)", True, "1", 7),
        ("nn.BatchNorm1d(8)", False, "1", 0),
        ("", True, "loss.item()", 0),
        ("", True, "epoch * RANK + 1", 0),
    ],
    ids=["all is shared", "own statistics", "own array", "an array that differs only later"],
)
@pytest.mark.long
def test_a_survivor_s_large_tensor_stands_only_for_an_equal_one(
    trial, norm, broadcasts, noted, start
):
    trial.write(
        "train.py", script(_OWN_STATE.format(norm=norm, broadcasts=broadcasts, noted=noted))
    )
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": "kill:8:1"})
    assert starts(summary) == [start]
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


_COMPRESSED = """
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    dist.init_process_group("gloo")
    model = net(nn.Linear(8, 8))
    ddp = nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=3), power.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    best = {}
    for epoch in range(4):
        for x in ROWS[RANK::2].split(4):
            loss = error(ddp, x)
            fault()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        best = best or copy.deepcopy(model.state_dict())
    finish(model, best.values())
    leave_group()
"""


@pytest.mark.parametrize(("faults", "start"), [("term:8:0", 8), ("kill:8:1", 7)])
@pytest.mark.long
def test_a_communication_hook_keeps_its_state(trial, faults, start):
    trial.write("train.py", script(_COMPRESSED))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": faults})
    assert struck(trial) == 1 and starts(summary) == [start]
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.parametrize("by_runpy", [False, True])
@pytest.mark.long
def test_an_installed_script_is_resumed_however_it_is_run(trial, by_runpy):
    """torchtune runs its recipes in both ways."""
    recipe = "site-packages/recipe.py"
    (trial.dir / "site-packages").mkdir()
    trial.write(recipe, script(ALONE["epochs, a shuffled loader, meters and the best model"]))
    trial.write("tune.py", f"import runpy\nrunpy.run_path({recipe!r}, run_name='__main__')\n")
    command = ONE_PROCESS.replace("train.py", "tune.py" if by_runpy else recipe)
    trial.run(f"{OPTIONS} {command}")
    wanted = trial.read("result-0.json")
    summary = trial.run(f"{OPTIONS} {command}", env={"FAULTS": "raise:25"})
    assert starts(summary) == [24]
    assert trial.read("result-0.json") == wanted
