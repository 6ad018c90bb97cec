"""A launched command, with its probes' channel and its output pipes."""

import time
from collections.abc import Sequence
from contextlib import suppress

from mendrun.process.channel import Channel, Peer, Received
from mendrun.process.console import Console
from mendrun.process.relay import Relay
from mendrun.process.tree import ProcessTree


class LaunchedJob:
    """One launch of the job's command, as an attempt or as its standby."""

    def __init__(self, command: Sequence[str], env: dict[str, str], console: Console) -> None:
        self.started = time.time()
        self.channel: Channel | None = None
        with suppress(OSError):  # no room for a socket: the job runs unprobed, and that is reported
            self.channel = Channel()
            env = env | self.channel.variables(env)
        self.relay = Relay(console)
        scratch = self.channel.folder if self.channel else ""
        self.tree = ProcessTree(command, env, self.relay.job_streams, scratch)
        self.relay.handed_over()
        self.backlog: list[Received] = []  # messages from before the attempt began
        self.greeted: set[Peer] = set()  # those of them whose Hello has had its answer

    def drop_probes(self) -> None:
        channel, self.channel = self.channel, None
        if channel:
            channel.close()

    def close(self) -> None:
        self.tree.kill()
        self.relay.finish()
        self.drop_probes()
