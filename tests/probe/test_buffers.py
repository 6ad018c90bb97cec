"""Copies of a model's buffers, which some jobs take on every step."""

import pytest

from mendrun.probe.training.buffers import BufferCopies, running_statistics

torch = pytest.importorskip("torch")


def test_each_dtype_is_copied_in_one_call_and_all_come_back(monkeypatch):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2))
    copies, calls, original = BufferCopies(running_statistics(model)), [], torch._foreach_copy_

    def copy(targets, sources):
        calls.append([each.dtype for each in sources])
        original(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", copy)
    copies.take()
    model(torch.randn(4, 2))
    copies.take()
    assert calls == [[torch.float32] * 4, [torch.int64] * 2]
    taken = [buffer.tolist() for buffer in model.buffers()]
    model(torch.randn(4, 2))
    copies.put_back()
    assert [buffer.tolist() for buffer in model.buffers()] == taken


def test_the_copies_follow_a_cast_of_the_model():
    model = torch.nn.BatchNorm1d(1).half()
    copies = BufferCopies(running_statistics(model))
    copies.take()
    model.double().running_mean.fill_(0.1)
    copies.take()
    copies.put_back()
    assert model.running_mean.item() == 0.1
