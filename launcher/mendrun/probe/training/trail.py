"""Records the trail: a training's first steps, and the steps after each thing that it writes.

Any write may be a save, in a format that mendrun cannot read. Other steps cost nothing here.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from .. import device, protocol
from ..allowance import Allowance
from ..context import Probe
from ..events import Subscriptions
from ..frames import user_frames
from ..protocol import NONE, TRAIL_STEPS, Reply, TrailStep
from .data.first_input import FirstInput
from .data.position import DataPosition
from .digests import Inputs, LateValues, Queued, as_digest, as_floats, mean_size, sample, spread
from .identity import sampled_weights
from .model_records import Model, OptimizerRecord
from .models import Models, parameters_of
from .schedules import Schedules
from .script.call_stack import CallStack, current_stack
from .script.steering import copies_for_later, steering_names
from .script.variables import Variables, global_generators

_MOST_LOSSES = 512
_MOST_RATES = 16
_GRADIENT_VALUES = 8
_MOST_THROWAWAY_STEPS = 100
_COMPUTE_SECONDS = 2.0  # for which a rescue waits until the GPU has come to a loss


class StepUnderWay(NamedTuple):
    """What there is of a step before its update, for the trail of a rescue."""

    samples: Queued
    loaded: Inputs | None
    losses: list[Queued]
    data: protocol.DataPass | None


class TrailDraft:
    """A TrailStep whose numbers may still be on a GPU."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.values = LateValues()
        self.passes = 0
        self.stack = CallStack([], {})
        self.owners: dict[str, type] = {}  # of its variables
        self.bounds: dict[Any, str] = {}  # of each of its loops

    def add_inputs(self, samples: dict[str, Any]) -> None:
        for name, values in samples.items():
            self.values.add_digest(name, [values])

    def finished(self, wait: bool) -> TrailStep | None:
        values = self.values.read(wait)
        if values is None:
            return None

        def named(kind: str) -> dict[str, list[int]]:
            names = (name for name in values if name.startswith(f"{kind} "))
            return {name.partition(" ")[2]: values[name] for name in names}

        def digests(kind: str) -> dict[str, str]:
            return {name: as_digest(each) for name, each in named(kind).items()}

        return TrailStep(
            inputs=digests("input"),
            first_sample=digests("sample"),
            copies=digests("copy"),
            tensors=digests("tensor"),
            tensor_sizes={name: as_floats(each)[0] for name, each in named("size").items()},
            weights=as_digest(values.get("weights", ())),
            losses=as_floats(values.get("losses", ())),
            gradients=as_floats(values.get("gradients", ())),
            **self.fields,
        )


