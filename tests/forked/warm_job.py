"""The warm process that has the probe and the libraries, and becomes a script in each fork.

The probe starts by its own code, as in a standby worker. Only the waiting is replaced.
"""

import atexit
import builtins
import ctypes
import os
import random
import runpy
import shutil
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest import mock

from forked import server
from forked.client import is_torchrun, script_of

PACKAGE = "_mendrun_probe"
LIBRARIES = [
    "numpy.random",
    "torch",
    "torch._dynamo",
    "transformers.trainer",
    "lightning",
]
# These are otherwise imported on the way to the first step. Another release may lack some.
LATE_IMPORTS = [
    "deepspeed",  # by accelerate, wherever it is installed
    "omegaconf",  # by Lightning, likewise
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
]
_FIRST_SEED = 0x5EED0000  # one that no script would choose


def main():
    """Returns the script's code and globals, in a fork whose probe has its orders."""
    sys.path.pop(0)
    atexit.register(_spare_libraries)  # the first to be registered runs last
    package = ModuleType(PACKAGE)
    package.__path__ = [os.path.join(find_spec("mendrun").submodule_search_locations[0], "probe")]
    package.__spec__ = ModuleSpec(PACKAGE, None, is_package=True)
    sys.modules[PACKAGE] = package
    WarmProbe(int(sys.argv[1])).start()
    for name in [name for name in sys.modules if name.partition(".")[0] == "forked"]:
        del sys.modules[name]
    return _as_main(os.path.abspath(sys.argv[0]))


class WarmProbe:
    """Takes the probe through the imports and a fork, to its own Hello and Orders."""

    def __init__(self, listening):
        self._listening = listening
        self._protocol = import_module(f"{PACKAGE}.protocol")
        self._is_script = False
        self._unsent = []
        link = import_module(f"{PACKAGE}.link").Link
        self._stand_ins = [
            mock.patch.object(link, "receive", lambda *_, **__: self._protocol.Orders()),
            mock.patch.object(link, "send", lambda _, message: self._unsent.append(message)),
            mock.patch.object(os, "register_at_fork", self._register_at_fork),
        ]
        self._really_register = os.register_at_fork

    def start(self):
        for stand_in in self._stand_ins:
            stand_in.start()
        import_module(f"{PACKAGE}.standby").stand_by = self._stand_by
        os.environ[self._protocol.STANDBY] = "1"
        import_module(f"{PACKAGE}.start").start("/nonexistent")

    def _register_at_fork(self, **handlers):
        """The probe must hear of the script's forks, and not of those that lead to the script."""
        if sys._getframe(1).f_globals["__name__"].startswith(PACKAGE):
            handlers = {when: self._in_script(handler) for when, handler in handlers.items()}
        self._really_register(**handlers)

    def _in_script(self, handler):
        return lambda: self._is_script and handler()

    def _stand_by(self, probe, _):
        del os.environ[self._protocol.STANDBY]
        their_variables = _import_libraries()
        fork_workers = import_module("forked.workers").fork_workers
        for stand_in in self._stand_ins:
            stand_in.stop()
        _become_script(self._listening, fork_workers)
        os.environ.pop(self._protocol.HEAD_START, None)
        self._is_script = True
        orders = self._greet(probe)
        for name, value in their_variables.items():
            os.environ.setdefault(name, value)
        return orders

    def _greet(self, probe):
        """Without a supervisor, the hooks are in place and have no orders."""
        probe.pid = os.getpid()
        probe.link.folder = os.environ.get(self._protocol.VARIABLE, probe.link.folder)
        if not probe.link.connect():
            return self._protocol.Orders()
        probe.say_hello()
        orders = probe.link.receive()
        if orders is None or orders.off:
            probe.link.close()
            return self._protocol.Orders()
        for message in self._unsent:
            if not isinstance(message, self._protocol.Hello):
                probe.link.send(message)
        probe.events.rejoined.fire()  # which starts the thread that takes commands
        return orders


def _import_libraries():
    """Returns the variables that they set."""
    before = dict(os.environ)
    for name in LIBRARIES:
        import_module(name)
    for name in LATE_IMPORTS:
        with suppress(ImportError):
            import_module(name)
    return dict(os.environ.items() - before.items())


def _become_script(listening, fork_workers):
    kept = server.open_descriptors() - {listening}
    request = server.serve(listening)
    command = request["command"]
    if command[1] == "-IS":
        command = _run_guard(command[2], request["descriptors"][3], command[4], command[5:])
    for descriptor in server.open_descriptors() - kept:
        os.close(descriptor)
    if is_torchrun(command):
        torchrun = [sys.executable, shutil.which(command[0]), *command[1:]]
        command = _torchrun_or_worker(torchrun, fork_workers)
    sys.orig_argv = command
    sys.argv = script_of(command) or command[1:]
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [path for path in paths if path != os.environ.get("MENDRUN_PROBE_BOOT")]
    sys.path[:0] = [os.path.dirname(os.path.realpath(sys.argv[0])), *map(os.path.abspath, paths)]
    sys.stdout.reconfigure(line_buffering="PYTHONUNBUFFERED" in os.environ or command[1] == "-u")
    _seed(_FIRST_SEED + request["launch"] + 1000 * int(os.environ.get("RANK", 0)))


def _torchrun_or_worker(torchrun, fork_workers):
    """Returns the command that this process is to run."""
    request = fork_workers(torchrun[2:])
    if request and not script_of(request["command"]):
        os.execvp(request["command"][0], request["command"])
    return request["command"] if request else torchrun


class _Executes(BaseException):
    """Leaves the guard's code in its child, where it would execute the command."""


def _run_guard(path, supervisor, folder, command):
    """Runs mendrun's own guard. Returns the command, in the guard's child."""

    def execute(*_):
        raise _Executes

    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    guard = runpy.run_path(path)["main"]
    guard.__globals__["os"] = SimpleNamespace(**{**vars(os), "execvp": execute})
    with suppress(_Executes):
        guard(supervisor, folder, command)
        os._exit(0)
    signal.set_wakeup_fd(-1)
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)
    return command


def _seed(number):
    """By the generators' own methods, since the probe may watch the functions that scripts call."""
    random._inst.seed(number)
    sys.modules["numpy.random"].mtrand._rand.seed(number)
    sys.modules["torch"].default_generator.manual_seed(number)


def _as_main(path):
    module = ModuleType("__main__")
    module.__file__ = path
    module.__cached__ = None
    module.__loader__ = SourceFileLoader("__main__", path)
    module.__builtins__ = builtins
    sys.modules["__main__"] = module
    if claim := sys.path_importer_cache.pop(path, None):  # which Python itself would act on
        claim.withdraw()
        return claim.code, vars(module)
    with open(path, "rb") as source:
        return compile(source.read(), path, "exec"), vars(module)


def _spare_libraries():
    """Keeps the interpreter from taking the libraries apart at its exit, which is half a second.

    The script's own modules end as usual, so their files are flushed.
    """
    for name, module in list(sys.modules.items()):
        if "/site-packages/" in str(_file_of(module)):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(sys.modules.pop(name)))


def _file_of(module):
    """Without getattr, which would wake a lazy module."""
    is_module = issubclass(type(module), ModuleType)
    return is_module and object.__getattribute__(module, "__dict__").get("__file__")
