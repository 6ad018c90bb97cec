"""Tells the supervisor whether the script can see a Ctrl-C, and whether a debugger will take it.

The question is a signal, because Python runs its handler when it would run that of SIGINT: in the
main thread, once that is back from compiled code. The script's SIGINT handler is left as it is.
"""

from __future__ import annotations

import _signal
import os
import sys
from contextlib import suppress
from typing import Any

from .. import protocol
from ..context import Probe
from ..frames import outwards


def answer_before_interrupts(probe: Probe) -> None:
    def answer(_: int, frame: Any) -> None:
        place = protocol.IN_DEBUGGER if _is_debugged(frame) else protocol.IN_SCRIPT
        with suppress(OSError):  # unlike open, mknod stays out of the ledger
            os.mknod(protocol.interrupt_file(probe.link.folder, os.getpid(), place))

    if _signal.getsignal(protocol.INTERRUPT_QUESTION) == _signal.SIG_DFL:
        _signal.signal(protocol.INTERRUPT_QUESTION, answer)


def _is_debugged(frame: Any) -> bool:
    """Tells whether pdb, or a debugger built on it, is at its prompt or has the SIGINT handler."""
    debugger = getattr(sys.modules.get("bdb"), "Bdb", None)
    if debugger is None:
        return False
    owners = [getattr(_signal.getsignal(_signal.SIGINT), "__self__", None)]
    prompts = (each for each in outwards(frame) if each.f_code.co_name == "interaction")
    owners += [each.f_locals.get("self") for each in prompts]
    return any(isinstance(owner, debugger) for owner in owners)
