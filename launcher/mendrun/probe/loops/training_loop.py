"""Says what a training loop must offer in order to be saved and restored at any step."""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..capabilities import Capability
from ..context import distributed_rank, distributed_world_size
from ..training.models import innermost
from .settings import layer_settings

_OPTIMIZER_BYTES = 12  # for each trained weight: Adam's two moments, and a copy in fp32


class CannotRescue(Exception):
    """The live state cannot be saved. The message says why."""


class StepEnd(NamedTuple):
    """A moment at which the state is that of a finished step."""

    step: int  # as the probe counts
    position: Any  # as the loop does
    is_over: bool = True  # or else the step's callbacks, evaluation or save are still to end


class SaveRequest(NamedTuple):
    """What `write` is to save, and where."""

    folder: str
    end: StepEnd
    # A rank that writes alone gets the random states of every rank. When all write, it is None.
    random_by_rank: list[Any] | None
    own_random: Callable[[], Any]  # reads this rank's
    callbacks: tuple[str, ...]  # those that were seen to add files to the job's own saves
    is_at_once: bool = False  # the training thread may have gone into the next step
    has_run_ahead: bool = False  # and through its update, which the GPU has not begun
    copy_later: Callable[[Any], None] | None = None  # takes a snapshot's PendingCopy


class WrittenSave(NamedTuple):
    """What `write` has made."""

    name: str  # of the checkpoint, in the folder
    leaves_out: str = ""  # work that is due at that step, and that a resumed run will not do
    uncalled: tuple[str, ...] = ()  # the job's callbacks that its own saves call, and this did not
    forgets: str = ""  # state of the job's that it lacks
    repeated_steps: int = 0  # of the training before a snapshot's loop


class TrainingLoop(ABC):
    """Stands for one call of a loop. It never keeps the trainer, or its memory, alive.

    `write` does the work. The other members only say where the loop is.
    """

    name: str
    resume_parameter: str
    snapshots_of = ""  # names a hand-written loop

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)
        self.rank = distributed_rank() or 0
        self.world_size = distributed_world_size()

    @abstractmethod
    def write(self, request: SaveRequest) -> WrittenSave:
        """Writes a checkpoint that the job's own loader accepts. It may run in any thread."""

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    @abstractmethod
    def model(self) -> Any:
        """Returns the model with its wrappers, such as DistributedDataParallel."""

    @property
    def optimizers(self) -> list[Any]:
        return []

    @property
    @abstractmethod
    def folder(self) -> str:
        """Says where the framework puts its checkpoints."""

    @abstractmethod
    def position(self) -> Any:
        """Returns the loop's counters. It is called on every step."""

    @abstractmethod
    def has_counted_step(self, since: Any) -> bool:
        """Tells whether the counters and schedulers have followed the update after a position."""

    def host_objects(self) -> list[Any] | None:
        """Lists the objects whose host state is saved, if Python can run past a collective."""
        return None

    def only_exits_on(self, handler: Any) -> bool:
        """Tells whether a signal's handler is the framework's own, and saves nothing."""
        return False

    def size(self) -> int:
        """Says how many bytes a checkpoint has, roughly."""
        size = 0
        for weight in self.model.parameters():
            each = weight.element_size() + _OPTIMIZER_BYTES * weight.requires_grad
            size += each * getattr(weight, "ds_numel", weight.numel())
        return size

    def is_replicated(self) -> bool:
        """Tells whether each rank holds the whole state."""
        return not self.has_sharded_optimizer and self.holds_all_of(self.model)

    @property
    def has_sharded_optimizer(self) -> bool:
        return any(hasattr(innermost(each), "consolidate_state_dict") for each in self.optimizers)

    def holds_all_of(self, model: Any) -> bool:
        model = getattr(model, "_orig_mod", model)
        has_shards = any(hasattr(p, "_local_tensor") for p in model.parameters())
        if has_shards or hasattr(model, "save_checkpoint"):  # as DeepSpeed's engine has
            return False
        if isinstance(model, sys.modules["torch"].nn.parallel.DistributedDataParallel):
            return model.process_group.size() == self.world_size and not model.parameters_to_ignore
        return self.world_size == 1


class FrameworkLoop(TrainingLoop):
    """Stands for a framework's loop, which loads its own checkpoints."""

    @abstractmethod
    def restore(self, checkpoint: str | None, has_ended: bool) -> None:
        """Puts back what that loader leaves out, just before the first step.

        `checkpoint` is the one that mendrun has handed to this loop, if any. With `has_ended`, the
        training was over at that checkpoint, so no step follows.
        """

    @property
    @abstractmethod
    def step(self) -> int:
        """Returns the step as the framework counts."""

    @property
    @abstractmethod
    def is_stopping(self) -> bool:
        """Tells whether it will make no further step."""

    @abstractmethod
    def stop(self, has_begun: bool) -> None:
        """Has it make no further step, as a callback would."""

    @abstractmethod
    def objects(self) -> dict[str, Any]:
        """Names the job's own objects that may hold state, such as its callbacks."""

    def settings(self) -> dict[str, str]:
        """Gives the settings that decide the training, and that its checkpoints leave out."""
        trainer = self.trainer
        if trainer is None:
            return {}
        return {**layer_settings(self.model), **self._trainer_settings(trainer)}

    def _trainer_settings(self, trainer: Any) -> dict[str, str]:
        return {}

    def lost_by_resume(self) -> str:
        """Says what the framework's resume has lost that the job goes by, if anything."""
        return ""


class FollowedLoop(FrameworkLoop):
    """Stands for a framework's loop of which snapshots are taken too."""

    snapshots_capability: Capability
    members: Mapping[str, tuple[str, ...] | None]  # to look into, by a class; None is all of them
    kept: Collection[
        str
    ]  # the trainer's members, and the classes, whose state its checkpoints have
    own_names: Collection[str] = ()  # that the framework's class uses, and no subclass has added
    variables_of_first_start: Mapping[str, Any] = {}  # in the frame of its outer loop
    can_count_skipped = False  # it can tell how many batches its own resume has passed over
    is_check_due = False  # before its loop, as Lightning's sanity check
    has_stateful_loader = False  # whose position its checkpoints have

    @abstractmethod
    def methods_with_loops(self) -> list[tuple[Any, int]]:
        """Lists those that loop over its epochs and its steps, each with the loops' depth."""

    @abstractmethod
    def roots(self) -> dict[str, Any]:
        """Names the `model`, without its wrappers, and the `trainer`."""

    @property
    def forgets_data(self) -> bool:
        """Tells whether its own resume may come to other samples, whatever the job's state."""
        return False

    def skipped_batches(self, variables: Mapping[str, Any]) -> int:
        """Reads from the frame of its outer loop how many its own resume passes over."""
        return 0

    def rewind(self) -> None:
        """Has it begin as at the first launch, although it has loaded a checkpoint."""

    def arrived(self) -> None:
        """Notes that a snapshot has been restored."""


def own_objects(candidates: Iterable[Any], frameworks: tuple[str, ...]) -> dict[str, Any]:
    """Names these objects, without the framework's own, whose state it saves or does not need."""
    own = [each for each in candidates if not type(each).__module__.startswith(frameworks)]
    return {f":{type(each).__name__}": each for each in own}
