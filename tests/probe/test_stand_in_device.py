"""What the probe does about CUDA's ways, shown on the stand-in device."""

from textwrap import dedent

import pytest

from harness import wait_for
from mendrun.probe.protocol import AskOffer, GotSignal, Offered, Orders, Rescuable, StepTime

HEAD = """
    import os, sys, threading, time
    import torch, fake_cuda
    from torch import nn
    def probe_module(name):
        return __import__(f"_mendrun_probe.{name}", fromlist=["*"])
"""
LIGHTNING = """
    import lightning
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).cuda()
        def training_step(self, batch, index):
            return self.layers(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    def fit(module, steps=4, **options):
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        batches = torch.utils.data.DataLoader(torch.ones(steps, 2))
        lightning.Trainer(max_epochs=1, **quiet, **options).fit(module, batches)
"""
RESCUING = Orders(rescue_signals=(15,))


@pytest.fixture
def run(probe):
    probe.trial.copy("fake_cuda")
    return lambda *parts, **options: probe.run("".join(map(dedent, (HEAD, *parts))), **options)


def test_a_save_from_behind_a_stuck_stream_launches_no_kernel(run):
    recording = run("""
        weights = torch.arange(24.0).view(4, 6).cuda()
        target = torch.zeros(6, 4).cuda().t()
        copies = probe_module("rescue.host_copies").HostCopies([weights.device])
        fake_cuda.fail("stall")
        def save():
            with copies.only_copies(print):
                halves = [half.contiguous() for half in weights.chunk(2, dim=1)]  # as for MoE
                print(torch.cat(halves).half()[4].tolist(), weights.t()[1].sum().item())
                target.add_(weights)
                print(target[3, :2].tolist())
                storage = torch.UntypedStorage(96).copy_(weights.untyped_storage())
                print(torch.empty(0).set_(storage)[-1].item())
        thread = threading.Thread(target=save, daemon=True)
        thread.start()
        thread.join(30)
    """)
    assert recording.stdout.splitlines() == ["[3.0, 4.0, 5.0] 40.0", "[18.0, 19.0]", "23.0"]


def test_an_update_inside_backward_is_seen_from_autograds_thread(run, probe):
    script = """
        class Layerwise(Module):
            def on_before_backward(self, loss):
                if self.global_step == 2:
                    first = torch.optim.SGD(self.layers[0].parameters(), lr=0.1)
                    thread = threading.Thread(target=first.step)
                    thread.start()
                    thread.join()
                    sys.modules["_mendrun_probe.rescue.step_boundary"]._UPDATE_SECONDS = 0.1
                    while not os.path.exists("offered"):
                        open("waiting", "w"), time.sleep(0.02)
                    os._exit(0)
        fit(Layerwise())
    """

    def reply(message):
        if isinstance(message, Offered):
            (probe.dir / "offered").touch()
        if getattr(message, "number", None) == 2 and hasattr(message, "skipped"):
            wait_for((probe.dir / "waiting").exists)
            return AskOffer(1, at_once=True)
        return None

    recording = run(LIGHTNING, script, orders=RESCUING, reply=reply)
    assert recording.all(Offered)[0].problem == "it was in the middle of an update"


def test_signals_are_put_off_where_proc_does_not_list_the_caught_ones(run, probe):
    """As under gVisor. The handler of faulthandler is one that Python does not know of."""
    script = """
        import builtins, faulthandler, io, signal
        real = builtins.open
        builtins.open = lambda name, *a, **k: (
            io.BytesIO(b"Name: python") if name == "/proc/self/status" else real(name, *a, **k)
        )
        faulthandler.register(signal.SIGUSR2)
        class Signalled(Module):
            def on_train_batch_start(self, *_):
                os.kill(os.getpid(), signal.SIGUSR2)
                os.kill(os.getpid(), signal.SIGUSR1)
                os._exit(0)
        fit(Signalled())
    """
    recording = run(LIGHTNING, script, orders=Orders(rescue_signals=(10, 12)))
    assert recording.all(Rescuable) and recording.all(GotSignal) == [GotSignal(10)]


def test_a_forked_worker_may_collect_the_events_of_a_finished_training(run):
    script = """
        import gc
        gc.disable()
        fit(Module())
        fit(Module())
        if not (child := os.fork()):
            gc.collect()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run(LIGHTNING, script, orders=RESCUING).stdout.split()[-1] == "0"


def test_the_wait_in_a_collective_is_not_counted_as_compute(run):
    recording = run("""
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(store=store, rank=0, world_size=1)
        communicate = fake_cuda.nccl._communicate
        fake_cuda.nccl._communicate = lambda *args: time.sleep(0.15) or communicate(*args)
        model = nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            model(torch.ones(2)).sum().backward()
            torch.distributed.all_reduce(model.weight.grad)
            optimizer.step()
            torch.cuda.synchronize()
    """)
    times = recording.all(StepTime)
    assert times and all(each.waiting >= 0.1 for each in times)
