"""Installs a program into a venv of its own, which borrows only torch from this one."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass, field
from pathlib import Path

INSIDE = Path(__file__).resolve().with_name("inside")  # what runs in a program's venv
_MENDRUN_PTH = INSIDE.parents[1] / "launcher/mendrun.pth"
_KILL_HOOK = "import os; 'KILL_AFTER' in os.environ and __import__('kill_in_training')\n"


@dataclass(frozen=True)
class Install:
    """What a venv holds. Programs with the same `Install` share the venv."""

    name: str  # the program's name on PyPI, if it is there
    packages: tuple[str, ...]
    without_dependencies: tuple[str, ...] = ()  # they would bring another torch, or much else
    stand_ins: tuple[str, ...] = ()  # imported at the start, and never used
    shims: tuple[str, ...] = field(default=(), repr=False)  # of `inside/`; they run at each start

    @property
    def version(self) -> str:
        for pin in self.packages + self.without_dependencies:
            name, _, version = pin.partition("==")
            if name.partition("[")[0] == self.name:
                return version
        return "a checkout"


def ensure(install: Install, root: Path) -> Path:
    """Returns the venv's `bin` folder. It is made again when `install` or torch has changed."""
    folder = root / install.name
    stamp, torch = folder / "installed", importlib.metadata.distribution("torch")
    wanted = f"{install} {torch.version} {torch.locate_file('torch').resolve()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        _create(install, folder, torch)
        stamp.write_text(wanted)
    for module in ("kill_in_training", "after_import", *install.shims):
        shutil.copy(INSIDE / f"{module}.py", _site(folder))
    shutil.copy(_MENDRUN_PTH, _site(folder))  # as installing mendrun there would
    (_site(folder) / "shims.pth").write_text("".join(f"import {shim}\n" for shim in install.shims))
    (_site(folder) / "kill_in_training.pth").write_text(_KILL_HOOK)
    return folder / "bin"


def _site(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))


def _create(install: Install, folder: Path, torch: importlib.metadata.Distribution) -> None:
    if folder.exists() and not (folder / "pyvenv.cfg").exists():
        sys.exit(f"{folder} is not a venv. Move it, or choose another folder with --root.")
    print(f"Installing {install.name} into {folder}", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True)
    _borrow(torch, folder)
    _pip(folder, f"torch=={torch.version}", *install.packages)
    if install.without_dependencies:
        _pip(folder, "--no-deps", *install.without_dependencies)
    for module in install.stand_ins:
        shutil.copy(INSIDE / "stand_in.py", _site(folder) / f"{module.replace('.', '/')}.py")


def _borrow(distribution: importlib.metadata.Distribution, folder: Path) -> None:
    """The links lie outside site-packages, so pip sees them and never uninstalls through them."""
    borrowed = folder / "borrowed/site-packages"  # or torch would pass for the program's own code
    borrowed.mkdir(parents=True)
    for name in {file.parts[0] for file in distribution.files} - {".."}:
        (borrowed / name).symlink_to(distribution.locate_file(name))
    (_site(folder) / "borrowed.pth").write_text(f"{borrowed}\n")
    for script in distribution.entry_points.select(group="console_scripts"):
        path = folder / "bin" / script.name
        call = f"from {script.module} import {script.attr}\nraise SystemExit({script.attr}())\n"
        path.write_text(f"#!{path.with_name('python')}\n{call}")
        path.chmod(0o755)


def _pip(folder: Path, *words: str) -> None:
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin/python")]
    if subprocess.call([*pip, "install", "--quiet", *words]):
        sys.exit(f"pip could not install {' '.join(words)} into {folder}.")
