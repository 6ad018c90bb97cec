"""Reports that a process joins its process group, and an exception with which it leaves it."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..frames import traceback_text
from ..hooks import Call
from ..protocol import JoinsGroup, LeavesGroup


class ProcessGroup:
    """Hooks `init_process_group` and `destroy_process_group`, either of which may never return."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        wrap = probe.patcher.wrap
        wrap(table.JOIN_GROUP, before=self._joining)
        wrap(table.LEAVE_GROUP, self._leaving, self._left)
        wrap(table.DESTROY_GROUP, before=self._ending_group)
        wrap(table.ABORT_GROUP, before=self._ending_group)

    def _joining(self, call: Call) -> None:
        given = call.get("world_size", -1)
        variable = os.environ.get("WORLD_SIZE", "")
        if isinstance(given, int) and given > 0:
            self._probe.link.send(JoinsGroup(given))
        elif variable.isdecimal():
            self._probe.link.send(JoinsGroup(int(variable)))

    def _ending_group(self, _: Call) -> None:
        self._probe.events.leaves_group.fire()

    def _leaving(self, _: Call) -> None:
        """Reports the exception with which the process leaves its group.

        In a `finally` block it can deadlock, and the exception is then never printed.
        """
        if isinstance(error := sys.exc_info()[1], (Exception, KeyboardInterrupt)):
            self._probe.link.send(LeavesGroup(traceback_text(error)))

    def _left(self, *_: Any) -> None:
        if isinstance(sys.exc_info()[1], (Exception, KeyboardInterrupt)):
            self._probe.link.send(LeavesGroup(None))
