"""Kills a program once, before a chosen update. Its venv imports this if KILL_AFTER is set.

A kill from outside would land on a different step each time, or after a tiny job's end.
"""

import functools
import itertools
import os
import signal
import sys
import time
from contextlib import suppress

from after_import import after_import

_MARK = os.environ["KILL_MARK"]  # absolute, since a worker may run in another folder
# Seconds, by the updates that are left. They give a tiny job the time for a timed snapshot.
_CALLS = int(os.environ.get("PAUSE_EVERY", 0))  # in one step
_PAUSES = {4 * _CALLS: 32, 3 * _CALLS: 1, 2 * _CALLS: 1, _CALLS: 1} if _CALLS else {}
_updates = itertools.count()
_hooks = []


def _before_update(*_):
    left = int(os.environ["KILL_AFTER"]) - next(_updates)
    if left in _PAUSES and not os.path.exists(_MARK):
        time.sleep(_PAUSES[left])
    if not left:
        with suppress(FileExistsError):  # an earlier attempt or another rank was killed
            open(_MARK, "x").close()
            os.kill(os.getpid(), signal.SIGKILL)


def _after_update(*_):
    """With RAISES set, the next step's forward pass raises instead."""
    if next(_updates) + 1 == int(os.environ["KILL_AFTER"]) and not os.path.exists(_MARK):
        modules = sys.modules["torch.nn.modules.module"]
        _hooks.append(modules.register_module_forward_pre_hook(_raise_once))


def _raise_once(*_):
    if sys.modules["torch"].is_grad_enabled() and not os.path.exists(_MARK):
        open(_MARK, "x").close()
        raise RuntimeError("a passing fault")


def _hook_once_torch_is_imported(event, _):
    """Importing torch here would change the order of the program's imports."""
    if event == "import" and not _hooks:
        module = sys.modules.get("torch.optim.optimizer")
        when, hook = ("post", _after_update) if "RAISES" in os.environ else ("pre", _before_update)
        if register := getattr(module, f"register_optimizer_step_{when}_hook", None):
            _hooks.append(register(hook))


@after_import("keras.src.optimizers.base_optimizer")
def _hook_keras(module):
    """Counts the updates of Keras's optimizers, which are not torch's."""
    real = module.BaseOptimizer.apply

    @functools.wraps(real)
    def apply(*args, **kwargs):
        _before_update()
        return real(*args, **kwargs)

    module.BaseOptimizer.apply = apply


sys.addaudithook(_hook_once_torch_is_imported)
