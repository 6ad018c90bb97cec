"""The order and patience of the GPU readback, with a stand-in for the CUDA stream."""

import pytest
import torch

from mendrun.probe import cuda_pool, device


class Stream:
    """It is its own event too."""

    def __init__(self):
        self.done = self.waited = False

    def record(self, _):
        pass

    def query(self):
        return self.done

    def synchronize(self):
        self.done = self.waited = True


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "Event", lambda _: stream)
    monkeypatch.setattr(cuda_pool, "_pinned", lambda size: torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(device, "BATCH_SECONDS", 0)
    return stream


def test_numbers_arrive_in_order_once_copied_and_never_by_waiting(stream):
    got = []
    reader = device.Readback(lambda label, numbers: got.append((label, numbers)))
    half, single = torch.tensor(0.5, dtype=torch.bfloat16), torch.tensor(1024.0)
    reader.put(1, [0.0, single, half], on_gpu=True)
    reader.put(2, [1.0, 2.0], on_gpu=False)
    assert got == []
    stream.done = True
    reader.put(3, [half], on_gpu=True)
    assert got == [(1, [0.0, 1024.0, 0.5]), (2, [1.0, 2.0])] and not stream.waited


def test_a_flush_waits_for_all_of_them(stream):
    got = []
    reader = device.Readback(lambda label, numbers: got.append(label))
    reader.put(1, [torch.tensor(1.0)], on_gpu=True)
    reader.put(2, [2.0], on_gpu=False)
    reader.flush()
    assert got == [1, 2]


def test_a_number_that_is_changed_in_place_keeps_the_value_that_it_had(stream, monkeypatch):
    monkeypatch.setattr(device, "BATCH_SECONDS", 3600)
    got, scale = [], torch.tensor(8.0)
    reader = device.Readback(lambda label, numbers: got.extend(numbers))
    for step in range(3):
        reader.put(step, [scale], on_gpu=True)
        scale /= 2
    reader.flush()
    assert got == [8.0, 4.0, 2.0]


@pytest.mark.parametrize("gpu", ["idle", "stuck", "broken"])
def test_a_crash_takes_what_the_gpu_gives_and_never_waits_for_it(stream, gpu):
    def broken():
        raise RuntimeError("CUDA error: device-side assert triggered")

    got = []
    reader = device.Readback(lambda label, numbers: got.append(label))
    reader.put(1, [torch.tensor(1.0)], on_gpu=True)
    stream.query = broken if gpu == "broken" else lambda: gpu == "idle"
    reader.salvage()
    assert got == ([1] if gpu == "idle" else []) and not stream.waited
