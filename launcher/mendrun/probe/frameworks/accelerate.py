"""accelerate: the precision that a script passes to Accelerator."""

from __future__ import annotations

from .. import patch_table as table
from ..context import Probe
from ..options.framework_settings import expose


def hook_accelerate(probe: Probe) -> None:
    expose(probe, table.NEW_ACCELERATOR, "Accelerator", "mixed_precision")
