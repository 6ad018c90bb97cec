"""A change to an object that no snapshot holds is noticed, unless the object serves its process."""

import functools
import logging
import multiprocessing
import queue
import threading
import types

import networkx
import numpy as np
import pytest
import torch
from sortedcontainers import SortedList

from harness import ONE_PROCESS
from mendrun.probe.loops.snapshots.state.members import Members
from mendrun.probe.loops.snapshots.state.opaque import OpaqueObjects
from mendrun.probe.loops.snapshots.state.walk import Walk
from rescues import starts
from snapshots.loops import OPTIONS, struck
from snapshots.test_safety import run_and_compare, write


class Average:
    def __init__(self):
        self.value = torch.zeros(3)

    def update(self):
        self.value += 1


def is_noticed(make, change, **others):
    members = Members()
    job = types.ModuleType("job")
    vars(job).update(others, thing=make())

    def slots():
        return Walk(members, {}).of({"module job": job})

    opaque = OpaqueObjects(slots(), members)
    assert not opaque.changes(slots())
    change(job.thing)
    nodes = opaque.changes(slots())
    assert not opaque.not_restored(nodes, slots())
    job.thing = make()
    return opaque.not_restored(nodes, slots()) == [("module job", "thing")]


CHANGES = {
    "a queue": (queue.Queue, lambda each: each.put(torch.ones(2))),
    "a long queue": (queue.LifoQueue, lambda each: [each.put(n) for n in range(5000)]),
    "a shared number": (lambda: multiprocessing.Value("d"), lambda v: setattr(v, "value", 0.5)),
    "a shared array": (lambda: multiprocessing.Array("i", 3), lambda a: a.__setitem__(1, 2)),
    "a partial": (lambda: functools.partial(max, key=1), lambda f: f.keywords.update(key=2)),
    "a bound method": (lambda: Average().update, lambda update: update()),
    "a masked array": (lambda: np.ma.zeros(3), lambda array: array.__iadd__(1)),
    "a sorted list": (SortedList, lambda each: each.add(0.5)),
    "a graph": (networkx.Graph, lambda graph: graph.add_edge(1, 2, weight=0.5)),
}
HARMLESS = {
    "a logger": (lambda: logging.Logger("job"), lambda logger: logger.isEnabledFor(20)),
    "a cache": (lambda: functools.cache(abs), lambda cached: cached(-1.5)),
    "an event": (threading.Event, threading.Event.set),
    "a queue that is served": (queue.Queue, lambda each: (each.put(1), each.get())),
    "a profiler": (torch.profiler.profile, lambda each: setattr(each, "step_num", 3)),
    "one with a thread": (
        lambda: functools.partial(max, [], threading.Thread()),
        lambda function: function.args[0].append(1),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_lost_numbers_are_noticed(name):
    assert is_noticed(*CHANGES[name])


@pytest.mark.parametrize("name", HARMLESS)
def test_what_serves_the_process_is_left_alone(name):
    assert not is_noticed(*HARMLESS[name])


def test_what_the_snapshot_has_under_another_name_is_not_lost():
    average = Average()
    assert not is_noticed(lambda: average.update, lambda update: update(), average=average)


QUEUE = dict(
    before="sums.put(x.sum().item())",
    closing="model[0].bias.data += sum(sums.get() for _ in range(sums.qsize())) / 100",
)


@pytest.mark.trains
@pytest.mark.long
@pytest.mark.parametrize(("place", "fault"), [("setup", "raise:25"), ("opening", "term:25")])
def test_a_queue_that_only_the_epoch_s_end_reads_changes_no_result(trial, place, fault):
    write(trial, **QUEUE, **{place: "import queue; sums = queue.Queue()"})
    assert starts(run_and_compare(trial, fault))[-1] == 0
    assert "`sums` in __main__ had changed" in trial.stderr


@pytest.mark.trains
@pytest.mark.long
def test_a_long_job_goes_on_and_is_not_called_exact(trial):
    write(trial, **QUEUE, setup="import queue; sums = queue.Queue()")
    options = f"{OPTIONS} --mend-set restarts.max_lost_work=0.001s {ONE_PROCESS}"
    summary = trial.run(options, env={"FAULTS": "raise:25"})
    assert struck(trial) == 1 and starts(summary) == [24]
    assert "is not exact: `sums` in __main__ had changed" in trial.stderr


@pytest.mark.trains
def test_a_shared_epoch_and_a_partial_of_the_job_s_meters_cost_no_step(trial):
    write(
        trial,
        setup="import functools, multiprocessing; shared = multiprocessing.Value('i')",
        opening="shared.value = epoch; sums = []; note = functools.partial(list.append, sums)",
        before="x = x + shared.value; note(x.sum().item())",
        more="sums=sums",
    )
    assert starts(run_and_compare(trial, "raise:25")) == [24]
    assert "not exact" not in trial.stderr
