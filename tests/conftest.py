import os
import signal

import pytest

from forked.recording import ProbeTrial
from forked.trial import ForkedTrial, WarmProcesses
from harness import Trial
from mendrun.hardware.gpus import find_gpus


def pytest_configure():
    """Under nohup or `&` these are ignored, which mendrun would inherit and honour."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited


def pytest_collection_modifyitems(items):
    if not find_gpus(os.environ).gpus:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def trial(tmp_path):
    """Every test that runs a job also checks that nothing outlives it and no input is edited."""
    trial = Trial(tmp_path)
    try:
        yield trial
        trial.check_clean()
    finally:
        trial.kill_survivors()


@pytest.fixture(scope="session")
def warm_processes():
    warm = WarmProcesses()
    yield warm
    warm.close()


@pytest.fixture
def forked_trial(tmp_path, warm_processes):
    """A `trial` for `exec python SCRIPT.py`, in which no launch waits for imports."""
    trial = ForkedTrial(tmp_path, warm_processes)
    try:
        yield trial
        trial.check_clean()
    finally:
        trial.kill_survivors()


@pytest.fixture
def probe(forked_trial):
    """Runs a script with the real probe and no supervisor, and records what the probe sends."""
    return ProbeTrial(forked_trial)
