"""Defines the report that each node keeps up to date, and the order that the leader answers."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

# "save": at an agreed step, and training goes on. "stop": the same, before the job ends.
# "now": from the state that the ranks have, since they may never finish another step.
SaveMode = Literal["save", "stop", "now"]
Stage = Literal[
    "offer",  # each node says what its ranks can save
    "prepare",  # each makes the folder
    "write",  # the chosen ranks save
    "verify",  # the files are read, while the ranks train on
    "done",
    "dropped",
]
URGENCY: dict[SaveMode | None, int] = {None: 0, "save": 1, "stop": 2, "now": 3}
NOTHING_NEW = "no step was made since the last checkpoint"


@dataclass(frozen=True)
class Offer:
    """Says what the ranks of one node can save."""

    ranks: int  # how many of them can
    world_size: int
    step: int  # the furthest that one has finished
    rank: int  # the lowest that has
    step_end: int = 0  # the first at which all of them can still save
    is_replicated: bool = False
    error: str = ""  # set if all have raised one exception at one place and step
    callbacks: tuple[str, ...] = ()  # the job's that add files to its checkpoints


@dataclass(frozen=True)
class RescueReport:
    """Says what one node asks for, and how far it has come with the order."""

    is_away: bool = True  # it runs no attempt
    asks_for: SaveMode | None = None
    number: int = 0  # of the last order that it has seen
    finished: Stage | None = None  # of that order
    offer: Offer | None = None
    saved_step: int = 0  # the newest that it knows a checkpoint of
    problem: str = ""
    in_memory: bool = False  # it asks for a timed save that is kept there
    vetoes: bool = False  # the problem rules out every other node's state too


@dataclass(frozen=True)
class RescueOrder:
    """Describes the rescue that is under way, or else the last one."""

    number: int = 0
    name: Annotated[str, Field(pattern=r"^[0-9a-f]{0,16}$")] = ""  # of its folder
    mode: SaveMode = "save"
    stage: Stage = "done"
    step: int = 0
    step_end: int = 0
    writer: int | None = None  # the rank that writes alone
    callbacks: tuple[str, ...] = ()
    problem: str = ""
    in_memory: bool = False

    @property
    def is_over(self) -> bool:
        return self.stage in ("done", "dropped")
