"""Gives the real torchrun forks of the warm process as its workers.

They are forked before torchrun starts its threads, and are its children as usual.
"""

import os
import socket
import subprocess
import time

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from forked import server


class Worker:
    """A fork that waits for its command, with as much of a Popen as torchrun uses."""

    def __init__(self, pid, connection):
        self.pid = pid
        self.returncode = None
        self._connection = connection

    def start(self, handler, command, env):
        streams = [handler._stdout, handler._stderr]
        descriptors = [0, *(file.fileno() if file else n for n, file in enumerate(streams, 1))]
        server.send(self._connection, command, os.getcwd(), env, descriptors)
        self._connection.recv(1)  # it now leads its own process group
        self._connection.close()
        return self

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.01)
        return self.returncode


def fork_workers(arguments):
    """Returns None in torchrun's process, and its request in each worker that torchrun starts."""
    count = run.determine_local_world_size(run.parse_args(arguments).nproc_per_node)
    waiting = []
    for _ in range(count):
        ours, theirs = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            for connection in (ours, *(each._connection for each in waiting)):
                connection.close()
            return _wait_for_command(theirs)
        theirs.close()
        waiting.append(Worker(pid, ours))
    cold = SubprocessHandler._popen
    SubprocessHandler._popen = lambda *call: waiting.pop(0).start(*call) if waiting else cold(*call)
    return None


def _wait_for_command(connection):
    with connection:
        if not connection.recv(1, socket.MSG_PEEK):
            os._exit(0)
        request = server.receive(connection)
        os.setsid()
    server.enter(request)
    return request
