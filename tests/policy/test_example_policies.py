"""The policies in configs/policies, on scripts that need no torch."""

from pathlib import Path

from fake_nvml.fake_machine import H100, V100, FakeMachine
from mendrun.policy.ladders import Facts, History, decide
from mendrun.policy.load import load_policy

EXAMPLES = Path(__file__).parents[2] / "configs/policies"
NUMERIC_ACTIONS = {"precision", "padding_side", "micro_batch", "loader_workers", "scale_lr"}

OUT_OF_MEMORY = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--grad_accum", type=int, default=1)
    if parser.parse_args().batch_size > 4:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""
FAILS_TWICE = """
    from pathlib import Path
    with open("starts", "a") as file:
        file.write(".")
    raise SystemExit(3 if len(Path("starts").read_text()) <= 2 else 0)
"""


def under(name):
    return f"exec --mend-policy {EXAMPLES / name}.yaml python train.py"


def test_cautious_stops_where_the_built_in_policy_changes_the_batch(trial):
    trial.write("train.py", OUT_OF_MEMORY)
    summary = trial.run(under("cautious"), code=93, causes=["gpu_oom"])
    assert "leaves the micro-batch alone" in summary["explanation"]
    trial.run("exec --mend-dir plain python train.py")
    assert "--batch_size 8 -> 4" in trial.stderr


def test_cautious_has_no_rung_that_changes_the_numbers():
    rules = load_policy([EXAMPLES / "cautious.yaml"]).rules.values()
    actions = {a for r in rules if r.enabled for rung in r.ladder for a in rung.model_fields_set}
    assert "restart" in actions
    assert actions.isdisjoint(NUMERIC_ACTIONS)


def test_unattended_outlasts_a_failure_that_comes_twice(trial):
    trial.write("train.py", FAILS_TWICE)
    trial.run(under("unattended"), causes=["unknown", "unknown", None])


def test_unattended_lowers_the_rate_of_a_diverging_job():
    policy = load_policy([EXAMPLES / "unattended.yaml"])
    for facts in (Facts(cause="diverged"), Facts(cause="nonfinite", details={"climbed"})):
        assert next(decide(policy, facts, History())).rung(policy).scale_lr == 0.5


def test_prefer_bf16_changes_the_first_launch_only_where_the_gpus_have_it(trial):
    trial.write("train.py", "import sys; print(*sys.argv[1:])")
    machine = FakeMachine(trial.dir / "nvml.json")
    for gpus, expected in (([H100, H100], "bf16"), ([H100, V100], "fp16")):
        machine.describe(*gpus)
        env = machine.env | {"MENDRUN_DIR": str(trial.dir / expected)}
        trial.run(f"{under('prefer-bf16')} --precision fp16", env=env)
        assert trial.stdout == f"--precision {expected}\n"
