"""Putting back what a training's objects held on the host."""

import gc
import pickle
import random
import weakref
from collections import deque

import numpy
import pytest
import torch

from mendrun.probe.rescue.host_state import HostState


class Meter:
    def __init__(self):
        self.count = 0


class Callback:
    def __init__(self):
        self.meter, self.best = Meter(), torch.tensor(1.0)
        self.history, self.recent = {"loss": [1.0]}, deque([1])
        self.log, self.counts = list(range(1000)), numpy.zeros(2)
        self.generators = random.Random(0), numpy.random.default_rng(0), torch.Generator()

    def step(self):
        self.meter.count += 1
        self.best += 1
        self.counts += 1
        self.history["loss"].append(self.generators[0].random())
        self.history["more"] = self.generators[1].random()
        self.recent.append(torch.rand(1, generator=self.generators[2]).item())
        self.log.append(0)

    def values(self):
        numbers = self.meter.count, self.best.item(), self.counts.tolist()
        return numbers, self.history, self.recent, self.log


def test_a_callback_goes_on_from_where_it_was():
    callback, undisturbed = Callback(), Callback()
    state = HostState([], [callback])
    callback.step()
    state.restore()
    for each in (callback, undisturbed):
        each.step()
    assert callback.values() == undisturbed.values()


def test_an_optimizer_of_any_size_and_its_schedule_are_put_back():
    weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(1500)]
    optimizer = torch.optim.AdamW(weights, lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    sum(weights).backward()
    for _ in range(2):
        state = HostState([optimizer], [schedule])
        optimizer.step()
        schedule.step()
    state.restore()
    saved = optimizer.state_dict()
    assert {each["step"].item() for each in saved["state"].values()} == {1}
    assert (saved["param_groups"][0]["lr"], schedule.state_dict()["last_epoch"]) == (0.5, 1)


def test_a_large_tensor_is_not_kept_alive_and_a_save_that_needs_it_fails():
    meter = Meter()
    meter.outputs = [{"logits": torch.zeros(1000)}]
    logits, state = weakref.ref(meter.outputs[0]["logits"]), HostState([], [meter])
    meter.outputs = []
    gc.collect()
    assert logits() is None
    state.restore()
    with pytest.raises(RuntimeError, match="replaced"):
        pickle.dumps(meter.outputs)
