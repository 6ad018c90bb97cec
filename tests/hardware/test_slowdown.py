import os

import pytest

from mendrun.hardware import slowdown
from mendrun.hardware.gpus import find_gpus

OWN = os.getpid()


@pytest.mark.parametrize(
    ("gpu", "evidence"),
    [
        ({}, ()),
        ({"clock_events": 0x04}, ()),  # the power cap of any GPU at full load
        ({"clock_events": 0x48}, ("GPU 1 is throttled by heat",)),
        ({"processes": {OWN: 1, 7: 1}}, ("GPU 1 also runs pid 7, which is not the job's",)),
        ({"processes": {7: 1, 8: 1}}, ()),  # in a container, the job's own have other pids
    ],
)
def test_what_slows_a_gpu(machine, gpu, evidence):
    machine.describe({}, gpu)
    assert slowdown.gpu_slowdowns(find_gpus({}), {OWN}) == evidence


@pytest.mark.parametrize("failure", ["hang", "GpuIsLost"])
def test_a_driver_that_does_not_answer_gives_no_evidence(machine, failure, monkeypatch):
    monkeypatch.setattr(slowdown, "_TIMEOUT_SECONDS", 0.1)
    machine.describe({})
    hardware = find_gpus({})
    machine.describe({"fail": {"*": failure}})
    assert slowdown.gpu_slowdowns(hardware, {OWN}) == ()
