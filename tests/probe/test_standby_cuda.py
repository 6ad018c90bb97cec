"""What a standby's libraries may do with CUDA, shown with stand-ins for torch's private calls."""

import json
import os
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest

from mendrun.probe import protocol, standby
from mendrun.probe.context import Probe
from mendrun.probe.imports import Imports
from mendrun.probe.protocol import CannotPark, Orders, Park, Parked

torch = pytest.importorskip("torch")

# As bitsandbytes does, by way of torch's own `_lazy_init`.
ASKS = "import torch\nassert torch.cuda.current_device() == 0\n"
ALLOCATES = f"{ASKS}torch.contexts.add(1)\n"


class Process:
    """A new process's probe and CUDA, as far as they can be had in this one."""

    def __init__(self, patch, folder):
        self.sent, self.has_started = [], False
        self.probe = Probe(str(folder))
        self.probe.link.send = self.sent.append
        self.probe.link.receive = lambda timeout: Orders()
        private = {
            "_cuda_init": lambda: setattr(self, "has_started", True),
            "_cuda_getDevice": lambda: 0,
            "_cuda_getDeviceCount": lambda: 2,
            "_cuda_hasPrimaryContext": lambda index: index in torch.contexts,
            "_cuda_setDevice": lambda index: torch.contexts.add(index),
            "_cuda_changeCurrentAllocator": lambda allocator: None,
        }
        for name, function in private.items():
            patch.setattr(torch._C, name, function, raising=False)
        patch.setattr(torch, "contexts", set(), raising=False)
        unstarted = {
            "_cudart": object(),
            "_initialized": False,
            "_lazy_init": torch.cuda._lazy_init,
            "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(),
            "_queued_calls": [],
        }
        for name, value in unstarted.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(sys, "meta_path", [self.probe.hooks, *sys.meta_path])
        patch.setattr(os, "_exit", sys.exit)
        patch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


@pytest.fixture
def job(tmp_path):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "other.py").touch()

    def run(action):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            process = Process(patch, tmp_path)
            try:
                action(process.probe, patch)
            except SystemExit:
                assert isinstance(process.sent[-1], CannotPark)
            for name in ("quantised", "other"):
                sys.modules.pop(name, None)
        return process

    def restart(library, script="import quantised", in_standby=None, as_launcher=False):
        def work(probe, patch):
            imports = Imports(probe)
            exec(script, {"torch": torch, "os": os})
            probe.updates = 2
            imports.report()

        def park(probe, patch):
            patch.setenv(protocol.STANDBY, "1")
            standby.stand_by(probe, Orders() if as_launcher else Park(json.dumps(recipe)))
            import_module("quantised")

        (folder / "quantised.py").write_text(library)
        recipe = json.loads(run(work).sent[-1].recipe)
        (folder / "quantised.py").write_text(in_standby or library)
        process = run(park)
        return SimpleNamespace(last=process.sent[-1], has_started=process.has_started)

    return restart


@pytest.mark.parametrize(
    "script",
    [
        "import quantised",
        "torch.cuda.set_device(1); import quantised",
        "os.environ['CUDA_VISIBLE_DEVICES'] = '1'; import quantised",
        "import quantised; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; import other",
        "import quantised; os.fork() or os.execlp('true', 'true'); os.wait()",
    ],
)
def test_a_worker_parks_if_cuda_starts_as_it_did_in_the_running_job(job, script):
    assert job(ASKS, script).last == Parked()


@pytest.mark.parametrize("rest", ["", "import other\nraise ValueError"])
def test_a_worker_with_a_context_on_any_gpu_leaves_by_its_next_import(job, rest):
    assert "takes GPU memory" in job(ALLOCATES, in_standby=ALLOCATES + rest).last.reason


@pytest.mark.parametrize("call", ["torch._C._cuda_setDevice(0)", "torch.zeros(1, device='cuda')"])
def test_it_leaves_before_a_call_that_would_make_one(job, call):
    standby = job(ASKS, in_standby=f"import torch\n{call}\nraise ValueError")
    assert "takes GPU memory" in standby.last.reason


@pytest.mark.parametrize(
    "first",
    [
        "torch.cuda.init(); os.environ['CUDA_VISIBLE_DEVICES'] = '1'",
        "os.fork() or os.execlp('true', 'true'); os.wait()",
        "torch._C._cuda_changeCurrentAllocator(None)",
    ],
)
def test_cuda_does_not_start_ahead_of_what_the_script_does_first(job, first):
    standby = job(ASKS, f"{first}; import quantised")
    assert "starts CUDA" in standby.last.reason and not standby.has_started


def test_a_launcher_does_not_start_cuda_at_all(job):
    standby = job(ASKS, as_launcher=True)
    assert "starts CUDA" in standby.last.reason and not standby.has_started
