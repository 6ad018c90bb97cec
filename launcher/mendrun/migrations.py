"""Brings what earlier releases have stored into today's form: policies, state.json and modes.

No other module knows an old key. `tests/fixtures/` has the files of each release, frozen.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any


def migrate_policy(policy: dict[str, Any]) -> None:
    """Drop `spellings.pointers` from a policy file. A pointer is now known by what it holds."""
    programs = policy.get("programs")
    for section in (policy, *(programs.values() if isinstance(programs, dict) else ())):
        if isinstance(section, dict) and isinstance(section.get("spellings"), dict):
            section["spellings"].pop("pointers", None)


def migrate_state(state: dict[str, Any]) -> None:
    """Change the contents of a state.json in place. One of today's stays as it is."""
    for save in state.get("saves", ()):
        _samples_to_fingerprints(save)
        _shared_to_unseen(save)


def make_private(paths: Iterable[Path]) -> None:
    """Close a run's record to other users. Version 0.1.0 left its modes to the umask."""
    for path in paths:
        with suppress(OSError):
            path.chmod(0o700 if path.is_dir() else 0o600)


def _samples_to_fingerprints(save: dict[str, Any]) -> None:
    """Turn the few weights that version 0.1.0 kept into a fingerprint that has only those."""
    for rank, values in save.pop("samples", {}).items():
        fingerprint = {
            "optimizer": 0,
            "shapes": "",
            "dtypes": "",
            "checksum": "",
            "values": [],
            "leading": values,
            "has_state": False,
            "updates": 0,
        }
        save.setdefault("fingerprints", {})[rank] = [fingerprint]


def _shared_to_unseen(save: dict[str, Any]) -> None:
    """Name the other nodes' files in a shared folder, which version 0.1.0 listed as a whole."""
    for part in save.get("parts", ()):
        if part.pop("shared", False):
            names = {name: str(Path(part["path"], name)) for name in part["stamp"]}
            part["unseen"] = [name for name, file in names.items() if file not in save["files"]]
