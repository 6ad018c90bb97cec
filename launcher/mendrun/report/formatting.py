"""Numbers, times and commands as a report writes them."""

import os
import shlex
import time
from collections.abc import Sequence

from mendrun.policy.units import duration_text


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def abbreviated(number: float) -> str:
    unit, size = ("M", 10**6) if number >= 10**6 else ("k", 1000)
    return f"{number / size:g}{unit}" if number >= size and number % 100 == 0 else f"{number:,.0f}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(0.0, seconds):.1f}s"
    return duration_text(round(seconds) if seconds < 3600 else round(seconds / 60) * 60)


def step_time(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:,.{int(seconds < 0.00995)}f} ms"


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))


def as_typed(command: Sequence[str]) -> str:
    """The mendrun command that launches this one."""
    if command and os.path.basename(command[0]) == "torchrun":
        return shlex.join(["mendrun", *command[1:]])
    if tuple(command[1:3]) == ("-m", "torch.distributed.run"):
        return shlex.join(["mendrun", *command[3:]])
    return shlex.join(["mendrun", "exec", *command])
