"""Puts back what Lightning's own resume leaves out: the random state and the epoch's batches.

The order of an epoch's batches depends on the random state at two moments: as its iterator is
made, and as its first batch is drawn.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ...rescue.kept_states import from_texts, kept_states
from ...rescue.random_states import AT_FIRST_BATCH, AT_ITERATOR, Slots

# Lightning saves no random state, so a rescue adds each rank's under this key.
RANDOM_KEY = "mendrun_random_states"
# The callbacks at an epoch's end look for the metrics of a validation that is not run again.
METRICS_KEY = "mendrun_callback_metrics"


class LightningResume:
    """Holds what one `fit` has loaded, until the loop comes to the moment for each part."""

    def __init__(self) -> None:
        self.random: Slots = {}  # this rank's states, until they are in force
        self._metrics: dict[str, Any] = {}
        self._generators: list[tuple[Any, Any]] = []  # the loaders' own, with their loaded states
        self._is_batch_open = False
        self._is_epoch_resumed = False

    def read(self, checkpoint: dict[str, Any], trainer: Any, states_file: str | None) -> None:
        """Takes the random states from a rescue, or else from the file for a save of the job's."""
        ranks = checkpoint.get(RANDOM_KEY, ())
        self._metrics = checkpoint.get(METRICS_KEY, {})
        if len(ranks) == trainer.world_size:
            self.random = from_texts(ranks[trainer.global_rank])
        elif states_file is not None:
            self.random = kept_states(states_file)
            self._is_batch_open = close_batch(checkpoint["loops"]["fit_loop"])

    def before_loop(self, fit_loop: Any) -> None:
        """Keeps Lightning from ending a finished epoch twice, as it would with max_steps."""
        epochs = fit_loop.epoch_progress.current
        if self.random and epochs.processed == epochs.ready:
            _end_restart(fit_loop)

    def restore(self, trainer: Any) -> None:
        if self.random:  # the next epoch's first hooks may draw, and so may what follows the last
            self.random[0].restore()
        for name, value in self._metrics.items():
            trainer.callback_metrics.setdefault(name, value)
        self._metrics = {}

    def before_iterator(self, fetcher: Any) -> None:
        """Notes the loaders' generators, since a resume makes an extra iterator."""
        if self.random:
            self._generators = [(each, each.get_state()) for each in _generators_of(fetcher)]

    def go_to_saved_batch(
        self, epoch_loop: Any, fetcher: Any, at_first_batch: Callable[[], None]
    ) -> None:
        """Draws the batches that were done, with which Lightning would fill the epoch again."""
        states = self.random
        generators = self._generators
        self.random = {}
        self._generators = []
        self._is_epoch_resumed = True
        progress = epoch_loop.batch_progress
        done = progress.current.ready
        is_stateful = bool(fetcher.combined_loader._state_dicts())
        is_plain = not is_stateful and hasattr(fetcher, "prefetch_batches")
        is_over = progress.is_last_batch or done >= (fetcher.length or math.inf)
        for generator, state in generators if is_plain and (is_over or not done) else ():
            generator.set_state(state)
        if is_plain and not done:  # a new epoch, whose iterator was made before the state was back
            iter(fetcher)
            at_first_batch()
            return
        if is_plain and not is_over and AT_FIRST_BATCH in states:
            if AT_ITERATOR in states:  # or else the script had it made before the loop began
                states[AT_ITERATOR].restore()
                iter(fetcher)
            else:
                fetcher.fetched -= done
            states[AT_FIRST_BATCH].restore()
            at_first_batch()
            for _ in islice(iter(fetcher.__next__, None), done):
                pass
        states[0].restore()

    def before_batch_end(self, epoch_loop: Any) -> None:
        """Has the validation run that was still to follow Lightning's own save."""
        if self._is_batch_open and getattr(epoch_loop, "_skip_next_val", False):
            epoch_loop._skip_next_val = epoch_loop.val_loop.restarting = False
        self._is_batch_open = False

    def before_epoch_end(self, fit_loop: Any) -> None:
        """Has Lightning step its ReduceLROnPlateau, which it would not after a resumed epoch."""
        is_resumed = self._is_epoch_resumed
        self._is_epoch_resumed = False
        if is_resumed and _has_plateau_metrics(fit_loop.trainer):
            _end_restart(fit_loop)


def _has_plateau_metrics(trainer: Any) -> bool:
    """Tells whether the metrics that its schedulers go by will be there at the epoch's end."""
    wanted = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
    return wanted <= {*trainer._logger_connector._callback_metrics, *epoch_means(trainer)}


def epoch_means(trainer: Any) -> Iterator[str]:
    """Gives the names under which training steps log a mean over the epoch."""
    for metric in trainer.fit_loop.epoch_loop._results.values():
        if metric.meta.on_epoch and metric.meta.fx == "training_step":
            yield from (metric.meta.name, metric.meta.forked_name(on_step=False))


def close_batch(counters: dict[str, Any]) -> bool:
    """Returns whether it was open. Lightning would resume that without the end of its epoch."""
    total, current = (counters["epoch_loop.batch_progress"][key] for key in ("total", "current"))
    is_open = total["completed"] < total["processed"]
    total["completed"] = total["processed"]
    current["completed"] = current["processed"]
    counters["epoch_loop.state_dict"]["_batches_that_stepped"] += is_open
    return bool(is_open)


def _generators_of(fetcher: Any) -> list[Any]:
    """Lists the generators that its loaders, or their data sets, have for themselves."""
    loaders = fetcher.combined_loader.flattened
    owners = [*loaders, *(getattr(each, "dataset", None) for each in loaders)]
    members = (value for each in owners for value in getattr(each, "__dict__", {}).values())
    return [value for value in members if type(value) is sys.modules["torch"].Generator]


def _end_restart(loop: Any) -> None:
    """Goes past the fit loop's own setter, which would overrule it."""
    kind = type(loop)
    super(kind, kind).restarting.fset(loop, False)
