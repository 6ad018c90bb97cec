"""Starts a warm process, and asks it for forks."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from forked import server

TESTS = Path(__file__).parent.parent


class Fork:
    """One fork of the warm process at `address`, with the methods of a Popen."""

    def __init__(self, address, command, cwd, env, descriptors):
        self.args = list(map(str, command))
        self.returncode = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        server.send(self._socket, command, cwd, env, descriptors)
        self.pid = self._read_number()

    def _read_number(self):
        with self._socket.makefile("rb", buffering=0) as lines:
            line = lines.readline()
        if not line:
            raise ConnectionError("the warm process has ended")
        return int(line)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._socket], [], [], timeout)[0]:
            self.returncode = self._read_number()
            self._socket.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class WarmProcess:
    """Runs one of this package's `warm_` modules. A request waits until its imports are done."""

    def __init__(self, python, module, env, *arguments):
        self._folder = tempfile.mkdtemp(prefix="warm-", dir="/tmp")  # a socket's path is short
        self.address = f"{self._folder}/requests"
        self._log = Path(self._folder, "log")
        # The module's `main` returns in each fork, so none of its frames is below the script's.
        code = f"import sys; sys.path[0] = {str(TESTS)!r}; from forked.{module} import main"
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
            listener.bind(self.address)
            listener.listen()
            self._process = subprocess.Popen(
                [python, "-c", f"{code}; exec(*main())", str(listener.fileno()), *arguments],
                cwd=self._folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
            )
        self.pid = self._process.pid

    def fork(self, command, cwd, env, streams):
        return Fork(self.address, command, cwd, env, [each.fileno() for each in streams])

    def check_alive(self):
        assert self._process.poll() is None, f"the warm process failed:\n{self._log.read_text()}"

    def close(self):
        self._process.kill()
        self._process.communicate()
        shutil.rmtree(self._folder)


def can_fork(command):
    """Whether a fork can run this command: torchrun, or Python on a script."""
    return is_torchrun(command) or script_of(command) is not None


def is_torchrun(command):
    return bool(command) and Path(command[0]).name == "torchrun"


def script_of(command):
    """Returns the script and its arguments, if the command is `python [-u] SCRIPT.py`."""
    words = command[2:] if command[1:2] == ["-u"] else command[1:]
    is_python = bool(command) and command[0] in ("python", sys.executable)
    return words if is_python and words and words[0].endswith(".py") else None
