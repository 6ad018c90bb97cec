"""The warm process that has imported mendrun, and becomes the `mendrun` command in each fork.

Each mendrun draws the same start-up seeds, so that two runs of a script with no seed can be
compared. And the guard of `python SCRIPT.py` is a fork of the warm job process, so the
script is the guard's child as usual. Any other command starts cold.

SNAPSHOT_SECONDS sets the interval of timed snapshots in memory, which otherwise begin after 30 s.
"""

import os
import random
import secrets
import subprocess
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

from forked import server
from forked.client import Fork, can_fork


def main():
    """Returns the command's code and globals, in a fork."""
    sys.path.pop(0)
    listening, jobs = sys.argv[1:]
    import_module("mendrun.cli.launch")
    starter = {**vars(subprocess), "Popen": partial(_start_guard, jobs)}
    import_module("mendrun.process.tree").subprocess = SimpleNamespace(**starter)
    secrets.randbits = random.Random(0).getrandbits
    sys.argv = server.serve(int(listening))["command"]
    if seconds := os.environ.get("SNAPSHOT_SECONDS"):
        schedule = import_module("mendrun.rescue.schedule")
        schedule.memory_interval = lambda *_: float(seconds)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return "from mendrun.cli.main import main; raise SystemExit(main())", {}


def _start_guard(jobs, command, *, env, stdout, stderr, **options):
    _python, _flags, _guard, supervisor, _folder, *job = command
    if options["stdin"] is not None or not can_fork(job):
        return subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr, **options)
    return Fork(jobs, command, os.getcwd(), env, [0, stdout, stderr, int(supervisor)])
