"""Answers the supervisor's question "what are you doing?" during a pause."""

from __future__ import annotations

import _thread
import faulthandler
import os
import sys
import time
from contextlib import suppress
from typing import Any

from .. import device, protocol
from .. import patch_table as table
from ..context import Probe
from ..frames import PROBE
from ..hooks import Call
from ..protocol import Stack
from ..ranks.collectives import FlightRecorder

MOST_FRAMES = 100
_TURN_SECONDS = 0.05
_MOST_TURNS = 100


class Stacks:
    """Describes the main thread, for the thread that answers DumpStack."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.main_thread = _thread.get_ident()
        self.forwards = 0
        self.watching_forward = False
        self.lock: str | None = None
        self.previous: list[str] | None = None
        self.recorder = FlightRecorder()
        probe.patcher.wrap(table.BUILD_LOCK, self.waiting_for_lock, self.got_lock)
        probe.patcher.wrap(table.LEAVE_GROUP, after=_let_gloo_finish)

    def waiting_for_lock(self, call: Call) -> None:
        self.lock = os.path.abspath(call.args[0].lock_file_path)

    def got_lock(self, *_: Any) -> None:
        self.lock = None

    def dump(self) -> Stack:
        stack = self.stack()
        if stack == self.previous:
            self.watch_one_forward()
        self.previous = stack
        facts = {"forwards": self.forwards}
        self.probe.events.activity.fire(facts)
        calls = self.recorder.settled()
        return Stack(tuple(stack), sum(facts.values()), self.lock, calls, self.waits(calls))

    def waits(self, calls: tuple[protocol.Collective, ...]) -> bool:
        """Tells whether this rank's GPU is held up by a collective.

        An NCCL collective returns at once, so the stack of a rank that waits ends elsewhere.
        """
        is_pending = any(call.is_pending and call.group.startswith("nccl") for call in calls)
        return is_pending and self.probe.gpu is not None and not device.is_idle([self.probe.gpu])

    def stack(self) -> list[str]:
        frame: Any = sys._current_frames().get(self.main_thread)
        frames: list[str] = []
        while frame is not None and len(frames) < MOST_FRAMES:
            code = frame.f_code
            if not code.co_filename.startswith(PROBE):
                frames.append(f"{code.co_filename}:{frame.f_lineno} in {code.co_name}")
            frame = frame.f_back
        return frames[::-1]

    def watch_one_forward(self) -> None:
        """Counts the next forward pass, since an evaluation that mostly waits looks stuck."""
        if not self.probe.hooks.has_imported("torch") or self.watching_forward:
            return

        def called(call: Call) -> None:
            self.forwards += 1
            self.watching_forward = False
            undo[0]()

        self.watching_forward = True
        undo = [lambda: None]
        undo[0] = self.probe.patcher.wrap(table.NEXT_FORWARD, before=called)


def register_stack_signal(folder: str) -> None:
    """Has faulthandler write the stack of a process that cannot answer."""
    dump = os.open(protocol.stack_file(folder, os.getpid()), os.O_WRONLY | os.O_CREAT)
    faulthandler.register(protocol.STACK_SIGNAL, dump, all_threads=False)


def flush_output() -> None:
    """Flushes a process that is about to be killed, since its last lines may explain why."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()


def _let_gloo_finish(*_: Any) -> None:
    """Gives the GIL up until no gloo thread is waiting for a core.

    Such a thread needs the GIL to drop its last tensors, and DDP's destructor joins it while
    holding the GIL. On a busy host that deadlocks, unless the thread is given a turn.
    """
    for _turn in range(_MOST_TURNS):
        time.sleep(_TURN_SECONDS)
        if not any(map(_is_runnable_gloo_thread, os.listdir("/proc/self/task"))):
            return


def _is_runnable_gloo_thread(thread: str) -> bool:
    with suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
        name, _, rest = stat.read().rpartition(b") ")
        return b"pt_gloo_runloop" in name and rest.startswith(b"R")
    return False
