"""Lists the moments that the probe's parts tell each other of, each with what a listener gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .protocol import Identity, Reply, RescueCommand

if TYPE_CHECKING:
    from .training.model_records import Model, OptimizerRecord
    from .training.script.call_stack import CallStack
    from .training.script.variables import Variables

Listener = TypeVar("Listener", bound=Callable[..., object])
Plain = Callable[[], object]
Tensor = Any
Optimizer = Any
OnError = Callable[[Callable[..., object], Exception], None]


class ProbeEvent(Generic[Listener]):
    """Calls its listeners in the order in which they came, and removes one that raises."""

    __slots__ = ("_on_error", "listeners")

    def __init__(self, on_error: OnError) -> None:
        self._on_error = on_error
        self.listeners: tuple[Listener, ...] = ()

    def listen(self, listener: Listener, first: bool = False) -> None:
        if listener not in self.listeners:
            self.listeners = (listener, *self.listeners) if first else (*self.listeners, listener)

    def remove(self, listener: Listener) -> None:
        """Removes a listener that is done, since each one on a step costs the job time."""
        self.listeners = tuple(each for each in self.listeners if each != listener)

    if TYPE_CHECKING:
        fire: Listener
    else:

        def fire(self, *args):
            for listener in self.listeners:
                try:
                    listener(*args)
                except Exception as error:  # whatever went wrong, it is not the job's problem
                    self._on_error(listener, error)
                    self.remove(listener)


class Subscriptions:
    """Holds several listeners that come and go together."""

    def __init__(self) -> None:
        self._pairs: list[tuple[ProbeEvent[Any], Any]] = []

    def add(self, event: ProbeEvent[Listener], listener: Listener) -> None:
        self._pairs.append((event, listener))

    def start(self) -> None:
        for event, listener in self._pairs:
            event.listen(listener)

    def stop(self) -> None:
        for event, listener in self._pairs:
            event.remove(listener)


class Events:
    """Has one event for each name below. `on_error` hears of a listener's error, or raises it."""

    # The process.
    forked: ProbeEvent[Plain]  # in the child
    rejoined: ProbeEvent[Plain]  # a forked child has connected, since it trains
    got_rank: ProbeEvent[Plain]  # a worker that was started before the rendezvous
    signalling: ProbeEvent[Callable[[int, int], object]]  # a pid and a signal
    uncaught: ProbeEvent[Callable[[BaseException], object]]
    crash: ProbeEvent[Plain]  # after `uncaught`, and before the crash is reported
    exit: ProbeEvent[Plain]
    leaves_group: ProbeEvent[Plain]
    nccl_failed: ProbeEvent[Plain]
    offering_rescue: ProbeEvent[Plain]  # after a failure, in a rescue's thread
    rescue_command: ProbeEvent[Callable[[RescueCommand], object]]  # in the thread for commands

    # Questions, whose listeners fill in the last argument.
    describe: ProbeEvent[Callable[[dict[str, Any]], object]]  # the fields of a Setup
    activity: ProbeEvent[
        Callable[[dict[str, int]], object]
    ]  # counts of work, in the stacks' thread
    tokenizers_wanted: ProbeEvent[Callable[[list[Any]], object]]
    token_wanted: ProbeEvent[Callable[[int, list[tuple[str, int]]], object]]

    # A training.
    optimizer_described: ProbeEvent[Callable[[Identity], object]]
    optimizer_joined: ProbeEvent[Callable[[OptimizerRecord], object]]  # it has a model now
    training_may_begin: ProbeEvent[Plain]
    loop_replaced: ProbeEvent[Plain]  # a framework's loop begins, so the one before it is history
    snapshot_restored: ProbeEvent[Plain]
    first_update: ProbeEvent[Plain]  # of the process
    replay_begins: ProbeEvent[Callable[[Model, Reply | None], object]]
    replay_wanted: ProbeEvent[Plain]
    variables_read: ProbeEvent[Callable[[CallStack, Variables], object]]

    # A step, in order.
    batch_loaded: ProbeEvent[Callable[[Any, Any], object]]  # a DataLoader's iterator, and the batch
    backward: ProbeEvent[
        Callable[[Tensor, bool], object]
    ]  # the first: its root, and if that is scaled
    micro_batch: ProbeEvent[Callable[[Tensor], object]]  # the root of each backward pass
    loss: ProbeEvent[
        Callable[[Tensor, bool], object]
    ]  # unscaled, and whether it may be the loss at all
    nonfinite_loss: ProbeEvent[Callable[[Tensor], object]]
    about_to_update: ProbeEvent[Plain]  # through a loss scaler or DeepSpeed
    changing_weights: ProbeEvent[Plain]  # an optimizer without a closure is called
    waiting_for_gpu: ProbeEvent[Plain]  # again and again, while Python is a whole update ahead
    updating: ProbeEvent[Callable[[Optimizer], object]]
    loss_is_void: ProbeEvent[Plain]  # a remedy skips this step
    update_dropped: ProbeEvent[Plain]  # a remedy drops this non-finite update
    updated: ProbeEvent[Callable[[Optimizer], object]]
    stepped: ProbeEvent[Plain]
    step_repeated: ProbeEvent[Plain]  # instead of all these, on the way to a snapshot
    bad_steps: ProbeEvent[Callable[[int], object]]  # how many in a row had no finite loss

    # Files.
    opened: ProbeEvent[Callable[[Any], object]]  # for reading, before the first update
    read: ProbeEvent[Callable[[str], object]]  # a file of tensors
    loaded_resume_point: ProbeEvent[Callable[[Any], object]]  # what one of its files held
    changing_file: ProbeEvent[Callable[[str], object]]  # one that exists
    appending: ProbeEvent[Callable[[str], object]]  # to a file that exists
    # A file that exists is truncated (True), or has another renamed to it.
    replacing_file: ProbeEvent[Callable[[str, bool], object]]
    removing: ProbeEvent[Callable[[str], object]]  # a file, or a folder with all that is in it
    making_folder: ProbeEvent[Callable[[str], object]]  # it may exist already
    file_event: ProbeEvent[Callable[[str], object]]  # the path of each entry in the ledger
    writing: ProbeEvent[Plain]  # the training thread takes a state, or writes a file
    may_be_saving: ProbeEvent[Callable[[bool, Model | None], object]]  # whether a state was taken
    saving: ProbeEvent[Callable[[Model], object]]
    locating_loop: ProbeEvent[Callable[[Model], object]]

    def __init__(self, on_error: OnError) -> None:
        for name in Events.__annotations__:
            setattr(self, name, ProbeEvent(on_error))
