"""Takes checksums of the weights that DistributedDataParallel keeps equal on all ranks.

Often only one rank saves, so the others cannot know of a save. Every rank therefore counts its
updates, and all take their checksums at the same counts, as the next backward pass begins.
"""

from __future__ import annotations

import sys
import time
import weakref
from binascii import crc32
from contextlib import suppress
from itertools import islice
from typing import Any

from .. import device
from .. import patch_table as table
from ..context import Probe
from ..hooks import Call
from ..protocol import CHECKSUM_DIGITS, ReplicaChecksums, ReplicaWeights
from ..training.fingerprint import sum_of_bits
from ..training.model_records import Model
from ..training.models import Models
from ..training.script.variables import digest
from .peers import group_name

_EARLY_STEPS = 200
_EARLY_PERIOD = 10
_PERIOD = 100
_LONG_PERIOD = 500
_CHEAP_SECONDS = 0.001  # a check that takes longer is made only once in the long period
_MOST_WEIGHTS = 4096
_MOST_REPLICAS = 16
# After these communication hooks, every rank has the same gradients.
_EQUALISING_HOOKS = ("default_hooks", "powerSGD_hook")


class Replica:
    """One DistributedDataParallel. It keeps neither that nor its weights alive."""

    def __init__(self, wrapper: Any, number: int) -> None:
        self.wrapper = weakref.ref(wrapper)
        weights = _shared_weights(wrapper)
        self.weights = tuple(weights)  # their names
        self.sizes = {weight.numel() for weight in weights.values()} - {1}
        self.total = sum(weight.numel() for weight in weights.values())
        self.name = digest((group_name(wrapper.process_group), number, self.weights))
        self.model: Model | None = None  # whose steps it counts
        self.has_synced = False  # a forward pass has asked for that since the last update
        self.was_synced = True  # the last update
        self.synced = self.unsynced = 0  # updates
        self.is_due = False
        self.is_local = False  # the script lets the ranks differ on purpose
        self.seconds = 0.0  # that the last check took
        self.unread: tuple[ReplicaChecksums, device.LateIntegers] | None = None

    def count_update(self) -> None:
        """Counts an update, and notes whether a check is due.

        Ranks with different periods still share the longest.
        """
        self.was_synced = self.has_synced
        self.has_synced = False
        self.synced += self.was_synced
        self.unsynced += not self.was_synced
        count = self.synced + self.unsynced + 1  # of the step that comes next
        if count % _EARLY_PERIOD == 0:
            period = _PERIOD if self.seconds < _CHEAP_SECONDS else _LONG_PERIOD
            self.is_due |= count <= _EARLY_STEPS or count % period == 0


