"""mendrun's own options, picked out from among a launcher's."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mendrun.errors import UsageError, suggestion

# Each flag's value as --help names it, which is empty for a switch, and its purpose.
OPTIONS = {
    "--mend-policy": ("FILE", "a policy over the built-in one and ./mendrun.yaml (MENDRUN_POLICY)"),
    "--mend-set": ("KEY=VALUE", "one setting, over all files"),
    "--mend-dir": ("DIR", "the run folder; by default one under ./.mendrun/ (MENDRUN_DIR)"),
    "--mend-observe": ("", "say what would be done, and do nothing (MENDRUN_OBSERVE)"),
    "--mend-drill": ("", "kill one rank after the first checkpoint, and prove the resume"),
    "--mend-resume": ("", "go on with the last unfinished or failed run, although the job changed"),
}
POLICY_OPTIONS = ("--mend-policy", "--mend-set")
OFF = ("", "0", "false", "no", "off")


@dataclass
class MendOptions:
    """What the `--mend-*` flags and the `MENDRUN_*` variables ask for."""

    policies: list[Path] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    folder: Path | None = None
    observe: bool = False
    drill: bool = False
    resume: bool = False
    hash_seed: str = ""  # as mendrun has set PYTHONHASHSEED

    def words(self) -> list[str]:
        """As another host's mendrun is given them."""
        return [
            *(f"--mend-policy={path}" for path in self.policies),
            *(f"--mend-set={setting}" for setting in self.settings),
            *([f"--mend-dir={self.folder}"] if self.folder else []),
            *(["--mend-observe"] if self.observe else []),
            *(["--mend-drill"] if self.drill else []),
            *(["--mend-resume"] if self.resume else []),
        ]


def _is_ours(word: str) -> bool:
    return word.startswith(("--mend-", "--mend_"))


def take_options(
    words: Sequence[str], env: Mapping[str, str], leading_only: bool = False
) -> tuple[MendOptions, list[str]]:
    """The options, and the other words. Nothing after `--` is mendrun's."""
    options = _from_variables(env)
    rest, queue = [], list(words)
    while queue and queue[0] != "--" and (_is_ours(queue[0]) or not leading_only):
        word = queue.pop(0)
        if _is_ours(word):
            _take_one(options, word, queue)
        else:
            rest.append(word)
    return options, rest + queue


def _from_variables(env: Mapping[str, str]) -> MendOptions:
    return MendOptions(
        policies=[Path(name) for name in env.get("MENDRUN_POLICY", "").split(os.pathsep) if name],
        folder=Path(env["MENDRUN_DIR"]) if env.get("MENDRUN_DIR") else None,
        observe=env.get("MENDRUN_OBSERVE", "").lower() not in OFF,
    )


def _take_one(options: MendOptions, word: str, queue: list[str]) -> None:
    name, equals, value = word.partition("=")
    name = name.replace("_", "-")
    if name not in OPTIONS:
        raise UsageError(f"unknown option {name}; {suggestion(name, OPTIONS)}")
    if not OPTIONS[name][0]:
        setattr(options, name.removeprefix("--mend-"), not equals or value.lower() not in OFF)
        return
    if not equals and queue and not queue[0].startswith("--"):
        value = queue.pop(0)
    if not value:
        raise UsageError(f"{name} needs a value")
    if name == "--mend-policy":
        options.policies.append(Path(value))
    elif name == "--mend-set":
        options.settings.append(value)
    else:
        options.folder = Path(value)


def torchrun() -> list[str]:
    """The one beside this mendrun, else the one on PATH, else this Python's own."""
    started_as_module = Path(sys.argv[0]).name == "__main__.py"
    beside = os.path.dirname(sys.executable if started_as_module else sys.argv[0])
    ours, on_path = shutil.which("torchrun", path=beside), shutil.which("torchrun")
    if on_path and ours in (None, on_path):
        return ["torchrun"]
    return [ours] if ours else [sys.executable, "-m", "torch.distributed.run"]
