"""Compares the ranks' stacks during a hang."""

import re
from collections import defaultdict
from collections.abc import Mapping

from mendrun.monitor.workers import Worker
from mendrun.probe.protocol import Stack

COLLECTIVE = re.compile(r"torch/(distributed|autograd|nn/parallel)/|deepspeed/comm/")
SHOWN_FRAMES = 12


def is_waiting(stack: Stack) -> bool:
    """In a collective, in a backward pass, which holds DDP's, or behind one on its GPU."""
    return stack.waits_for_gpu or any(COLLECTIVE.search(frame) for frame in stack.frames[-1:])


def describe_stacks(stacks: Mapping[Worker, Stack]) -> tuple[int | None, list[str]]:
    """The rank that differs, and lines that show each distinct stack with that rank's first."""
    groups: dict[Stack, list[Worker]] = defaultdict(list)
    for worker, answer in stacks.items():
        groups[Stack(answer.frames, waits_for_gpu=answer.waits_for_gpu)].append(worker)
    ordered = sorted(groups.items(), key=lambda g: (len(g[1]), is_waiting(g[0]), g[1][0].step))
    # Of two ranks that both wait in a collective, nothing says which is the wrong one.
    standings = [(len(workers), is_waiting(stack)) for stack, workers in ordered]
    lines, has_odd_one = [], len(groups) > 1 and standings[0] != standings[1]
    for (stack, *_), workers in ordered:
        who = ", ".join(worker.label for worker in workers).capitalize()
        if not stack:
            why = "it is stopped, or holds the GIL" if workers[0].can_answer else "it has no torch"
            lines.append(f"{who} shows no stack: {why}.")
            continue
        differs = " differs from the others, and" if has_odd_one and not lines else ""
        lines.append(f"{who}{differs} {'is' if len(workers) == 1 else 'are'} at {stack[-1]}.")
        lines += [f"    called from {frame}" for frame in stack[-2 : -SHOWN_FRAMES - 1 : -1]]
    return (ordered[0][1][0].rank if len(groups) > 1 else None), lines
