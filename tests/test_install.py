"""mendrun as users install it: outside the checkout, beside a torch that is already there."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

from harness import TWO_RANKS

pytestmark = [pytest.mark.cold, pytest.mark.trains]

ROOT = Path(__file__).parents[1]
PACKAGES = {"launcher/mendrun": "mendrun", "policies": "mendrun/policies"}
ORIGINS = """
import importlib.util, json, sys
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
print(json.dumps({name: spec and str(spec.origin) for name, spec in specs.items()}))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(python, *arguments, cwd):
    """Everything that it needs is installed already, so it must manage without an index."""
    run(python, "-m", "pip", *arguments, "--no-index", "--no-build-isolation", cwd=cwd)


def origins(python, *names, cwd):
    return json.loads(run(python, "-c", ORIGINS, *names, cwd=cwd))


@pytest.fixture
def source(tmp_path_factory):
    """A copy of the working tree, so that no stale build folder can hide a missing file."""
    source = tmp_path_factory.mktemp("source")
    for name in ("launcher", "policies"):
        litter = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
        shutil.copytree(ROOT / name, source / name, ignore=litter)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


@pytest.fixture
def python(tmp_path_factory):
    """A venv that sees this environment's packages, but does not run its editable hooks."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin/python"


def as_wheel(source):
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--message", "Source", cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_every_source_file_and_nothing_else(source):
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in PACKAGES.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    with ZipFile(as_wheel(source)) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == expected | {"mendrun.pth"}
    assert {"mendrun/policies/rules.yaml", "mendrun/report/templates/report.html"} <= names


@pytest.mark.parametrize("packaged", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.long)])
def test_an_install_keeps_torch_and_mends_the_main_job(trial, source, python, packaged):
    pip(python, "install", packaged(source), cwd=trial.dir)
    shutil.rmtree(source)

    found = origins(python, "mendrun", "torch", "launcher", "policies", cwd=trial.dir)
    assert Path(found["mendrun"]).is_relative_to(python.parents[1])
    assert found["torch"] == origins(sys.executable, "torch", cwd=trial.dir)["torch"]
    assert found["launcher"] is None and found["policies"] is None

    mendrun = python.with_name("mendrun")
    trial.write("overflow.py", (ROOT / "examples/overflow.py").read_text())
    job = f"{TWO_RANKS} overflow.py --precision fp16 --output_dir out"
    trial.write("train.sh", f"PYTHONPATH=. {python} -m torch.distributed.run {job}")
    summary = trial.run("exec bash train.sh", causes=["nonfinite", None], launcher=[mendrun])
    assert summary["verified"]
    assert summary["attempts"][1]["changes"] == ["--precision fp16 -> bf16"]
    assert summary["attempts"][1]["resumed_from"] == "out/step_30.pt"

    run(mendrun, "report", "run", "--html", "report.html", cwd=trial.dir)
    assert "step_30.pt" in (trial.dir / "report.html").read_text()
