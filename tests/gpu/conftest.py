"""Puts the GPU tests on a GPU or on the stand-in, and keeps a table of what they showed."""

import ctypes
import functools
import json
import platform
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from textwrap import dedent
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from fake_nvml.fake_machine import H100, FakeMachine

# In a process of its own, so that pytest holds no CUDA context.
ASK_CUDA = """
import json, torch
torch.ones(1, device="cuda").item()
nccl = ".".join(map(str, torch.cuda.nccl.version()))
print(json.dumps(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl}"))
"""
RECORDS = ("std*", "*.py", "out/*.txt", "run/*.json*", "run/attempt-*/**/*")
FILE_BYTES = 2**18
FOLDER = "folder"  # a property, since those reach the table from pytest's workers


@functools.cache
def ask_cuda():
    """Returns the GPU's description, or None and the reason."""
    try:
        ctypes.CDLL("libcuda.so.1")  # most machines are spared the import of torch
        done = subprocess.run([sys.executable, "-c", ASK_CUDA], capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        return None, str(error)
    if done.returncode:
        return None, done.stderr.decode(errors="replace")[-300:]
    return json.loads(done.stdout.splitlines()[-1]), None


@pytest.fixture(scope="session", autouse=True)
def is_stand_in(pytestconfig):
    """Whether the tests use the stand-in device. If not, they are skipped without a GPU."""
    if pytestconfig.getoption("stand_in"):
        return True
    gpu, problem = ask_cuda()
    if not gpu:
        pytest.skip(f"needs an NVIDIA GPU ({problem})")
    return False


@pytest.fixture
def trial(trial, is_stand_in, request, record_property):
    record_property(FOLDER, str(trial.dir))
    if is_stand_in:
        if request.node.get_closest_marker("real_gpu"):
            pytest.skip("needs a real GPU")
        trial.copy("fake_cuda")
    return trial


@pytest.fixture
def nvml_env(trial, is_stand_in):
    """The variables with which a process finds the fake NVML, if the tests use the stand-in."""
    if not is_stand_in:
        return {}
    machine = FakeMachine(trial.dir / "machine.json")
    machine.describe(H100)
    return machine.env


@pytest.fixture
def script(trial, is_stand_in):
    """Like `trial.script`, for a script that uses the device."""

    def write(top="", **parts):
        trial.script(top="import fake_cuda\n" * is_stand_in + dedent(top), **parts)

    return write


def pytest_configure(config):
    stem = config.getoption("gpu_results")
    if stem and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Results(stem, config.getoption("stand_in")))


def archive(folder, path):
    """Adds the end of each of a trial's records."""
    files = [file for pattern in RECORDS for file in folder.glob(pattern) if file.is_file()]
    with ZipFile(path, "a", ZIP_DEFLATED) as kept:
        for file in files:
            kept.writestr(str(file.relative_to(folder.parent)), file.read_bytes()[-FILE_BYTES:])


@dataclass
class Row:
    result: str = "not run"
    notes: list = field(default_factory=list)
    seconds: float = 0
    folder: str | None = None


class Results:
    """Writes the table after each test, so that a run that is cut off leaves it."""

    def __init__(self, stem, is_stand_in):
        self.stem = stem
        self.is_stand_in = is_stand_in
        self.rows = {}

    def pytest_collection_finish(self, session):
        self.rows = {item.nodeid: Row() for item in session.items}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self.rows = self.rows or {name: Row() for name in ids}

    def pytest_runtest_logreport(self, report):
        row = self.rows[report.nodeid]
        properties = dict(report.user_properties)
        row.folder = properties.pop(FOLDER, None)
        row.seconds += report.duration
        if report.skipped:
            row.result = "skipped"
            row.notes.append(report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed or report.when == "call":
            row.result = report.outcome
        elif report.when == "setup":
            row.result = "did not finish"
        if report.when == "teardown":
            row.notes += [f"{name}: {value}" for name, value in properties.items()]
        Path(f"{self.stem}.md").write_text(self.table(), encoding="utf-8")

    def pytest_sessionfinish(self, session):
        for row in self.rows.values():
            if row.folder and row.result in ("failed", "did not finish"):
                archive(Path(row.folder), f"{self.stem}.zip")
        has_run = any(row.result not in ("skipped", "not run") for row in self.rows.values())
        if session.exitstatus == pytest.ExitCode.OK and not has_run:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"\n{self.table()}")

    def table(self):
        device = "**the stand-in device, not a GPU**" if self.is_stand_in else ask_cuda()[0]
        versions = f"Python {platform.python_version()}, torch {version('torch')}"
        lines = [f"{versions}, {device or 'no GPU'}", ""]
        lines += ["| Claim | Result | Seconds |", "| --- | --- | --- |"]
        for name, row in self.rows.items():
            claim = name.partition("::test_")[2].replace("_", " ")
            result = "; ".join([row.result, *row.notes]).replace("|", "\\|")
            lines.append(f"| {claim} | {' '.join(result.split())} | {row.seconds:.0f} |")
        return "\n".join(lines) + "\n"
