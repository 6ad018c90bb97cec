"""Saves that no failure calls for: `mendrun save`, `mendrun stop` and `rescue.every`."""

import signal
import time

from mendrun.checkpoints.hold import has_room_for
from mendrun.checkpoints.save import Save
from mendrun.monitor.workers import Workers
from mendrun.policy.units import duration_text
from mendrun.record.requests import Answer, Request, open_requests
from mendrun.rescue.schedule import best_interval
from mendrun.supervisor.attempt.rescue_driver import AttemptRescue
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.services import Services
from mendrun.text import display_path

_POLL_SECONDS = 0.5
_WARM_UP_SECONDS = 1.0  # after the first step, so that a job of a few seconds never pays for it
PLAIN_LOOP = (
    "a rescue needs Trainer, Lightning's Trainer or Composer, and the job trains in another way,"
    " such as a training loop of its own"
)


class RequestedSaves:
    """Turns requests and timers into wishes for a rescue, and says what came of them."""

    def __init__(
        self, rescue: AttemptRescue, workers: Workers, saves: AttemptSaves, services: Services
    ) -> None:
        self._rescue, self._workers, self._saves, self._services = rescue, workers, saves, services
        self._journal, self._rescues = services.journal, services.checkpoints.rescues
        self._next_poll = self._saved_at = self._save_seconds = 0.0
        self._own_save: Save | None = None
        self._served: list[Request] = []  # by the rescue that is under way
        self._waiting: list[Request] = []  # to stop after the job's own next save
        self._answered: set[Request] = set()
        self._concluded = rescue.order.number
        self._is_verifier_up = False

    def poll(self) -> None:
        order = self._rescue.order
        if order.is_over and order.number != self._concluded:
            self._concluded = order.number
            self._conclude()
        if time.monotonic() < self._next_poll or self._services.signals.first_ending:
            return
        self._next_poll = time.monotonic() + _POLL_SECONDS
        self._follow_own_saves()
        if not self._rescue.is_active:
            self._serve([r for r in open_requests(self._journal.folder) if r not in self._answered])
        if self._saves.timeline.first_step_at and not self._rescue.is_active:
            self._say_what_is_possible()
            self._drop_outdated()
            self._save_if_due()

    @property
    def _why_not(self) -> str:
        """Why no rescue can be made. It is known only once the job has made a step."""
        if why := self._services.why_no_rescue:
            return why
        return "" if self._rescue.ranks.loop else PLAIN_LOOP

    def _say_what_is_possible(self) -> None:
        loop, summary = self._rescue.ranks.loop, self._journal.summary
        if self._why_not and summary.rescue and not self._services.why_no_rescue:
            return  # its loop is over
        if self._why_not or loop is None:
            text = f"Not possible: {self._why_not}."
        elif loop.is_replicated:
            text = f"{loop.framework} is made to save when the job fails or is told to stop."
        else:
            text = (
                f"{loop.framework} is made to save when the job is told to stop, or all ranks raise"
                " one exception. Its state is sharded, so nothing is saved when a rank dies."
            )
        if text != summary.rescue:
            summary.rescue = text
            self._journal.event("rescue_support", text=text)
            self._journal.save()
        if self._why_not and self._services.policy.rescue.every:
            self._journal.warn(f"rescue.every has no effect: {self._why_not}.")
        is_warm = time.time() > self._saves.timeline.first_step_at + _WARM_UP_SECONDS
        if is_warm and not (self._why_not or self._is_verifier_up):
            self._is_verifier_up = True
            self._services.checkpoints.verifier.start()  # or a restart would wait for its imports

    def _serve(self, requests: list[Request]) -> None:
        stops = [request for request in requests if request.kind == "stop"]
        if not self._saves.timeline.first_step_at and self._workers.some_unprobed:
            return self._fail(requests, "the probe does not reach the job")
        if not self._saves.timeline.first_step_at:
            return self._stop(stops, "This attempt has made no step to save.")
        if self._why_not:
            self._fail(requests, self._why_not)
        elif requests:
            self._served = stops or requests
            self._rescue.wish("stop" if stops else "save")
        return None

    def _conclude(self) -> None:
        order, save = self._rescue.order, self._rescue.newest
        served, self._served, self._saved_at = self._served, [], time.monotonic()
        if order.stage == "dropped":
            self._fail(served, order.problem)
            if order.wish == "save" and not served and self._is_training:
                self._journal.warn(f"A timed save was not made: {order.problem}.")
            return None
        if save and save.rescue:
            self._save_seconds = save.rescue.seconds
        if order.wish != "save":
            return self._stop([r for r in served if r.kind == "stop"], "The ranks have saved.")
        text = "Saved and verified, on another node."
        if save:
            self._saves.report(save)
            text = f"Saved and verified step {save.step}: {display_path(save.main.path)}"
        for request in served:
            self._answer(request, Answer(f"{text}\nIt is kept until there is a newer one.", True))
        if served:
            self._journal.tell("saved", text)
        return None

    @property
    def _is_training(self) -> bool:
        ranks = self._rescue.ranks.living.values()
        return bool(ranks) and all(rank.is_running for rank in ranks)

    def _fail(self, requests: list[Request], why: str) -> None:
        for request in requests:
            if request.kind == "save":
                self._answer(request, Answer(f"Nothing was saved: {why}.", False))
                continue
            text = (
                f"No save can be made now: {why}. The job will stop after its own next good"
                " checkpoint. To end it without one, send mendrun SIGTERM."
            )
            self._waiting.append(request)
            self._answer(request, Answer(text))
            self._journal.tell("stopping", f"Asked to stop. {text}")

    def _answer(self, request: Request, answer: Answer) -> None:
        self._answered.add(request)
        request.answer(answer)

    def _stop(self, requests: list[Request], text: str) -> None:
        if requests:
            self._journal.tell("stopping", f"Stopping, as `mendrun stop` asked. {text}")
            self._services.signals.receive(signal.SIGTERM, None, is_requested=True)

    def _follow_own_saves(self) -> None:
        save = self._saves.newest_good
        if save is not self._own_save and save is not None:
            self._own_save, self._saved_at = save, time.monotonic()
            waiting = [request for request in self._waiting if request.path.exists()]
            self._stop(waiting, f"{display_path(save.main.path)} is verified.")

    def _drop_outdated(self) -> None:
        rescues, checkpoints = self._rescues, self._services.checkpoints
        for save in list(rescues.checks):
            rescues.take_verdict(save)
        newest = rescues.saves[-1] if rescues.saves else None
        if newest is None or not self._workers.has_read_loss_after(newest.model, newest.step):
            return
        if has_room_for(newest.main):
            rescues.drop_outdated(checkpoints.usable(), self._saves.trouble_since)
        else:
            self._journal.warn("A rescue was removed, since the job needs the room on its disk.")
            rescues.keep_only([])

    def _save_if_due(self) -> None:
        """The node with rank 0 keeps the time, since it sees every save of the job's own."""
        every, loop = self._services.policy.rescue.every, self._rescue.ranks.loop
        self._saved_at = self._saved_at or time.monotonic()
        if not (every and loop and loop.rank == 0 and self._is_training) or self._why_not:
            return
        seconds = self._best_interval() if every == "auto" else float(every)
        if time.monotonic() >= self._saved_at + seconds:
            self._journal.event("timed_save", every=duration_text(round(seconds)))
            self._rescue.wish("save")

    def _best_interval(self) -> float:
        attempts = self._journal.summary.attempts
        seconds = sum(
            (each.ended or time.time()) - each.started for each in attempts if each.started
        )
        return best_interval(self._save_seconds, seconds, sum(bool(a.cause) for a in attempts))