class TrailRecorder:
    """Listens to the steps only while it records."""

    def __init__(self, probe: Probe, models: Models, position: DataPosition) -> None:
        self._probe = probe
        self._models = models
        self._schedules = Schedules(probe)
        self.data = position
        self._first_input = FirstInput(probe)
        self._saves = Allowance(most=200, refill_seconds=1)
        self._other_writes = Allowance()
        self._draft = TrailDraft()
        self._unread: list[TrailDraft] = []
        self._until: dict[Model, int] = {}  # the last step to record after a write
        self._opening_steps = TRAIL_STEPS  # still to record, since a training may have begun
        self._marked: tuple[Any, ...] = ()
        self._random_at_start: dict[str, str] = {}
        self._generators_at_start: dict[str, str] = {}
        self._drew_at_start = self._has_sent_state = False
        self._gpu: Any = None
        self._last_loop = ""  # of a recorded step
        # A framework gives these, since its loop's own variables are its business.
        self.objects: Callable[[], dict[str, Any]] | None = None
        self.settings: Callable[[], dict[str, str]] = dict
        self.lost_by_resume: Callable[[], str] = str  # a snapshot's resume gives this too
        # What a hand-written loop gives its model is not kept on every step. These stand for it.
        self.first_loaded: Inputs | None = None  # from a DataLoader, since the last head
        self.losses_under_way: Callable[[], list[Queued]] = list
        self._updates_at_head = -1  # the last at which a step had ended
        self._of_other_models = 0  # as many of those updates
        self._is_shared = False  # several models made a step in the pass before it
        self._batch: tuple[int, Inputs] | None = None  # the first after that many updates
        # Where a collective may come to block the stream, no kernel could sample the batch later.
        self.early_gpus: list[Any] = []
        self._early: Queued | None = None
        self._step_listeners = Subscriptions()
        self._step_listeners.add(probe.events.loss, self._note_pass)
        self._step_listeners.add(probe.events.updating, self._note_update)
        self._step_listeners.add(probe.events.updated, self._drop_other_s_passes)
        self._step_listeners.add(probe.events.stepped, self._end_step)
        probe.hooks.on_import("torch", lambda _: self._listen())
        probe.events.training_may_begin.listen(self._begin_training)
        probe.events.may_be_saving.listen(self.note_write)
        probe.events.replay_begins.listen(self._begin_replay)
        probe.events.replay_wanted.listen(self._send_replay)
        probe.events.crash.listen(self._send_finished)
        probe.events.exit.listen(self._finish)

    def _begin_training(self) -> None:
        self._random_at_start = global_generators()
        self._generators_at_start = Variables(self.objects()).generators if self.objects else {}
        self._opening_steps = TRAIL_STEPS
        self._draft = TrailDraft()
        self._first_input.take()
        self._listen()

    def _listen(self) -> None:
        self._step_listeners.start()
        if self.objects is None and not self._draft.passes:
            self._first_input.watch()

    # One step.

    def note_batch(self, batch: Any) -> None:
        """Keeps a framework's batch on every step, since any may be under way at a failure."""
        if self._batch is None or self._batch[0] != self._probe.updates:
            self._batch = (self._probe.updates, Inputs(batch))
            if gpus := self.early_gpus:
                self._early = Queued(self._batch[1].samples(), device.record_events(gpus))

    def note_head(self, is_first: bool = False) -> None:
        """Notes a head of a hand-written loop, at which a step has ended."""
        self.first_loaded = None
        self._updates_at_head = updates = self._probe.updates
        others = updates - self._probe.step
        self._is_shared = others != self._of_other_models and not is_first
        self._of_other_models = others

    def drop_batch(self) -> None:
        self._batch = self._early = None
        self.early_gpus = []

    def _early_samples(self) -> Queued | None:
        if not (self._early and self._batch and self._batch[0] == self._probe.updates):
            return None
        kept = self._batch[1].unchanged()
        samples = {n: each for n, each in self._early.value.items() if n.partition(" ")[2] in kept}
        return self._early._replace(value=samples)

    def _batch_samples(self) -> dict[str, Any]:
        """Samples the batch of the step under way."""
        batch = self._first_input.take()
        if self._batch and self._batch[0] == self._probe.updates:
            batch = self._batch[1]
        return batch.samples() if batch else {}

    def step_under_way(self) -> StepUnderWay:
        losses = self.losses_under_way()[:_MOST_LOSSES]
        samples = self._early_samples() or Queued(self._batch_samples(), [])
        return StepUnderWay(samples, self.first_loaded, losses, self.data.after_step())

    def _note_pass(self, loss: Any, may_be_loss: bool) -> None:
        draft = self._draft
        draft.passes += 1
        if draft.passes == 1:
            self._gpu = loss.device if loss.is_cuda else None
            draft.add_inputs(self._batch_samples())
            draft.add_inputs({} if self._probe.updates else _loaded_samples(self.first_loaded))
            draft.fields["data"] = self.data.in_step()
            self._look(draft)
        elif draft.passes == 2:
            random = draft.fields.get("random", {})
            now = global_generators(self._gpu).items()
            draft.fields["draws_in_step"] = any(random.get(name) != state for name, state in now)
        if may_be_loss and draft.passes <= _MOST_LOSSES and loss.numel() == 1:
            for readable in device.readable([loss]):
                draft.values.add_floats("losses", readable)

    def _look(self, draft: TrailDraft) -> None:
        """Notes the variables, the settings and the random state."""
        stack = current_stack() if self.objects is None else CallStack([], self.objects())
        optimizers = _optimizers(self._models.records.values())
        named = {**stack.variables, **self._schedules.by_metric(optimizers)}
        trained = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        variables = Variables(named, trained)
        for name, tensors in variables.copies.items():
            draft.values.add_digest(f"copy {name}", tensors)
        for name, tensor in variables.others.items():
            draft.values.add_digest(f"tensor {name}", [tensor])
            if tensor.is_cuda:
                draft.values.add_floats(f"size {name}", mean_size(tensor))
        draft.fields["needed_later"] = copies_for_later(stack, variables)
        random = {**variables.generators, **global_generators(self._gpu)}
        draft.fields.update(variables=variables.numbers | variables.holders, random=random)
        draft.fields.update(
            iterators=variables.iterators,
            passes=self.data.open_passes(),
            slow_passes=self.data.open_passes(only_slow=True),
        )
        settings = draft.fields["settings"] = self.settings() if self.objects else {}
        # Optimizers that take turns may freeze each other's weights, so those need the same moment.
        if draft.passes or len(optimizers) == 1:
            frozen = sum(not each.requires_grad for each in trained)
            settings["the number of frozen weights"] = str(frozen)
        draft.stack = CallStack(stack.places, {})
        draft.owners = variables.owners
        draft.bounds = {loop.node: loop.bounds(stack.variables) for loop in stack.loops()}
        self._probe.events.variables_read.fire(stack, variables)

    def _note_update(self, optimizer: Any) -> None:
        draft = self._draft
        if "rates" in draft.fields or device.is_capturing():
            return
        rates = [group.get("lr") for group in optimizer.param_groups[:_MOST_RATES]]
        draft.fields["rates"] = tuple(float(rate) for rate in rates if isinstance(rate, float))
        gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        for gradient in device.readable(spread(gradients)):
            draft.values.add_floats("gradients", sample(gradient, _GRADIENT_VALUES))

    def _drop_other_s_passes(self, optimizer: Any) -> None:
        """Starts afresh after the update of a GAN's second optimizer, as a resumed step does.

        One that comes first in a loop's pass is kept, since a failure's record has only that one.
        It also starts afresh after one without a pass, with which DeepSpeed makes its state.
        """
        record = self._models.records.get(optimizer)
        if not self._draft.passes:
            self._draft = TrailDraft()
        is_other = record and record.model and record.model.lead() not in (None, record)
        if is_other and self._probe.updates != self._updates_at_head:
            self._draft = TrailDraft()
            self._first_input.take()
            self._listen()

    def _end_step(self) -> None:
        model = self._models.current
        draft = self._draft
        self._draft = TrailDraft()
        assert model is not None
        follows_write = model.step <= self._until.get(model, 0)
        if draft.passes and (follows_write or model.step <= TRAIL_STEPS):
            if model.step == 1:
                self._drew_at_start = self._has_drawn(draft)
                draft.fields["generators_at_start"] = self._generators_at_start
            self._complete(draft, model, model.step)
        self._opening_steps = max(0, self._opening_steps - 1)
        # A model that is left never comes to its last step, but a throwaway one may come between.
        recent = [each for each in self._until if each.number <= model.number and each.lead()]
        self._until = {each: self._until[each] for each in recent if each.step < self._until[each]}
        self._send_finished()
        is_owed = model in self._until or (self._until and model.step < _MOST_THROWAWAY_STEPS)
        if is_owed or self._opening_steps:
            self._listen()
        else:
            self._first_input.take()
            self._step_listeners.stop()

    def _has_drawn(self, draft: TrailDraft) -> bool:
        now = draft.fields["random"]
        return any(now.get(name) != state for name, state in self._random_at_start.items())

    def _complete(
        self, draft: TrailDraft, model: Model, step: int, is_rescue: bool = False, **fields: Any
    ) -> None:
        probe = self._probe
        loops = draft.stack.loops(model.outer_loops)
        optimizers = _optimizers(self._models.of(model))
        # At a loop's head, in another thread or after an exception, the stack does not tell.
        if is_rescue or probe.crashed:
            draft.fields["loop"] = self._last_loop
        elif loops:
            model.loop = model.loop if fields.get("is_write") else loops[0]
            draft.fields.update(
                loop=draft.stack.name_of(loops[0]),
                counters=tuple(loops[0].counters),
                depth=len(loops),
                bounds=draft.bounds.get(loops[0].node, ""),
                can_leave_early=loops[0].can_leave_early,
            )
        if not fields.get("is_write"):
            self._last_loop = draft.fields.get("loop", "")
        draft.fields.update(
            pid=probe.pid,
            rank=probe.rank,
            time=time.time(),
            model=model.number,
            step=step,
            remedies=probe.orders.remedies,
            on_gpu=self._gpu is not None,
            schedulers=self._schedules.state(optimizers),
            scheduler_classes=self._schedules.classes(optimizers),
            **fields,
        )
        self._unread.append(draft)

    def _begin_replay(self, model: Model, recorded: Reply | None) -> None:
        """Judges what only this process can. Source is slow to read, so only for what differs."""
        draft = self._draft
        now = draft.fields.get("variables", {})
        before = recorded.variables if recorded else {}
        names = [n for n in now if now[n] != before.get(n) and (n in before or now[n] == NONE)]
        names = names if recorded else list(now)
        draft.fields["steering"] = steering_names(names, draft.stack, draft.owners)
        draft.fields["lost"] = self.lost_by_resume()
        if recorded and recorded.schedulers:
            draft.fields["schedule"] = self._schedules.difference(
                _optimizers(self._models.of(model)),
                recorded.schedulers,
                recorded.schedulers_may_lag,
            )

    # Writes and rescues.

    def note_write(
        self, is_save: bool, model: Model | None = None, is_rescue: bool = False
    ) -> None:
        """Notes the state now, in case no step follows, and records those that do."""
        model = model or self._models.current
        if model is None and is_save and self._probe.has_read_resume_point:
            self.send_state()
        if model is None or device.is_capturing():
            return
        lines = [frame.f_lineno for frame in user_frames()] if is_save else None
        moment = (model, model.step, lines)
        if self._marked == moment or (self._marked[:2] == moment[:2] and not is_save):
            return
        if (self._saves if is_save else self._other_writes).take():
            self._marked = moment
            self._until[model] = model.step + TRAIL_STEPS
            self._mark(model, model.step, is_rescue)
            self._send_finished()
            self._listen()

    def _mark(self, model: Model, step: int, is_rescue: bool) -> None:
        draft = TrailDraft()
        lead = model.lead()
        self._look(draft)
        parameters = parameters_of(lead and lead.optimizer())
        draft.values.add_digest("weights", sampled_weights(parameters))
        draft.fields.update(data=self.data.after_step(), drew_at_start=self._drew_at_start)
        self._complete(draft, model, step, is_rescue, is_write=True)

    def send_state(self) -> None:
        """Sends the state of a training that was resumed at its end, with no step to replay."""
        if self._probe.orders.prove and not self._has_sent_state:
            self._has_sent_state = True
            draft = TrailDraft()
            self._look(draft)
            draft.fields.update(pid=self._probe.pid, rank=self._probe.rank, time=time.time())
            draft.fields.update(
                model=0, step=0, is_write=True, remedies=self._probe.orders.remedies
            )
            if state := draft.finished(wait=True):
                self._probe.link.send(state)

    def note_failure(self, step: int, undone: StepUnderWay | None, is_host_ahead: bool) -> None:
        """Records the trail for a rescue of that step, from another thread: the next step's batch.

        That step is `undone` if the job has gone past it. Its schedulers may then be ahead too.
        """
        model = self._models.current
        if model is None:
            return
        # The GPU will never compute what later steps have recorded.
        self._unread = [each for each in self._unread if each.fields["step"] <= step]
        self._mark(model, step, is_rescue=True)
        if undone and is_host_ahead:
            self._unread[-1].fields.update(schedulers="", data=undone.data)
        under_way = undone or (model.step == step and self.step_under_way())
        if under_way and not self._is_shared:  # or it may be another model's
            self._add_partial_step(model, step + 1, under_way)
        self._send_finished(wait=True)

    def _add_partial_step(self, model: Model, step: int, under_way: StepUnderWay) -> None:
        draft = TrailDraft()
        losses = [each.value for each in takewhile(_is_computed, under_way.losses)]
        for loss in losses:
            draft.values.add_floats("losses", sys.modules["torch"].as_tensor(loss, dtype=float))
        samples = under_way.samples.value if _is_computed(under_way.samples) else {}
        samples = {**samples, **_loaded_samples(under_way.loaded)}
        if samples or losses:
            draft.add_inputs(samples)
            self._complete(draft, model, step, is_rescue=True, is_partial=True)

    def end_early(self) -> None:
        """Records what there is of the step in which the process is about to end."""
        model = self._models.current
        draft = self._draft
        self._draft = TrailDraft()
        if model is not None and draft.passes and not self._is_shared:
            self._complete(draft, model, model.step + 1, is_partial=True)
            self._send_finished(wait=True)

    # Sending.

    def _send_replay(self) -> None:
        """Sends the replay, which must be judged before the job writes."""
        if any(self._is_replay(draft) for draft in self._unread):
            self._send_finished(wait=True)

    def _is_replay(self, draft: TrailDraft) -> bool:
        fields = draft.fields
        is_whole_step = not (fields.get("is_write") or fields.get("is_partial"))
        return self._probe.orders.prove and is_whole_step and fields["step"] <= TRAIL_STEPS

    def _send_finished(self, wait: bool = False) -> None:
        probe = self._probe
        drafts = self._unread
        self._unread = []
        with suppress(RuntimeError):  # after a CUDA error there is nothing to read
            while drafts and (step := drafts[0].finished(wait)):
                probe.link.append_to_ledger(b"\n" + protocol.encode(step))
                if self._is_replay(drafts.pop(0)):
                    probe.link.send(step)
            self._unread[:0] = drafts
        if self._unread:
            probe.events.stepped.listen(self._send_finished)
        else:
            probe.events.stepped.remove(self._send_finished)

    def _finish(self) -> None:
        if self._unread and self._probe.can_read(self._gpu):
            self._send_finished(wait=True)


def _is_computed(queued: Queued) -> bool:
    return device.have_passed(queued.events, _COMPUTE_SECONDS)


def _loaded_samples(batch: Inputs | None) -> dict[str, Any]:
    """Samples what is compared only between a failure and the first step after its snapshot."""
    samples = batch.samples().items() if batch else ()
    return {name.replace(" ", " loaded ", 1): values for name, values in samples}


def _optimizers(records: Iterable[OptimizerRecord]) -> list[Any]:
    return [each for record in list(records) if (each := record.optimizer()) is not None]
