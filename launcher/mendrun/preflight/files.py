"""Files that the command names, and that are missing or cannot be read."""

import os
from collections.abc import Iterator
from pathlib import Path

from mendrun.errors import UsageError
from mendrun.job.configs.discovery import config_names, deepspeed_names
from mendrun.job.configs.files import read_config
from mendrun.job.job import Job
from mendrun.job.program import Program
from mendrun.job.settings import matching
from mendrun.preflight.finding import Finding

_OPTIMIZER_STATE = ("*optim*", "global_step*")


def missing_launch_files(job: Job) -> Iterator[Finding]:
    """The launcher opens these before any of the user's code can create them."""
    launch, script = job.launch, job.launch.program or ""
    is_script = launch.launcher.runs_python and not (launch.is_module or launch.option("no_python"))
    # PYTHON_EXEC can be anything, and DeepSpeed can start the script on other hosts only.
    is_here = not ("PYTHON_EXEC" in os.environ or launch.option("launcher") or launch.nnodes[1] > 1)
    # Any other word may be the value of a launcher's flag that mendrun does not know.
    if is_script and script.endswith(".py") and _is_missing(script):
        text = f"The script {script} does not exist in {os.getcwd()}."
        yield Finding("user_error", text, certain=is_here)
    config = launch.option("config_file")
    if config and _is_missing(config):
        yield Finding("user_error", f"accelerate's config file {config} does not exist.", True)


def missing_configs(job: Job) -> Iterator[Finding]:
    program = job.program
    # Hydra and others look a bare name up in folders of their own.
    looked_up = {setting.value for setting in job.settings if setting.name in ("config_name", "cn")}
    for name in _named_configs(program):
        is_path = name not in looked_up and set(name).isdisjoint("$*:=")
        if is_path and _is_missing(os.path.join(program.cwd, os.path.expanduser(name))):
            text = f"The config file {name} does not exist, unless the job creates it."
            yield Finding("user_error", text)


def unreadable_configs(job: Job) -> Iterator[Finding]:
    """For `mendrun check` only. A launch is silent, since the script may have its own reader."""
    for name in _named_configs(job.program):
        path = Path(job.program.cwd, name)
        if name not in job.program.configs and os.path.isfile(path):
            try:
                read_config(path)
            except UsageError as error:
                text = f"mendrun can neither check nor change a config that it cannot read: {error}"
                yield Finding("user_error", text)


def nothing_to_resume(job: Job) -> Iterator[Finding]:
    """Never certain: without DeepSpeed or FSDP, Trainer goes on with a fresh optimizer."""
    for folder in named_paths(job, job.spellings.resume)[:1]:
        is_trainers = os.path.isfile(folder / "trainer_state.json")
        if is_trainers and not any(any(folder.glob(name)) for name in _OPTIMIZER_STATE):
            yield Finding(
                "user_error",
                f"{folder} has no optimizer state, as when it was saved with save_only_model."
                " Load it as the model instead of resuming from it.",
            )


def _named_configs(program: Program) -> list[str]:
    nested = [name for values in program.configs.values() for name in deepspeed_names(values)]
    return list(dict.fromkeys((*config_names(program), *nested)))


def _is_missing(path: str) -> bool:
    """False where that cannot be told, as in a folder that is not ours to list."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def named_paths(job: Job, patterns: list[str]) -> list[Path]:
    texts = (
        setting
        for setting in job.settings
        if isinstance(setting.value, str) and not setting.is_unset
    )
    return [Path(job.program.cwd, str(setting.value)) for setting in matching(texts, patterns)]


def head_of(path: Path, size: int) -> bytes:
    """Empty unless it is a regular file that can be read. Reading a pipe would empty it."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(size)
