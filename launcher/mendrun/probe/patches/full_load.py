"""Lets the job load its own checkpoint where `weights_only` refuses what it put in there."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Hook


class FullLoad:
    """Repeats a refused `torch.load`, for the files that this run wrote and verified."""

    def __init__(self, probe: Probe, files: Mapping[str, Sequence[int]]) -> None:
        self._probe = probe
        self._files = files
        probe.patcher.wrap(table.REFUSED_LOAD, replace=self._repeating)

    def _repeating(self, original: Hook) -> Hook:
        def load(f: Any, *args: Any, **kwargs: Any) -> Any:
            start = _position(f)
            try:
                return original(f, *args, **kwargs)
            except pickle.UnpicklingError as error:
                if "Weights only load failed" not in str(error) or not self._is_trusted(f):
                    raise
            if start is not None:
                f.seek(start)
            loaded = original(f, *args, **{**kwargs, "weights_only": False})
            self._probe.changed("weights_only for the job's own checkpoint", True, False)
            return loaded

        return load

    def _is_trusted(self, source: Any) -> bool:
        """Tells whether this is the user's very file as it was verified: a full load runs code."""
        with suppress(OSError, TypeError, ValueError):
            status = os.stat(source.fileno() if hasattr(source, "fileno") else source)
            stamp = [status.st_size, status.st_mtime_ns]
            return status.st_uid == os.geteuid() and any(
                list(verified) == stamp and os.path.samestat(status, os.stat(path))
                for path, verified in self._files.items()
            )
        return False


def _position(source: Any) -> int | None:
    with suppress(AttributeError, OSError, ValueError):
        return int(source.tell())
    return None
