"""Reads the config files that a program names, and those that they name in turn."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from mendrun.errors import UsageError
from mendrun.job.arguments import words
from mendrun.job.configs.files import read_config
from mendrun.job.configs.interpolation import resolved_config
from mendrun.job.program import Key, Program, Scalar, is_config_name
from mendrun.job.settings import normal

# A JSON file can as well be a data set, so it counts only under a name like these, or alone.
_CONFIG_WORDS = re.compile(r"conf|cfg|deepspeed|(^|[._])ds($|_)|recipe|params|^c$")
_DEEPSPEED_WORDS = re.compile(r"deepspeed|(^|[._])ds_(config|cfg|json)")
_WRITTEN_WORDS = re.compile(r"(^|[._])(out|output|save|dump|export|write)($|_)")


def with_configs(program: Program) -> Program:
    """The program with the contents of its configs, leaving out those that cannot be read."""
    configs: dict[str, dict[Key, Scalar]] = {}
    names = list(config_names(program))
    for name in names:
        path = Path(program.cwd, name)
        if name in configs or not os.path.isfile(path):
            continue
        try:
            configs[name] = read_config(path)
        except UsageError:
            continue  # not for mendrun to judge: the script may have a reader of its own
        names += deepspeed_names(resolved_config(replace(program, configs=configs), name))
    return replace(program, configs=configs)


def config_names(program: Program) -> Iterator[str]:
    """The paths, as written, that look like configs. They need not exist."""
    switches = {flag for o in program.options if o.kind == "switch" for flag in o.flags}
    settings = [word for word in words(program.args) if word.key not in switches]
    taken = {at for word in settings for at in range(word.start, word.end)}
    yield from _named_in(("config", arg) for at, arg in enumerate(program.args) if at not in taken)
    yield from _named_in((word.key, word.value) for word in settings)
    given = {normal(word.key) for word in settings}
    unused = [o for o in program.options if given.isdisjoint(map(normal, o.flags))]
    yield from _named_in((" ".join(option.flags), option.default) for option in unused)
    for values in (program.variables, *program.settings.values()):
        yield from _named_in(values.items())


def deepspeed_names(config: Mapping[Key, Scalar]) -> list[str]:
    settings = ((".".join(key), value) for key, value in config.items())
    return _named_in((key, value) for key, value in settings if _DEEPSPEED_WORDS.search(key))


def _named_in(settings: Iterable[tuple[str, Scalar]]) -> list[str]:
    return [
        value
        for key, value in settings
        if isinstance(value, str)
        and is_config_name(value)
        and (not value.lower().endswith(".json") or _CONFIG_WORDS.search(normal(key)))
        and not _WRITTEN_WORDS.search(normal(key))
    ]
