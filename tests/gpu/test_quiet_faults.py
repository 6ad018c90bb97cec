"""Faults that raise no error, on two NCCL ranks."""

import pytest

from gpu.loops import SHARE_ONE_GPU
from harness import TWO_RANKS

pytestmark = [pytest.mark.cold, pytest.mark.gpu, pytest.mark.real_gpu, pytest.mark.trains]

JOB = f"--mend-set standby=false {TWO_RANKS} train.py"
SOON = "--mend-set hang.timeout=20s"
MODEL = "model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)).cuda()"


@pytest.fixture
def ranks(trial):
    trial.env["BACKEND"] = "nccl"

    def write(before, top="", **parts):
        before = f"x, y = x.cuda(), y.cuda()\n{before}"
        trial.script(top=SHARE_ONE_GPU + top, model=MODEL, before=before, **parts)

    return write


def test_the_rank_that_hangs_is_named(trial, ranks):
    stuck = "def stuck():\n    while True: time.sleep(0.01)"
    ranks("if step == 18 and rank == 1 and once(): stuck()", top=stuck)
    first = trial.run(f"{SOON} {JOB}", 0, ["hang", None])["attempts"][0]
    assert first["rank"] == 1 and "in stuck" in first["evidence"][0], first
    assert trial.events("rescued")[0]["step"] == 17, trial.stderr


def test_collectives_that_do_not_match_are_named(trial, ranks):
    ranks("if step == 18 and rank == 1 and once(): dist.broadcast(torch.ones(10**6).cuda(), 0)")
    first = trial.run(f"{SOON} {JOB}", 0)["attempts"][0]
    assert "broadcast" in first["explanation"] and "all_reduce" in first["explanation"], first


def test_nccl_s_own_timeout_is_survived(trial, ranks):
    short = """
import datetime, functools, torch.distributed as dist
timeout = datetime.timedelta(seconds=15)
dist.init_process_group = functools.partial(dist.init_process_group, timeout=timeout)
"""
    ranks("if step == 18 and rank == 1 and once(): time.sleep(999)", top=short)
    summary = trial.run(JOB, 0)
    assert len(summary["attempts"]) == 2 and summary["attempts"][1]["exact"], trial.stderr
    assert trial.result["step"] == 30


def test_a_slow_rank_and_replicas_that_drift_are_reported(trial, ranks):
    slow = "time.sleep(0.3 * rank)\nif step == 5 and rank: model[2].bias.data += 1"
    ranks(slow, save="")
    warnings = trial.run(f"{JOB} --steps 90", 0, [None])["warnings"]
    assert any("Rank 1" in text and "is slow" in text for text in warnings), warnings
    assert any("first that differs is 2.bias" in text for text in warnings), warnings
