"""Runs a script with the real probe, and records what the probe sends in the supervisor's place."""

import select
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from mendrun.probe import protocol
from mendrun.probe.protocol import (
    Answering,
    CapabilityOff,
    Gone,
    Hello,
    HookFailed,
    Orders,
    Reply,
    Step,
)
from mendrun.process.channel import Channel

_PATIENCE = 180
_TICK = 0.02


@dataclass
class Recording:
    """What one script's probe sent, and how the script ended."""

    messages: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    ledger: list = field(default_factory=list)
    status: int | None = None  # negative for a signal
    stdout: str = ""
    stderr: str = ""

    def all(self, kind):
        """The messages and ledger entries of one class."""
        return [each for each in (*self.messages, *self.ledger) if isinstance(each, kind)]

    def one(self, kind):
        (found,) = self.all(kind)
        return found


class ProbeTrial:
    """Runs scripts one after another in one folder, `dir`, so one can resume from another."""

    def __init__(self, trial):
        self.trial = trial
        self.dir = trial.dir

    def run(self, script, orders=None, reply=None, env=(), args="", status=0):
        """Runs the text as train.py, and checks its `status` unless that is None.

        `reply(message)` sees each message and step. It returns a command or a list of them, or
        None for the usual answer: `orders` to a Hello, and a Reply to a message with an `id`.
        """
        self.trial.write("train.py", script)
        link = _RecordingLink(orders or Orders(), reply or (lambda message: None))
        try:
            variables = {**dict(env), **link.channel.variables(self.trial.env | dict(env))}
            recording = link.follow(self.trial.start(f"train.py {args}", ["python"], variables))
        finally:
            link.close()
        recording.stdout = self.trial.stdout
        recording.stderr = self.trial.stderr
        assert status in (None, recording.status), recording.stderr[-6000:]
        assert recording.all(HookFailed | CapabilityOff) == []
        return recording


class _RecordingLink:
    """The supervisor's end of one launch."""

    def __init__(self, orders, reply):
        self.channel = Channel()
        self._ledger = Path(orders.ledger or f"{self.channel.folder}/ledger")
        self._ledger.touch()
        self._orders = orders._replace(ledger=str(self._ledger))
        self._reply = reply
        self._recording = Recording()
        self._main = {}  # each process's connections, by its pid
        self._answering = {}

    def follow(self, process):
        deadline = time.monotonic() + _PATIENCE
        while process.poll() is None:
            assert time.monotonic() < deadline, f"still running after {_PATIENCE} s"
            select.select([self.channel], [], [], _TICK)
            self._read()
        self._read()
        self._recording.status = process.returncode
        lines = filter(None, self._ledger.read_bytes().splitlines())
        self._recording.ledger = list(map(protocol.decode_entry, lines))
        return self._recording

    def _read(self):
        news = []
        while select.select([self.channel], [], [], 0)[0]:
            news += [(each.time, each.peer, each.message) for each in self.channel.messages()]
        while records := self.channel.steps():
            news += records
        for _, source, message in sorted(news, key=lambda entry: entry[0]):
            self._take(source, message)

    def _take(self, source, message):
        """`source` is a connection, or a pid for the records that come through the FIFO."""
        pid = getattr(source, "pid", source)
        if isinstance(message, Hello):
            self._main[pid] = source
        elif isinstance(message, Answering):
            self._answering[pid] = source
        elif isinstance(message, Gone) and source is not self._main.get(pid):
            return
        kept = self._recording.steps if isinstance(message, Step) else self._recording.messages
        kept.append(message)
        for command in self._answers(message):
            peers = self._main if isinstance(command, Orders | Reply) else self._answering
            peers[pid].send(command)

    def _answers(self, message):
        answer = self._reply(message)
        if answer is not None:
            return answer if isinstance(answer, list) else [answer]
        if isinstance(message, Hello):
            return [self._orders]
        return [Reply(message.id)] if isinstance(getattr(message, "id", None), int) else []

    def close(self):
        self.channel.close()
        shutil.rmtree(self.channel.folder)
