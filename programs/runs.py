"""Runs a program in a fresh folder, with or without mendrun."""

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from program import Program
from venvs import INSIDE, ensure

_TIME_LIMIT = 600
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
_UNTRACKED = {"HF_HUB_DISABLE_TELEMETRY": "1", "AXOLOTL_DO_NOT_TRACK": "1"}
_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


class TrialError(Exception):
    """A run that gives nothing to judge mendrun by."""


@dataclass(frozen=True)
class Run:
    """A run that has ended, and the folder that it left."""

    folder: Path
    exit_code: int
    weights: str | None  # a digest, if the final files are there

    @cached_property
    def summary(self) -> dict[str, Any]:
        path = self.folder / "run/summary.json"
        if not path.exists():
            raise TrialError(f"exit {self.exit_code} with no summary")
        return json.loads(path.read_text())

    def printed(self, pattern: str) -> bool:
        return bool(re.search(pattern, (self.folder / "output.log").read_text(errors="replace")))


class Runner:
    """Runs one program. Each run's folder stays under `root` until the same run is made again."""

    def __init__(self, program: Program, root: Path, mendrun: Path, checkout: Path | None) -> None:
        self.program, self.folder = program, root / "runs" / program.name
        self._root, self._mendrun, self._checkout = root, mendrun, checkout

    @cached_property
    def undisturbed(self) -> Run:
        run = self._run("plain", shlex.split(self.program.command), {})
        if run.exit_code or not run.weights:
            raise TrialError(f"without mendrun it gave no weights; see {run.folder}/output.log")
        return run

    def under_mendrun(self, name: str, arguments: str = "", **variables: str) -> Run:
        words = shlex.split(f"{self.program.command} {arguments}")
        return self._run(name, [str(self._mendrun), "exec", "--mend-dir=run", *words], variables)

    @cached_property
    def _bin(self) -> Path:
        return ensure(self.program.install, self._root)

    @cached_property
    def _inputs(self) -> Path:
        folder = self.folder / "inputs"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name in self.program.from_checkout:
            source = self._checkout / name
            (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / source.name)
        for name, text in self.program.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        for command in self.program.prepare:
            words = [word.format(inside=INSIDE) for word in shlex.split(command)]
            if self._call(words, folder, {}):
                raise TrialError(f"its inputs could not be made; see {folder}/output.log")
        return folder

    def _run(self, name: str, words: list[str], variables: dict[str, str]) -> Run:
        folder = self.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._inputs, folder)
        code = self._call(words, folder, variables)
        paths = [_last(folder, pattern) for pattern in self.program.weights]
        return Run(folder, code, _digest(paths, self.program.weights_key))

    def _call(self, words: list[str], folder: Path, variables: dict[str, str]) -> int:
        env = {**os.environ, **_OFFLINE, **_UNTRACKED, **_ONE_CORE, **variables}
        env |= {"PATH": f"{self._bin}{os.pathsep}{env['PATH']}", "HF_HOME": str(folder / "cache")}
        env |= {name: text.format(folder=folder) for name, text in self.program.variables.items()}
        if self.program.loopback_only:
            env["RES_OPTIONS"] = "attempts:0"  # no DNS query, which c10d makes for each peer's name
            words = _with_only_loopback(words)
        with (folder / "output.log").open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(words, cwd=folder, env=env, **streams)
        try:
            return process.wait(_TIME_LIMIT)
        except subprocess.TimeoutExpired:
            _kill_tree(psutil.Process(process.pid))
            process.wait()
            raise TrialError(f"no end within {_TIME_LIMIT} s; see {folder}/output.log") from None


def _with_only_loopback(words: list[str]) -> list[str]:
    """Wraps a command so that it runs in a new network namespace, or not at all."""
    if not shutil.which("unshare"):
        raise TrialError("it needs unshare, to keep it off the network")
    as_root = ["--map-root-user"] if os.geteuid() else []
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    return ["unshare", "--net", *as_root, "sh", "-c", script, "sh", *words]


def _kill_tree(parent: psutil.Process) -> None:
    for process in [*parent.children(recursive=True), parent]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _last(folder: Path, pattern: str) -> Path:
    """Some programs name a new folder after the time of each start."""
    return max(folder.glob(pattern), default=folder / pattern)


def _digest(paths: list[Path], key: str) -> str | None:
    if not all(path.exists() for path in paths):
        return None
    return hashlib.sha256(b"".join(_weight_bytes(path, key) for path in paths)).hexdigest()


def _weight_bytes(path: Path, key: str) -> bytes:
    """A torch file may also hold the settings, which a resume changes."""
    if path.suffix not in (".pt", ".pth", ".tar", ".adapter_v2"):
        return path.read_bytes()
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(path, weights_only=True)
    tensors = (saved[key] if key else saved).values()
    return b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
