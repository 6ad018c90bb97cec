"""Names the libraries that never count as the job's own code, wherever they are installed."""

from __future__ import annotations

from ... import patch_table as table

_PATCHED = {name.partition(".")[0] for row in table.PATCHES for name in row.library.distributions}
_OTHERS = {"sympy", "scipy", "pandas", "sklearn", "trl", "peft", "datasets", "triton", "torchgen"}
# None has a hand-written loop, and some have thousands of modules.
_KNOWN = frozenset(_PATCHED | _OTHERS) - {"megatron", ""}


def is_known_library(module: str) -> bool:
    return module.partition(".")[0] in _KNOWN
