"""NCCL's watchdog is given a longer wait, and the probe ends the process in its place."""

import signal

import pytest

from harness import wait_for
from mendrun.probe.protocol import Answering, DumpStack, Orders

pytestmark = pytest.mark.trains

VARIABLE = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
RESCUING = Orders(rescue_signals=(15,))
JOIN = f"""
import os, time, torch, fake_cuda, lightning
torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
print(fake_cuda.nccl.watchdog.given_wait, os.environ.get("{VARIABLE}"), flush=True)
"""
FAIL = """
__import__("_mendrun_probe.rescue.nccl", fromlist=["*"]).USUAL_SECONDS = 0.1
fake_cuda.nccl.watchdog.error = "COMM_ERROR"
open("failed", "w").close()
time.sleep(60)
"""


@pytest.fixture(autouse=True)
def _stand_in(trial):
    trial.copy("fake_cuda")


@pytest.mark.parametrize(
    ("orders", "env", "seen"),
    [
        pytest.param(RESCUING, {}, "120000 None", id="only while the group is made"),
        pytest.param(RESCUING, {VARIABLE: "5"}, "5 5", id="not if the user has set it"),
        pytest.param(Orders(), {}, "None None", id="not with rescues off"),
        pytest.param(
            RESCUING, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}, "None None", id="not if it goes on"
        ),
    ],
)
def test_the_wait_is_raised(probe, orders, env, seen):
    assert probe.run(JOIN, orders, env=env).stdout.strip() == seen


def test_with_no_rescue_under_way_the_process_ends_at_the_usual_time(probe):
    def ask_for_the_stack(message):
        if isinstance(message, Answering):
            return wait_for(lambda: probe.trial.has("failed")) and DumpStack()
        return None

    probe.run(JOIN + FAIL, RESCUING, ask_for_the_stack, status=-signal.SIGABRT)
