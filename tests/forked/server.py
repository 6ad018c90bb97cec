"""The loop of a warm process: one fork for each request, until its standard input closes."""

import gc
import json
import os
import select
import signal
import socket
import sys
from collections import Counter

MOST_DESCRIPTORS = 4


def open_descriptors():
    listed = map(int, os.listdir("/proc/self/fd"))
    return {number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")}


def serve(listening):
    """Returns a request, and only in the fork that has taken on its streams, folder and variables.

    `listening` is the descriptor of a bound socket.
    """
    listener = socket.socket(fileno=listening)
    launches = Counter()
    sys.stdout.flush()
    gc.collect()
    gc.freeze()  # or each fork's collections would copy all of this memory
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listener], [], [])[0]:
        connection, _ = listener.accept()
        request = receive(connection)
        launches[request["env"].get("TRIAL")] += 1
        request["launch"] = launches[request["env"].get("TRIAL")]
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _fork_and_report(connection, request["descriptors"])
            enter(request)
            return request
        connection.close()
        _close(request["descriptors"])
    os._exit(0)


def send(connection, command, cwd, env, descriptors):
    socket.send_fds(connection, [b"!"], descriptors)
    request = {"command": list(map(str, command)), "cwd": str(cwd), "env": dict(env)}
    connection.sendall(json.dumps(request).encode() + b"\n")


def receive(connection):
    _, descriptors, _, _ = socket.recv_fds(connection, 1, MOST_DESCRIPTORS)
    with connection.makefile("rb") as lines:
        return {**json.loads(lines.readline()), "descriptors": descriptors}


def _fork_and_report(connection, descriptors):
    """Returns in the child. The parent sends the child's exit status."""
    pid = os.fork()
    if pid == 0:
        os.setsid()
        connection.sendall(b"%d\n" % os.getpid())
        connection.close()
        return
    try:
        _close(descriptors)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def enter(request):
    streams = request["descriptors"][:3]
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    _close(streams)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])


def _close(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)
