import importlib.util
import signal

import pytest

from forked.recording import ProbeTrial
from forked.trial import ForkedTrial, WarmProcesses
from harness import Trial


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in", action="store_true", help="run the GPU tests on the stand-in device"
    )
    parser.addoption(
        "--gpu-results",
        metavar="STEM",
        help="write the GPU tests' table to STEM.md, and failed trials to STEM.zip",
    )


def pytest_configure():
    """Under nohup or `&` these are ignored, which mendrun would inherit and honour."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    needed = [name for marker in item.iter_markers("needs") for name in marker.args]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


@pytest.fixture(scope="session")
def warm_processes():
    warm = WarmProcesses()
    yield warm
    warm.close()


@pytest.fixture
def trial(request, tmp_path):
    """Every test that runs a job also checks that nothing outlives it and no input is edited.

    Its processes are forks of warm ones, unless the test is marked `cold`.
    """
    if request.node.get_closest_marker("cold"):
        trial = Trial(tmp_path)
    else:
        trial = ForkedTrial(tmp_path, request.getfixturevalue("warm_processes"))
    try:
        yield trial
        trial.check_clean()
    finally:
        trial.kill_survivors()


@pytest.fixture
def probe(trial):
    """Runs a script with the real probe and no supervisor, and records what the probe sends."""
    return ProbeTrial(trial)