class Replicas:
    """Hooks DistributedDataParallel, and looks out for signs that its ranks differ on purpose."""

    def __init__(self, probe: Probe, models: Models) -> None:
        self._probe = probe
        self._models = models
        self._replicas: dict[int, Replica] = {}  # by the id of a wrapper that is alive
        self._made = 0
        self._watches_collectives = False
        probe.patcher.wrap(table.REPLICA_FORWARD, before=self._forward)
        probe.patcher.wrap(table.NEW_REPLICA, after=self._adopt)

    def _forward(self, call: Call) -> None:
        wrapper = call.args[0]
        replica = self._replicas.get(id(wrapper))
        if replica and wrapper.require_backward_grad_sync:
            replica.has_synced |= sys.modules["torch"].is_grad_enabled()

    def _adopt(self, call: Call, _: None) -> None:
        wrapper = call.args[0]
        if wrapper.process_group.size() > 1 and len(self._replicas) < _MOST_REPLICAS:
            self._made += 1
            self._replicas[id(wrapper)] = Replica(wrapper, self._made)
            weakref.finalize(wrapper, self._replicas.pop, id(wrapper), None).atexit = False
            self._probe.events.stepped.listen(self._stepped)
            self._probe.events.saving.listen(self._saving)

    def _stepped(self) -> None:
        for replica in list(self._replicas.values()):
            if replica.has_synced or replica.model is None:
                replica.model = self._models.current
            elif replica.model is not self._models.current:
                continue  # an earlier training's, which Python has yet to collect
            replica.count_update()
            if not replica.was_synced:
                self._watch_collectives()
            if replica.is_due:
                self._probe.events.backward.listen(self._backward)
            if replica.unread and not device.is_capturing():
                self._send(replica)

    def _saving(self, model: Model) -> None:
        """Has the ranks compared right after a save, where every rank takes part in it."""
        self._probe.events.backward.listen(self._backward)
        for replica in list(self._replicas.values()):
            replica.is_due |= replica.model is model

    def _backward(self, *_: Any) -> None:
        """Takes the checksums that are due.

        At the update, a save may have swapped the weights, and some optimizers share them only
        later.
        """
        self._probe.events.backward.remove(self._backward)
        for replica in list(self._replicas.values()):
            is_due = replica.is_due
            replica.is_due = False
            if is_due and not replica.unread:
                self._check(replica)

    def _watch_collectives(self) -> None:
        """Hooks the function by which torch checks the tensor of each all_reduce and broadcast."""
        if not self._watches_collectives:
            self._watches_collectives = True
            self._probe.patcher.wrap(table.EXCHANGED_TENSOR, after=self._exchanged)

    def _exchanged(self, call: Call, _: None) -> None:
        """Notices local SGD, where a script syncs no gradients and exchanges whole weights."""
        size = call.args[0].numel()
        for replica in list(self._replicas.values()):
            is_weight = size in replica.sizes or size >= replica.total
            # After a forward pass that syncs, these are gradients in a communication hook.
            if is_weight and not (replica.was_synced or replica.has_synced or replica.is_local):
                replica.is_local = True
                self._check(replica)  # the job may end before the next check

    def _check(self, replica: Replica) -> None:
        wrapper: Any = replica.wrapper()
        link = self._probe.link
        began = time.perf_counter()
        moment = (replica.synced, replica.unsynced)
        step = self._probe.step
        message = ReplicaChecksums(replica.name, moment, step, "", replica.was_synced)
        if replica.is_local or _lets_ranks_differ(wrapper):
            return link.offer(message)
        weights = dict(wrapper.module.named_parameters())
        tensors = device.readable([weights[name] for name in replica.weights if name in weights])
        if not tensors or len(tensors) != len(replica.weights):
            return None
        if not replica.seconds:
            link.send(ReplicaWeights(replica.name, replica.weights))
        with suppress(RuntimeError):  # the job will meet a CUDA error by itself
            replica.unread = message, device.LateIntegers([sum_of_bits(t).long() for t in tensors])
        replica.seconds = time.perf_counter() - began
        return None

    def _send(self, replica: Replica) -> None:
        assert replica.unread is not None
        message, late = replica.unread
        with suppress(RuntimeError):
            if (sums := late.read()) is not None:
                replica.unread = None
                digits = (f"{crc32(b'%d' % each):08x}"[:CHECKSUM_DIGITS] for each in sums)
                self._probe.link.offer(message._replace(checksums="".join(digits)))


def _shared_weights(wrapper: Any) -> dict[str, Any]:
    """Names the weights that all ranks keep equal.

    An embedding with `max_norm` rescales the rows that each rank happens to look up.
    """
    module = wrapper.module
    ignored = wrapper.parameters_to_ignore
    rescaling = (each for each in module.modules() if vars(each).get("max_norm") is not None)
    rescaled = {id(weight) for each in rescaling for weight in each.parameters()}
    shared = (
        (name, weight)
        for name, weight in module.named_parameters()
        if weight.requires_grad and weight.is_floating_point() and weight.numel()
        if not (name in ignored or f".{name}" in ignored or id(weight) in rescaled)
    )
    return dict(islice(shared, _MOST_WEIGHTS))


def _lets_ranks_differ(wrapper: Any) -> bool:
    """Tells whether the ranks may differ by design.

    With `join`, a rank that runs out of data stops its updates until the others are done.
    """
    hooks = (getattr(hook, "__module__", "") or "" for hook, _ in wrapper._comm_hooks)
    return wrapper._join_config.enable or not all(h.endswith(_EQUALISING_HOOKS) for h in hooks)
