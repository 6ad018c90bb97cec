"""Loops that use CUDA's own features end as their undisturbed runs do."""

import pytest

from gpu.loops import NOT_REPEATABLE, ONE_GPU, REPLICATED, SHARDED, WHOLE_STEP_IN_A_GRAPH
from harness import ONE_PROCESS, TWO_RANKS
from rescues import starts
from snapshots.frameworks import framework_script
from snapshots.loops import OPTIONS, script, struck

pytestmark = [pytest.mark.cold, pytest.mark.gpu, pytest.mark.real_gpu, pytest.mark.trains]

OFTEN = "--mend-set rescue.every=200ms"
NEEDS = {"accelerate": "accelerate", "Fabric": "lightning", "ZeRO": "deepspeed"}


def case(name):
    libraries = [library for word, library in NEEDS.items() if name.startswith(word)]
    return pytest.param(name, marks=pytest.mark.needs(*libraries))


def results(trial):
    return [path.read_text() for path in sorted(trial.dir.glob("result-*.json"))]


@pytest.fixture
def run_both(trial):
    """Runs a script with faults, and beside it without mendrun. Returns the first's summary."""
    plain = trial.beside(trial.dir / "plain")
    plain.dir.mkdir()

    def run(source, faults, options="", ranks=1):
        for each in (trial, plain):
            each.write("train.py", source)
        job = f"{TWO_RANKS} train.py" if ranks == 2 else ONE_PROCESS
        process = plain.start(*((job, ["torchrun"]) if ranks == 2 else ("train.py", ["python"])))
        env = {"FAULTS": faults, "PAUSE": "0.05"}
        env |= {"SLOW_UNTIL_SNAPSHOT": "1"} if options == OFTEN else {}
        summary = trial.run(f"{OPTIONS} {options} {job}", env=env)
        plain.finish(process)
        assert struck(trial) == len(faults.split(",")) and len(results(plain)) == ranks
        return summary, results(trial) == results(plain)

    yield run
    plain.kill_survivors()


def check_exact(trial, summary, is_equal):
    assert is_equal, trial.stderr[-6000:]
    assert all(each["exact"] is not False for each in summary["attempts"]), trial.stderr[-6000:]
    assert summary["warnings"] == []
    assert summary["verified"]


@pytest.mark.parametrize("kind", [*map(case, ONE_GPU)])
def test_an_exception_a_signal_and_a_kill(trial, run_both, kind):
    summary, is_equal = run_both(script(ONE_GPU[kind]), "raise:8,term:15,kill:39", OFTEN)
    check_exact(trial, summary, is_equal)
    assert [each["steps_lost"] for each in summary["attempts"][:2]] == [0, 0], trial.stderr
    assert starts(summary)[2] > starts(summary)[1], trial.stderr


def test_a_loop_that_only_replays_a_graph(trial, run_both):
    _, is_equal = run_both(script(WHOLE_STEP_IN_A_GRAPH), "term:15,kill:39")
    assert is_equal, trial.stderr[-6000:]


def test_the_noise_of_atomic_additions_is_no_difference(trial, run_both):
    summary, _ = run_both(script(NOT_REPEATABLE), "raise:8,term:15")
    assert starts(summary) == [7, 15] and summary["warnings"] == [], trial.stderr
    assert [each["exact"] for each in summary["attempts"][1:]] == [True, True]


@pytest.mark.parametrize("kind", REPLICATED)
def test_a_dead_nccl_rank_costs_no_step(trial, run_both, kind):
    summary, is_equal = run_both(REPLICATED[kind], "kill:14:0,raise:25:1,term:33:0", ranks=2)
    check_exact(trial, summary, is_equal)
    assert starts(summary)[:2] == [13, 24] and starts(summary)[2] >= 32, trial.stderr


@pytest.mark.parametrize("kind", [*map(case, SHARDED)])
def test_a_dead_nccl_rank_s_shard_comes_from_a_timed_snapshot(trial, run_both, kind):
    summary, is_equal = run_both(SHARDED[kind], "kill:37:1", OFTEN, ranks=2)
    check_exact(trial, summary, is_equal)
    assert starts(summary)[0] > 0, trial.stderr


@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("trainer", marks=pytest.mark.needs("transformers", "accelerate")),
        pytest.param("lightning", marks=pytest.mark.needs("lightning")),
    ],
)
def test_a_framework_gets_back_what_it_forgets(trial, run_both, framework):
    source = framework_script(framework).replace("use_cpu=True", "bf16=True")
    source = source.replace("torch.randn(1)", "torch.randn(1).cuda()")
    source = source.replace('accelerator="cpu"', 'accelerator="cuda", precision="16-mixed"')
    summary, is_equal = run_both(source, "raise:14,term:26")
    check_exact(trial, summary, is_equal)
    assert starts(summary)[0] == 13, trial.stderr
