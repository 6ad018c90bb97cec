"""What the probe reports of real training, and how it follows its orders."""

import signal

import pytest

from harness import JOBS, script
from mendrun.probe.protocol import (
    Crashed,
    DumpStack,
    Exiting,
    FileEvent,
    FirstUpdate,
    Hello,
    Orders,
    Reply,
    Snapshot,
    Stack,
)

pytestmark = pytest.mark.trains
FRAMEWORKS = (JOBS / "framework_faults.py").read_text()


def saved(recording):
    return [event.path for event in recording.all(FileEvent) if event.action == "tensors"]


def test_a_plain_loop_reports_its_steps_and_saves(probe):
    seen = probe.run(script(), args="--steps 6", env={"FOLD": "2"})
    hello = seen.one(Hello)
    assert (hello.program, hello.args, hello.env["FOLD"]) == ("train.py", ("--steps", "6"), "2")
    assert [step.number for step in seen.steps] == [1, 2, 3, 4, 5, 6]
    assert saved(seen) == [str(probe.dir / "out/ckpt_5.pt")]
    assert {snapshot.step for snapshot in seen.all(Snapshot)} == {5}
    assert not any(event.background for event in seen.all(FileEvent))
    assert seen.all(Exiting)


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_framework_reports_its_steps_and_saves(probe, framework):
    seen = probe.run(FRAMEWORKS, args=f"{framework} --steps 4 --save_steps 3")
    assert [step.number for step in seen.steps] == [1, 2, 3, 4]
    assert 3 in {snapshot.step for snapshot in seen.all(Snapshot)}
    assert saved(seen)


def test_orders_change_the_arguments(probe):
    seen = probe.run(script(), Orders(args=("--steps", "2")), args="--steps 9")
    assert len(seen.steps) == 2


def test_a_process_that_waits_for_its_proof_shows_its_stack(probe):
    waiting = []

    def reply(message):
        if isinstance(message, FirstUpdate):
            waiting.append(message.id)
            return DumpStack()
        return Reply(waiting[0]) if isinstance(message, Stack) else None

    seen = probe.run(script(), Orders(prove=True), reply, args="--steps 2")
    assert any(frame.startswith(f"{probe.dir}/train.py:") for frame in seen.one(Stack).frames)


def test_an_exception_is_reported_and_a_kill_is_not(probe):
    seen = probe.run(script(before="if step == 2: raise KeyError('label')"), status=1)
    assert "KeyError: 'label'" in seen.one(Crashed).traceback
    assert "KeyError: 'label'" in seen.stderr
    seen = probe.run(script(before="if step == 2: die()"), status=-signal.SIGKILL)
    assert not seen.all(Crashed | Exiting)
