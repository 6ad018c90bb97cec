"""Brings mendrun's probe into a Python process, then hands over to any other sitecustomize."""

import os
import sys

BOOT = os.path.dirname(os.path.abspath(__file__))


def start_probe() -> None:
    """Loads the probe by its path: the job's Python may not be the one that has mendrun."""
    from importlib import import_module
    from importlib.machinery import ModuleSpec

    package = type(sys)("_mendrun_probe")
    package.__path__ = [os.path.dirname(BOOT)]
    package.__spec__ = ModuleSpec(package.__name__, None, is_package=True)
    sys.modules[package.__name__] = package
    import_module("_mendrun_probe.start").start(os.environ["MENDRUN_PROBE"])


def run_shadowed_module() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != BOOT]
try:
    run_shadowed_module()
finally:
    # A probe that cannot start must not change the job; mendrun notices that it is missing.
    try:
        start_probe()
    except Exception:
        if "MENDRUN_STANDBY" in os.environ:  # unparked, it would train beside the running job
            os._exit(1)
