"""Reports an uncaught exception at once, with what the dying process still knows."""

from __future__ import annotations

from ..context import Probe
from ..frames import PROBE
from ..hooks import is_from_signal_handler
from ..protocol import Crashed, SentSignal

_MOST_TEXT = 60_000


class Crashes:
    """Sends Crashed before the interpreter prints the traceback."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        probe.on("uncaught", self._report)
        probe.on("signalling", self._report_signal)

    def _report_signal(self, pid: int, number: int) -> None:
        """A process that the script ends on purpose has not crashed."""
        if number and pid != self._probe.pid:
            self._probe.link.send(SentSignal(pid))

    def _report(self, error: BaseException) -> None:
        self._probe.crashed = True
        try:
            self._send(error, traceback_text(error))
        except Exception as late:  # as when SIGCHLD tells torch that a loader's worker was killed
            if not is_from_signal_handler(late):
                raise
            self._send(error, traceback_text(error) + traceback_text(late))

    def _send(self, error: BaseException, text: str) -> None:
        from .indices import inspect_traceback

        probe = self._probe
        probe.fire("crash")
        if isinstance(error, IndexError):
            probe.hooks.guard(inspect_traceback)(probe, error.__traceback__)
        probe.link.send(Crashed(text, probe.setup(error)))


def traceback_text(error: BaseException) -> str:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return _without_probe(text)[-_MOST_TEXT:]


def _without_probe(text: str) -> str:
    """Drop the probe's own frames: each is a `File` line and the indented lines under it."""
    kept, ours = [], False
    for line in text.splitlines(keepends=True):
        if not line.startswith("    "):
            ours = line.startswith(f'  File "{PROBE}')
        if not ours:
            kept.append(line)
    return "".join(kept)
