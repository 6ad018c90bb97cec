"""Resolves the table of patches, and runs a short rescue, on the oldest and the newest libraries.

Each set gets a virtual environment of its own. With their torch, those take several gigabytes.
"""

import argparse
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASES = {
    "oldest": {
        "torch": "==2.4.*",
        "transformers": "==4.46.*",
        "accelerate": "==1.1.*",
        "lightning": "==2.2.*",
        "setuptools": "<81",  # that Lightning imports pkg_resources
    },
    "newest": {"torch": "", "transformers": "", "accelerate": "", "lightning": ""},
}
TESTS = ["tests/probe/test_patch_table.py", "tests/probe/test_short_rescue.py"]
SHOW_VERSIONS = """
import importlib.metadata, sys
print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:]))
"""


def install(folder, releases, keeps_torch):
    """Returns the environment's Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=True)
        if keeps_torch:
            link_torch(Path(sysconfig.get_path("purelib", vars={"base": folder})))
    if keeps_torch:  # pinned, since an upgrade would remove files through the links
        releases = releases | {"torch": f"=={distribution('torch').version}"}
    wanted = [name + pin for name, pin in releases.items()]
    pip = [python, "-m", "pip", "install", "--quiet", "--upgrade"]
    subprocess.run([*pip, *wanted, "pytest", "pytest-timeout", "--editable", ROOT], check=True)
    return python


def link_torch(site_packages):
    torch = distribution("torch")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (site_packages / name).symlink_to(torch.locate_file(name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RELEASES)
    parser.add_argument("--keep-torch", action="store_true", help="use this Python's torch in both")
    parser.add_argument("--folder", type=Path, default=ROOT / "out" / "versions")
    args = parser.parse_args()
    failed = []
    for name in [args.only] if args.only else RELEASES:
        folder = args.folder.absolute() / (f"{name}-kept-torch" if args.keep_torch else name)
        python = install(folder, RELEASES[name], args.keep_torch)
        subprocess.run([python, "-c", SHOW_VERSIONS, *RELEASES[name]], check=True)
        if subprocess.run([python, "-m", "pytest", "-q", *TESTS], cwd=ROOT).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
