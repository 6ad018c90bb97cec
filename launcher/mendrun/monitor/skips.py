"""Reports the updates that `skip_steps` has made no-ops, and fails one that changed a weight."""

from collections.abc import Iterator

from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.monitor.actions import Action, Alarm, Confirm, Detector, Skipped, Warn
from mendrun.monitor.workers import Worker, Workers
from mendrun.probe.protocol import Message, Peers, SkippedUpdate

_MOST_SHOWN = 16


class SkipDetector(Detector):
    """Every rank reports each skipped step, and the user hears of it once."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._steps: set[int] = set()
        self._doubted: set[int] = set()  # steps
        self._stages: set[Worker] = set()  # of a pipeline, which judge their gradients apart

    def on_message(self, worker: Worker, message: Message, now: float) -> Iterator[Action]:
        if isinstance(message, Peers) and message.is_stage:
            self._stages.add(worker)
        if not isinstance(message, SkippedUpdate) or worker.is_helper:
            return
        step = self._workers.bases.get(message.model, 0) + message.step
        if not message.took_effect:
            text = f"A remedy did not take effect: skipping step {step} still changed the weights."
            cure = "The optimizer updates weights that have no gradient. Skip it in the script."
            yield Alarm(Diagnosis("user_error", text, cure))
            return
        is_news = step not in self._steps and (message.is_nonfinite or step - 1 not in self._steps)
        self._steps.add(step)
        if message.is_partial or (message.is_nonfinite and worker in self._stages):
            yield from self._doubt(step)
        elif is_news:
            why = ", whose gradients were not finite," if message.is_nonfinite else ""
            yield Confirm(f"Confirmed: the update of step {step}{why} changed no weight.")
        yield Skipped(step, worker.rank or 0, message.samples, _source(worker, step, message))

    def _doubt(self, step: int) -> Iterator[Action]:
        if step not in self._doubted:
            self._doubted.add(step)
            yield Warn(
                f"The update of step {step} was dropped where its gradients were not finite, but"
                " other parts of the model may have been updated."
            )


def _source(worker: Worker, step: int, skip: SkippedUpdate) -> str:
    if not (skip.is_source and skip.samples):
        return ""
    more = len(skip.samples) - _MOST_SHOWN
    shown = ", ".join(skip.samples[:_MOST_SHOWN]) + (f" and {more} more" if more > 0 else "")
    where = "" if worker.rank is None else f" on {worker.label}"
    return (
        f"The loss of step {step} was not finite{where}. The data set's indices that were read for"
        f" it: {shown}."
    )
