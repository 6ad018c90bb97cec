"""Lists the settings that a program has, and those that it could be given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mendrun.job.arguments import long_flag, option_setting, read_arguments
from mendrun.job.configs.interpolation import resolved_config
from mendrun.job.launchers import Launch
from mendrun.job.program import Program, Scalar
from mendrun.job.settings import ARGUMENT_KINDS, Setting, normal
from mendrun.policy.programs import Profile


def find_settings(program: Program, profile: Profile | None) -> list[Setting]:
    given = given_settings(program)
    # A DeepSpeed config sets nothing of the script's own, whatever names the two share.
    deepspeed = program.deepspeed_configs
    names = {setting.name for setting in given if setting.owner not in deepspeed}
    defaults = [*_profile_defaults(program, profile), *_option_defaults(program)]
    unmentioned = {setting.name: setting for setting in defaults if setting.name not in names}
    variables = [Setting("variable", (name,), value) for name, value in program.variables.items()]
    live = [
        Setting("live", tuple(key.split(".")), value, owner=source)
        for source, values in program.settings.items()
        for key, value in values.items()
    ]
    return [*given, *unmentioned.values(), *variables, *live]


def given_settings(program: Program) -> list[Setting]:
    in_configs = [
        Setting("config", key, value, owner=path)
        for path in program.configs
        for key, value in resolved_config(program, path).items()
    ]
    return [*read_arguments(program.args, program.options), *in_configs]


def launcher_settings(launch: Launch) -> list[Setting]:
    """What a launcher will hand to its workers."""
    precision = launch.precision
    return [Setting("variable", ("ACCELERATE_MIXED_PRECISION",), precision)] if precision else []


def in_force(settings: Sequence[Setting], program: Program) -> list[Setting]:
    """Without the config values that an argument outvotes."""
    arguments = {
        setting.name for setting in settings if setting.kind in ARGUMENT_KINDS and setting.given
    }
    deepspeed = program.deepspeed_configs
    return [
        p for p in settings if p.kind != "config" or p.owner in deepspeed or p.name not in arguments
    ]


def _option_defaults(program: Program) -> Iterator[Setting]:
    for option in program.options:
        if program.options_in_config and option.kind != "override":
            setting = new_setting(program, "config", normal(long_flag(option)), option.default)
            yield replace(setting, choices=option.choices)
            continue
        setting = option_setting(option, long_flag(option), option.default)
        # Leaving its flag out would not turn such a switch off.
        if not (setting.kind == "switch" and option.default is True and not setting.negation):
            yield replace(setting, given=False)


def _profile_defaults(program: Program, profile: Profile | None) -> Iterator[Setting]:
    if profile:
        for key, text in profile.defaults.items():
            yield new_setting(program, profile.style, key, typed(text))


def typed(text: str | None) -> Scalar:
    """A policy holds only text, but a config tells false from "false"."""
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text and text.isdecimal() else text


def new_setting(program: Program, style: str | None, key: str, default: Scalar = None) -> Setting:
    """Where a setting that the job does not mention would go."""
    if key.startswith("-"):
        return Setting("switch" if default is False else "flag", (key,), default, given=False)
    own_configs = [path for path in program.configs if path not in program.deepspeed_configs]
    if style == "config" and own_configs:
        return Setting("config", tuple(key.split(".")), default, own_configs[0], given=False)
    if style == "overrides":
        return Setting("override", (key,), default, given=False)
    return Setting("flag", (f"--{key}",), default, given=False)
