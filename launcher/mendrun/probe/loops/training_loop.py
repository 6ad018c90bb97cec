"""What a rescue needs to know of a framework's training loop."""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from ..context import distributed_rank
from ..training.models import innermost

# The slots of a rank's random states. Slot 0 has the state at the step that is saved.
AT_ITERATOR, AT_FIRST_BATCH = 4, 5


class TrainingLoop(ABC):
    """One call of a framework's loop. It never keeps the trainer, or its memory, alive."""

    name: str
    resume_parameter: str
    own_random_states: Callable[[], Any]
    callbacks: tuple[str, ...] = ()  # those that were seen to add files to the job's own saves

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)
        self.rank = distributed_rank() or 0
        is_alone = distributed_rank() is None
        self.world_size: int = 1 if is_alone else sys.modules["torch.distributed"].get_world_size()

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    @abstractmethod
    def model(self) -> Any:
        """With its wrappers, such as DistributedDataParallel."""

    @property
    @abstractmethod
    def optimizers(self) -> list[Any]: ...

    @property
    @abstractmethod
    def folder(self) -> str:
        """Where the framework puts its checkpoints."""

    @property
    @abstractmethod
    def step(self) -> int:
        """As the framework counts."""

    @property
    @abstractmethod
    def is_stopping(self) -> bool:
        """Whether it will make no further step."""

    @abstractmethod
    def stop(self, has_begun: bool) -> None:
        """Have it make no further step, as a callback would."""

    @abstractmethod
    def objects(self) -> dict[str, Any]:
        """Those of the job's own that may hold state, such as its callbacks."""

    def lost_by_resume(self) -> str:
        """Says what the framework's resume has lost that the job goes by, if anything."""
        return ""

    @abstractmethod
    def position(self) -> Any:
        """The loop's counters. It is called on every step."""

    @abstractmethod
    def has_counted_step(self, since: Any) -> bool:
        """Whether the counters and the schedulers have followed the update after that position."""

    @abstractmethod
    def write(self, folder: str, position: Any, random: Any) -> str:
        """Returns the checkpoint's name.

        A rank that writes alone gets each rank's `random` states. When all write, it is None.
        """

    def gather_random_states(self) -> list[Any]:
        """A collective, for a framework that saves none itself."""
        states = [self.own_random_states()] * self.world_size
        if self.world_size > 1:
            sys.modules["torch.distributed"].all_gather_object(states, states[0])
        return states

    def host_objects(self) -> list[Any] | None:
        """Those with host state that a checkpoint has, if its Python can run past a collective."""
        return None

    def leaves_out(self, end: Any) -> str:
        """Work that is due at this StepEnd, and that a run resumed from it would not do."""
        return ""

    def uncalled(self) -> tuple[str, ...]:
        """The job's callbacks that a save of its own calls, and a rescue does not."""
        return ()

    def only_exits_on(self, handler: Any) -> bool:
        """Whether a signal's handler is the framework's own, and saves nothing."""
        return False

    def is_replicated(self) -> bool:
        """Whether each rank holds the whole state."""
        model = getattr(self.model, "_orig_mod", self.model)
        has_shards = any(hasattr(p, "_local_tensor") for p in model.parameters())
        has_shards |= any(hasattr(innermost(o), "consolidate_state_dict") for o in self.optimizers)
        if has_shards or hasattr(model, "save_checkpoint"):  # as DeepSpeed's engine has
            return False
        if isinstance(model, sys.modules["torch"].nn.parallel.DistributedDataParallel):
            return model.process_group.size() == self.world_size and not model.parameters_to_ignore
        return self.world_size == 1


def own_objects(candidates: Iterable[Any], frameworks: tuple[str, ...]) -> dict[str, Any]:
    """Without the framework's own, whose state is in its checkpoints or changes no result."""
    own = [each for each in candidates if not type(each).__module__.startswith(frameworks)]
    return {f":{type(each).__name__}": each for each in own}
