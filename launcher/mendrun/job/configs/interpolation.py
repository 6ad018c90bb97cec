"""Resolves `${...}` in a job's configs with omegaconf. What is in doubt stays as text."""

import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mendrun.job.arguments import read_arguments
from mendrun.job.program import Key, Program, Scalar
from mendrun.job.settings import normal

_UNKNOWN = "???"  # omegaconf refuses to resolve anything that depends on it
# The job registers resolvers of its own, and a wrapper may set a variable that has a default.
_RESOLVER_CALL = re.compile(r"\$\{(?!oc\.env:\w+\})[^{}:]*:")


def resolved_config(program: Program, name: str) -> dict[Key, Scalar]:
    """The values of one of the program's configs, as the job will see them."""
    values = dict(program.configs[name])
    pending = tuple(key for key, value in values.items() if _is_interpolation(value))
    if not pending:
        return values
    inputs = values | _outvoted(program, name)
    # omegaconf is slow to take values in, so it gets only those that may be referred to.
    text = " ".join(str(value) for value in inputs.values() if _is_interpolation(value))
    needed = [(k, v) for k, v in inputs.items() if k[-1] in text or _is_interpolation(values[k])]
    return values | _resolve(tuple(needed), pending)


def _outvoted(program: Program, name: str) -> dict[Key, Scalar]:
    """The config's keys that an argument or another config sets too."""
    values = program.configs[name]
    changed: dict[Key, Scalar] = {
        key: _UNKNOWN
        for other in program.configs.values()
        for key, value in other.items()
        if key in values and values[key] != value
    }
    keys = {normal(".".join(key)): key for key in values}
    for argument in read_arguments(program.args, program.options):
        if key := keys.get(argument.name):
            # An override applies before interpolation. With a flag, that is up to the script.
            changed[key] = argument.value if argument.kind == "override" else _UNKNOWN
    return changed


def _is_interpolation(value: Scalar) -> bool:
    return isinstance(value, str) and "${" in value


@lru_cache(maxsize=16)
def _resolve(inputs: tuple[tuple[Key, Scalar], ...], pending: tuple[Key, ...]) -> dict[Key, Scalar]:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    config = OmegaConf.create()
    resolved: dict[Key, Scalar] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for keys, value in inputs:
            with suppress(OmegaConfBaseException):  # a malformed `${`
                is_known = not _RESOLVER_CALL.search(str(value))
                _parent(config, keys)[keys[-1]] = value if is_known else _UNKNOWN
        for keys in pending:
            with suppress(OmegaConfBaseException, RecursionError):
                value = _parent(config, keys)[keys[-1]]
                if isinstance(value, Scalar) and _UNKNOWN not in str(value):
                    resolved[keys] = value
                    if not _is_interpolation(value):  # omegaconf would work it out at each use
                        _parent(config, keys)[keys[-1]] = value
    return resolved


def _parent(config: Any, keys: Key) -> Any:
    for key in keys[:-1]:
        if key not in config:
            config[key] = {}
        config = config[key]
    return config
