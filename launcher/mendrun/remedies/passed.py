"""A rule's own `env` and `args`. They are passed on, and nothing proves their effect."""

from collections.abc import Mapping
from dataclasses import replace

from mendrun.job.arguments import read_arguments
from mendrun.job.job import Job, describe
from mendrun.job.settings import Setting, show
from mendrun.policy.schema import Rung
from mendrun.remedies.types import CheckResult, Machine, TrainingStart


def apply_variables(job: Job, rung: Rung, machine: Machine) -> Job:
    return _counted(pass_variables(job, rung.env, machine.env))


def apply_arguments(job: Job, rung: Rung, machine: Machine) -> Job:
    return _counted(pass_arguments(job, rung.args))


def _counted(job: Job) -> Job:
    return job.with_remedies(passed=job.remedies.passed + 1)


def check(job: Job, start: TrainingStart) -> CheckResult:
    """Only the user knows what they should do, so each is shown as "passed, not proven"."""
    return CheckResult()


def pass_variables(job: Job, variables: Mapping[str, str | None], env: Mapping[str, str]) -> Job:
    for name, value in variables.items():
        job = passed(job, current(job, Setting("variable", (name,), env.get(name))), value)
    return job


def pass_arguments(job: Job, arguments: Mapping[str, str | None]) -> Job:
    for key, value in arguments.items():
        setting = current(job, argument_setting(job, key))
        if setting.kind == "switch" and value in ("", "true", "false"):
            job = passed(job, setting, value != "false")
        elif setting.kind == "switch" and value is not None:
            job = passed(job, replace(setting, kind="flag"), value)
        else:
            job = passed(job, setting, value)
    return job


def argument_setting(job: Job, key: str) -> Setting:
    """The parser, where it is known, says which option a flag is and whether it takes a value."""
    known = read_arguments([key], job.program.options)
    if known and known[0].negation != key:
        return replace(known[0], value=None)
    return Setting("switch" if key.startswith("-") else "override", (key,), None)


def current(job: Job, setting: Setting) -> Setting:
    return next((other for other in job.settings if other.address == setting.address), setting)


def passed(job: Job, setting: Setting, value: str | bool | None) -> Job:
    """The workers may see another value than mendrun does, so the edit is made regardless."""
    job = job.pin(setting, value)
    if show(setting.value) == show(value):
        return job
    return job.noting(f"{describe(setting, value)} (passed, not proven)")
