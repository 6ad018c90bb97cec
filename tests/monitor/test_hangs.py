"""Hangs, and the long pauses that are not hangs."""

import pytest

from mendrun.monitor.actions import ForceStack, ProcessUsage, Send, ShowStacks
from mendrun.probe.protocol import DumpStack, Stack
from monitor.history import History

WAITING = Stack(("train.py:40 in main", "torch/distributed/c10d.py:9 in all_reduce"))
SLEEPING = Stack(("train.py:30 in load",))
LOCKED = Stack(("file_baton.py:5 in wait",), lock="/cache/lock")
CHILD = 999


def two_ranks(timeout="2m", **options):
    run = History(f"hang.timeout={timeout}", **options)
    for rank in (0, 1):
        run.train(run.begin(run.start(rank)), [1.0] * 3)
    return run


def pause(
    run, seconds, stack=lambda now: SLEEPING, process=None, child=None, usage=None, first_is=WAITING
):
    """Rank 0 waits in a collective, spinning. The functions say what rank 1 does at each time."""
    first, second = run.workers.all
    for _ in range(seconds):
        run.now, seen = run.now + 1, len(run.actions)
        processes = {
            first.os_pid: ProcessUsage(cpu_seconds=run.now),
            second.os_pid: process(run.now) if process else ProcessUsage(),
            CHILD: child(run.now) if child else ProcessUsage(),
        }
        run.tick(processes=processes, **(usage(run.now) if usage else {}))
        for action in run.actions[seen:]:
            is_asked = isinstance(action, Send) and isinstance(action.command, DumpStack)
            if is_asked and (answer := first_is if action.worker is first else stack(run.now)):
                run.say(action.worker, answer)


def test_a_hang_warns_first_and_then_names_the_rank_that_differs():
    run = two_ranks()
    pause(run, 110)
    (warning,) = run.of(ShowStacks)
    assert run.alarm is None and "counts as hung after 2m" in warning.text
    pause(run, 30)
    assert (run.alarm.cause, run.alarm.rank) == ("hang", 1)
    assert "train.py:30 in load" in run.alarm.explanation


PAUSES = {
    "evaluating": dict(stack=lambda now: SLEEPING._replace(work=int(now))),
    "compiling": dict(stack=lambda now: Stack((f"inductor.py:{now}",))),
    "building in a child": dict(child=lambda now: ProcessUsage(cpu_seconds=now)),
    "saving": dict(process=lambda now: ProcessUsage(bytes_written=int(now * 2**20))),
    "loading": dict(process=lambda now: ProcessUsage(bytes_read=int(now * 2**20))),
    "logging to a file": dict(process=lambda now: ProcessUsage(bytes_written=int(now * 100))),
    "printing": dict(usage=lambda now: {"last_output": now - now % 60}),
    "held up by its reader": dict(usage=lambda now: {"output_is_blocked": True}),
    "in a debugger": dict(stack=lambda now: Stack(("python3.11/bdb.py:90 in dispatch",))),
}


@pytest.mark.parametrize("kind", PAUSES)
def test_a_long_pause_with_a_sign_of_life_is_left_alone(kind):
    run = two_ranks()
    pause(run, 600, **PAUSES[kind])
    assert run.alarm is None


def test_an_idle_polling_loop_is_no_sign_of_life():
    run = two_ranks()
    pause(run, 160, stack=lambda now: Stack((f"train.py:{int(now) % 2} in poll",)))
    assert run.alarm.cause == "hang"


def test_each_step_starts_the_clock_again():
    run = two_ranks()
    for _ in range(4):
        pause(run, 100)
        run.train(run.workers.lead, [1.0])
    assert run.alarm is None and len(run.of(ShowStacks)) == 1


def test_time_for_which_mendrun_was_suspended_is_not_the_jobs_silence():
    run = two_ranks()
    pause(run, 60)
    run.now += 3600
    pause(run, 100)
    assert run.alarm is None


@pytest.mark.parametrize("observe", [False, True])
def test_a_stopped_rank_is_a_hang_long_before_the_timeout(observe):
    run = two_ranks("auto", observe=observe)
    pause(run, 60, stack=lambda now: None, process=lambda now: ProcessUsage(is_stopped=True))
    assert "rank 1 is stopped" in run.alarm.explanation
    assert [each.worker.rank for each in run.of(ForceStack)] == ([] if observe else [1])


def test_so_is_waiting_for_a_rank_that_has_left():
    run = two_ranks("auto")
    run.finish(run.workers.all[1])
    pause(run, 60)
    assert "Rank 1 has exited" in run.alarm.explanation


@pytest.mark.parametrize("waits_for_gpu", [True, False])
def test_also_in_a_sync_but_only_behind_an_unfinished_collective(waits_for_gpu):
    run = two_ranks("auto")
    run.finish(run.workers.all[1])
    pause(run, 60, first_is=Stack(("train.py:50 in log",), waits_for_gpu=waits_for_gpu))
    assert bool(run.alarm) == waits_for_gpu


def test_so_is_waiting_for_a_lock_but_only_a_stale_one():
    run = two_ranks("auto")
    pause(run, 120, stack=lambda now: LOCKED)
    assert run.alarm is None and run.monitor.hangs.awaited_locks == {LOCKED.lock}
    pause(run, 10, stack=lambda now: LOCKED, usage=lambda now: {"stale_locks": {LOCKED.lock}})
    assert run.alarm.details == {"stale_lock"} and run.monitor.hangs.stale_lock == LOCKED.lock
