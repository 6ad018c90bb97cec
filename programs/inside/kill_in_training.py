"""Kills a program once, before a chosen update. Its venv imports this if KILL_AFTER is set.

A kill from outside would land on a different step each time, or after a tiny job's end.
"""

import functools
import itertools
import os
import signal
import sys
from contextlib import suppress

from after_import import after_import

_MARK = os.environ["KILL_MARK"]  # absolute, since a worker may run in another folder
_updates = itertools.count()
_hooks = []


def _before_update(*_):
    if next(_updates) == int(os.environ["KILL_AFTER"]):
        with suppress(FileExistsError):  # an earlier attempt or another rank was killed
            open(_MARK, "x").close()
            os.kill(os.getpid(), signal.SIGKILL)


def _hook_once_torch_is_imported(event, _):
    """Importing torch here would change the order of the program's imports."""
    if event == "import" and not _hooks:
        module = sys.modules.get("torch.optim.optimizer")
        if register := getattr(module, "register_optimizer_step_pre_hook", None):
            _hooks.append(register(_before_update))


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
