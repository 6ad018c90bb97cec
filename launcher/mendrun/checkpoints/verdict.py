"""What reading a checkpoint showed."""

from dataclasses import dataclass, field
from enum import Enum


class State(str, Enum):
    """Whether a checkpoint can be resumed from."""

    SOUND = "sound"  # whole and finite
    BROKEN = "broken"  # truncated, a shard missing or a checksum failed
    NONFINITE = "nonfinite"
    UNKNOWN = "cannot verify"


@dataclass(frozen=True)
class Verdict:
    """A checkpoint's state and contents. state.json stores it under these field names."""

    state: State
    reason: str = ""
    format: str = ""
    has_weights: bool = False
    has_optimizer: bool = False
    step: int | None = None
    # Set when the shards load only on this many ranks.
    world_size: int | None = None
    # Updates as the optimizer counted them; `step` falls back on this.
    optimizer_step: int | None = None
    # The tensors were taken for weights only because nothing else in the file is one.
    weights_guessed: bool = False
    # On a job of several nodes: a file that is not here, and has to be on another node's disk.
    lacks: str = ""
    # The name of the file whose absence makes the checkpoint broken.
    missing: str = ""
    # That of the largest weight. It tells a plain list of weights from predictions.
    largest_shape: tuple[int, ...] = field(default=(), compare=False)
