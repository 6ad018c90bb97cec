"""Asks for the rescues that `mendrun save` and `mendrun stop` call for."""

import signal
import time
from collections.abc import Callable

from mendrun.checkpoints.hold import has_room_for
from mendrun.checkpoints.manager import CheckpointManager
from mendrun.checkpoints.save import Save
from mendrun.monitor.workers import Workers
from mendrun.policy.schema import Policy
from mendrun.process.signals import Signals
from mendrun.record.journal import Journal
from mendrun.record.requests import Answer, Request, open_requests
from mendrun.rescue.choice import needed_while_running
from mendrun.rescue.node import NodeRescue
from mendrun.rescue.support import NO_SNAPSHOTS, describe_support
from mendrun.supervisor.attempt.saves import AttemptSaves
from mendrun.supervisor.attempt.timed_saves import TimedSaves
from mendrun.supervisor.remote.uploads import RescueUploads
from mendrun.text import display_path

_POLL_SECONDS = 0.5
_WARM_UP_SECONDS = 1.0  # after the first step, so that a job of a few seconds never pays for it


class RequestedSaves:
    """Turns requests and timers into rescues, and says what came of them."""

    def __init__(
        self,
        rescue: NodeRescue,
        workers: Workers,
        saves: AttemptSaves,
        timed: TimedSaves,
        *,
        policy: Policy,
        journal: Journal,
        checkpoints: CheckpointManager,
        signals: Signals,
        uploads: RescueUploads,
        why_off: Callable[[], str],
    ) -> None:
        self._policy = policy
        self._journal = journal
        self._checkpoints = checkpoints
        self._signals = signals
        self._uploads = uploads
        self._why_off = why_off
        self._rescue = rescue
        self._workers = workers
        self._saves = saves
        self._next_poll = 0.0
        self._timed = timed
        self._own_save: Save | None = None
        self._served: list[Request] = []  # by the rescue that is under way
        self._waiting: list[Request] = []  # to stop after the job's own next save
        self._copying: list[tuple[Request, Save | None, str]] = []  # saved, and not yet answered
        self._answered: set[Request] = set()
        self._concluded = rescue.order.number
        self._is_verifier_up = False

    def poll(self) -> None:
        order = self._rescue.order
        if order.is_over and order.number != self._concluded:
            self._concluded = order.number
            self._conclude()
        if time.monotonic() < self._next_poll or self._signals.first_ending:
            return
        self._next_poll = time.monotonic() + _POLL_SECONDS
        if self._checkpoints.outage():
            return
        self._follow_own_saves()
        self._timed.check_memory()
        self._uploads.poll(self._saves.trouble_since)
        self._answer_copied()
        if self._is_undecided:
            return
        if not self._rescue.is_active:
            self._serve([r for r in open_requests(self._journal.folder) if r not in self._answered])
        if self._saves.timeline.first_step_at and not self._rescue.is_active:
            self._say_what_is_possible()
            self._drop_outdated()
            self._timed.save_if_due()

    @property
    def _why_not(self) -> str:
        """Say why no rescue can be made, which is known once the job has made a step."""
        if why := self._why_off():
            return why
        ranks = self._rescue.ranks
        if ranks.loop or ranks.obstacle:
            return "" if ranks.loop else ranks.obstacle
        if ranks.has_begun:
            return "not every rank runs a training loop that can be saved"
        return "" if self._policy.rescue.snapshots else NO_SNAPSHOTS

    @property
    def _is_undecided(self) -> bool:
        """Say whether the job has made a step, and its loop has yet to show if it can be saved."""
        return bool(self._saves.timeline.first_step_at) and not (
            self._why_not or self._rescue.ranks.loop
        )

    def _say_what_is_possible(self) -> None:
        ranks = self._rescue.ranks
        loop = ranks.loop
        summary = self._journal.summary
        if self._why_not and summary.rescue and not (self._why_off() or ranks.obstacle):
            return  # its loop is over
        why_not = self._why_not
        text = f"Not possible: {why_not}."
        if loop and not why_not:
            text = describe_support(loop, ranks.mid_step_obstacle, ranks.timed_obstacle)
        if text != summary.rescue:
            summary.rescue = text
            self._journal.event("rescue_support", text=text)
            self._journal.save()
        if self._why_not and self._policy.rescue.every:
            self._journal.warn(f"rescue.every has no effect: {self._why_not}.")
        is_warm = time.time() > self._saves.timeline.first_step_at + _WARM_UP_SECONDS
        if is_warm and not (self._why_not or self._is_verifier_up):
            self._is_verifier_up = True
            self._checkpoints.verifier.start()  # or a restart would wait for its imports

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
            self._rescue.ask_for("stop" if stops else "save", time.monotonic())
        return None

    def _conclude(self) -> None:
        order = self._rescue.order
        save = self._rescue.newest
        served = self._served
        self._served = []
        self._timed.on_concluded(save)
        if order.stage == "dropped":
            self._fail(served, order.problem)
            if order.mode == "save" and not served and self._rescue.ranks.are_training:
                self._timed.on_dropped(order.problem)
            return None
        if order.mode != "save":
            return self._stop([r for r in served if r.kind == "stop"], "The ranks have saved.")
        text = "Saved and verified, on another node."
        if save:
            if not save.is_in_memory:
                self._saves.report(save)
            text = f"Saved and verified step {save.step}: {display_path(save.main.path)}"
        self._answered.update(served)
        self._copying += [(request, save, text) for request in served]
        if served:
            self._journal.tell("saved", text)
        return self._answer_copied()

    def _answer_copied(self) -> None:
        """Answer those whose rescue is in `rescue.dir`, if it is to go there."""
        for waiting in list(self._copying):
            request, save, text = waiting
            if outcome := self._uploads.outcome(save):
                self._copying.remove(waiting)
                note, is_good = outcome
                request.answer(
                    Answer(f"{text}\nIt is kept until there is a newer one.{note}", is_good)
                )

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
            self._signals.receive(signal.SIGTERM, None, is_requested=True)

    def _follow_own_saves(self) -> None:
        save = self._saves.newest_good
        if save is not self._own_save and save is not None:
            self._own_save = save
            self._timed.on_own_save()
            waiting = [request for request in self._waiting if request.path.exists()]
            self._stop(waiting, f"{display_path(save.main.path)} is verified.")

    def _drop_outdated(self) -> None:
        store = self._checkpoints.rescues
        for save in list(store.checks):
            store.take_verdict(save)
        rescues = self._checkpoints.saves.rescues
        newest = rescues[-1] if rescues else None
        if newest is None or not self._workers.has_read_loss_after(newest.model, newest.step):
            return
        if newest.is_in_memory or has_room_for(newest.main):
            own = self._checkpoints.usable()
            trouble_since = self._saves.trouble_since
            store.keep_only(needed_while_running(rescues, store.checks, own, trouble_since))
        else:
            self._journal.warn("A rescue was removed, since the job needs the room on its disk.")
            store.clear()
