"""Real NVML, compared with what CUDA tells torch."""

import importlib
import json
import os
import sys
from contextlib import closing

import pytest

from mendrun.hardware.gpus import find_gpus
from mendrun.hardware.health import HealthWatch

pytestmark = [pytest.mark.cold, pytest.mark.gpu]

BUS_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
LIST_GPUS = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
gpus = map(torch.cuda.get_device_properties, range(count))
print(json.dumps([[str(g.uuid), g.name, [g.major, g.minor], g.total_memory] for g in gpus]))
"""
FAIL_IN_A_KERNEL = """
import torch
torch.zeros(4, device="cuda")[torch.tensor([9], device="cuda")].sum().item()
"""


@pytest.fixture(autouse=True)
def _fake_nvml(is_stand_in, nvml_env, monkeypatch):
    if is_stand_in:
        monkeypatch.setenv("FAKE_NVML", nvml_env["FAKE_NVML"])
        monkeypatch.setitem(sys.modules, "pynvml", importlib.import_module("fake_nvml.pynvml"))


@pytest.fixture
def run_python(is_stand_in, nvml_env, trial):
    def run(code, variables=(), exit_code=0):
        trial.write("job.py", "import fake_cuda.listing\n" * is_stand_in + code)
        trial.run("job.py", exit_code, launcher=["python"], env=nvml_env | dict(variables))
        return trial.stdout

    return run


def test_gpus_match_cuda(run_python):
    hardware = find_gpus(os.environ | BUS_ORDER)
    assert hardware.known and hardware.gpus, hardware.problem
    listed = json.loads(run_python(LIST_GPUS, BUS_ORDER))
    for gpu, (uuid, name, capability, memory) in zip(hardware.gpus, listed, strict=True):
        assert (gpu.uuid[4:], gpu.name, list(gpu.capability)) == (uuid, name, capability)
        assert gpu.memory == pytest.approx(memory, rel=0.1)
    assert hardware.bf16 == all(gpu.capability >= (8, 0) for gpu in hardware.gpus)


@pytest.mark.parametrize("value", ["0,99", "0,0", "{uuid:.12}"])
def test_visible_devices_match_cuda(run_python, value):
    value = value.format(uuid=find_gpus(os.environ).gpus[0].uuid)
    variables = BUS_ORDER | {"CUDA_VISIBLE_DEVICES": value}
    uuids = [uuid for uuid, *_ in json.loads(run_python(LIST_GPUS, variables))]
    assert [gpu.uuid[4:] for gpu in find_gpus(os.environ | variables).gpus] == uuids


@pytest.mark.gpu_alone
def test_a_jobs_own_bug_does_not_condemn_the_gpu(trial, run_python):
    with closing(HealthWatch(find_gpus(os.environ))) as watch:
        before = watch.check()
        run_python(FAIL_IN_A_KERNEL, exit_code=1)
        after = watch.check()
    assert "device-side assert" in trial.stderr
    assert before.state == after.state == "healthy", (before.explanation, after.explanation)
