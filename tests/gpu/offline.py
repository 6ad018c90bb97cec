"""`make gpu-wheels` and `make test-gpu`: the GPU tests on a machine with no network.

This runs on the machine's own Python, so it imports only the standard library.
"""

import argparse
import ast
import importlib.metadata
import importlib.util
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".gpu-wheels"
WITH_TORCH = ("torch", "jinja2")
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 29))]
PARTS = {
    "1": ["-m", "gpu and not gpu_alone", "-n", "logical", "--maxprocesses=16", "--dist=worksteal"],
    "2": ["-m", "gpu_alone"],
}
SECONDS_A_TEST = 240
SECONDS_TO_STOP = 20
NO_TEST_RAN = 5  # pytest's exit code


def requirements():
    project = (ROOT / "pyproject.toml").read_text()  # Python 3.10 has no tomllib
    listed = ast.literal_eval(re.search(r"(?ms)^dependencies = (\[.*?^\])", project)[1])
    wanted = [text for text in listed if re.match(r"[\w.-]+", text)[0] not in WITH_TORCH]
    return [*wanted, "pytest>=7", "pytest-timeout", "pytest-xdist"]


def fetch(version):
    # pip judges a requirement's markers by the Python that it runs on, not by the target.
    backports = ["exceptiongroup", "tomli"] if version == "3.10" else []
    target = [f"--python-version={version}", *(f"--platform={name}" for name in PLATFORMS)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", *target]
    shutil.rmtree(WHEELS, ignore_errors=True)
    subprocess.run([*pip, "--dest", WHEELS, *requirements(), *backports], check=True)
    sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
    print(f"{len(sizes)} wheels for Python {version}, {sum(sizes) / 2**20:.1f} MiB, in {WHEELS}")


def pins():
    """Keep pip from hiding a package of the machine's behind a wheel."""
    for wheel in WHEELS.glob("*.whl"):
        name = wheel.name.partition("-")[0]
        if name != "typing_extensions":  # pydantic wants the newest, which serves torch as well
            with suppress(importlib.metadata.PackageNotFoundError):
                yield f"{name}=={importlib.metadata.version(name)}\n"


def make_venv(folder):
    """Returns the Python of a venv that has the machine's packages and this checkout's mendrun."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    (packages,) = folder.glob("lib/python*/site-packages")

    # Unlike `system_site_packages`, this works where the machine's Python is itself a venv.
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in sys.path if path in sites]
    (packages / "machine.pth").write_text("".join(lines))

    # Copied as a wheel lays it out, since a build would need a recent setuptools.
    shutil.copytree(ROOT / "launcher/mendrun", packages / "mendrun")
    shutil.copytree(ROOT / "policies", packages / "mendrun/policies")
    shutil.copy(ROOT / "launcher/mendrun.pth", packages)
    subprocess.run([python, "-m", "compileall", "-q", packages / "mendrun"], check=True)

    torchrun = python.with_name("torchrun")  # the machine's own would start the machine's Python
    torchrun.write_text(f"#!{python}\nfrom torch.distributed.run import main\nmain()\n")
    torchrun.chmod(0o755)
    return python


def install_wheels(python):
    constraints = python.with_name("pins.txt")
    constraints.write_text("".join(pins()))
    # The machine's pip settings could name another place to install in, or to install from.
    pip = [python, "-m", "pip", "--isolated", "install", "--quiet", "--no-index"]
    pip += ["--no-warn-script-location", "--find-links", WHEELS, "--constraint", constraints]
    env = os.environ | {"PIP_CONFIG_FILE": os.devnull}
    if subprocess.run([*pip, *requirements()], env=env).returncode:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            "No GPU test ran: a package is missing or too old. Run `make gpu-wheels "
            f"GPU_PYTHON={version}` where there is a network, and bring {WHEELS.name}/ along."
        )


def bytecode_variables(python):
    """An image without bytecode would compile torch in each of several hundred processes."""
    if os.path.exists(importlib.util.find_spec("torch").cached):
        return {}
    return {"PYTHONPYCACHEPREFIX": str(python.parents[1] / "cache"), "PYTHONDONTWRITEBYTECODE": ""}


def run_part(python, part, results, arguments, deadline):
    """Returns pytest's exit code."""
    stem = results / f"part-{part}"
    for suffix in (".md", ".xml", ".zip"):
        stem.with_suffix(suffix).unlink(missing_ok=True)
    command = [python, "-m", "pytest", "-v", "tests/gpu", *PARTS[part]]
    command += [f"--timeout={SECONDS_A_TEST}", f"--basetemp={python.parents[2] / part}"]
    command += [f"--gpu-results={stem}", f"--junitxml={stem}.xml", "-o", "junit_family=legacy"]
    env = os.environ | {"PYTHONUNBUFFERED": "1"} | bytecode_variables(python)
    pytest = subprocess.Popen([*command, *arguments], cwd=ROOT, env=env, stdin=subprocess.DEVNULL)
    with suppress(subprocess.TimeoutExpired):
        return pytest.wait(deadline - SECONDS_TO_STOP - time.monotonic())
    print(f"\nPart {part} is out of time.", flush=True)
    pytest.send_signal(signal.SIGINT)  # it ends its jobs and writes its results
    with suppress(subprocess.TimeoutExpired):
        pytest.wait(SECONDS_TO_STOP)
    pytest.kill()
    return 1


def run_parts(parts, results, limit, arguments):
    if not importlib.util.find_spec("torch"):
        sys.exit(f"No GPU test ran: {sys.executable} has no torch. Name another with PYTHON=.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # pytest would inherit SIG_IGN
    results.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    codes = set()
    with tempfile.TemporaryDirectory(prefix="gpu", ignore_cleanup_errors=True) as folder:
        python = make_venv(Path(folder, "venv"))
        install_wheels(python)
        for part in parts:
            codes.add(run_part(python, part, results, arguments, began + limit))
            began = time.monotonic()
    if codes == {NO_TEST_RAN}:
        sys.exit(f"No GPU test ran. The reasons are above, and in {results}.")
    print(f"The results are in {results}.")
    sys.exit(1 if codes - {0, NO_TEST_RAN} else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fetch", metavar="PYTHON_VERSION", help="only fetch the wheels")
    parser.add_argument("--part", choices=["", *PARTS], default="")
    parser.add_argument("--results", type=Path)
    parser.add_argument("--limit", type=float, help="seconds for each part")
    parser.add_argument("pytest", nargs="*", help="pytest's arguments, after --")
    args = parser.parse_args()
    if args.fetch:
        fetch(args.fetch)
    else:
        run_parts(args.part or PARTS, args.results.resolve(), args.limit, args.pytest)
