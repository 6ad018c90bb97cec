"""How the nodes agree on a rescue while their ranks still live. Pure.

Each node keeps one report up to date, and the leader answers with one order. The order moves to
its next stage once every node has reported the present one as finished.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

# "save": at an agreed step, and training goes on. "stop": the same, before the job ends.
# "now": from the state that the ranks have, since they may never finish another step.
Wish = Literal["save", "stop", "now"]
Stage = Literal["offer", "prepare", "write", "verify", "done", "dropped"]
URGENCY: dict[Wish | None, int] = {None: 0, "save": 1, "stop": 2, "now": 3}
NOTHING_NEW = "no step was made since the last checkpoint"


@dataclass(frozen=True)
class Offer:
    """What the ranks of one node can save."""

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
    """One node's part."""

    is_away: bool = True  # it runs no attempt
    wish: Wish | None = None
    number: int = 0  # of the last order that it has seen
    finished: Stage | None = None  # of that order
    offer: Offer | None = None
    saved_step: int = 0  # the newest that it knows a checkpoint of
    problem: str = ""
    vetoes: bool = False  # the problem rules out every other node's state too


@dataclass(frozen=True)
class RescueOrder:
    """The rescue that is under way, or else the last one."""

    number: int = 0
    name: Annotated[str, Field(pattern=r"^[0-9a-f]{0,16}$")] = ""  # of its folder
    wish: Wish = "save"
    stage: Stage = "done"
    step: int = 0
    step_end: int = 0
    writer: int | None = None  # the rank that writes alone
    callbacks: tuple[str, ...] = ()
    problem: str = ""

    @property
    def is_over(self) -> bool:
        return self.stage in ("done", "dropped")


def next_order(order: RescueOrder, reports: list[RescueReport], new_name: str) -> RescueOrder:
    present = [report for report in reports if not report.is_away]
    current = [report for report in present if report.number == order.number]
    is_finished = len(current) == len(present) and all(r.finished == order.stage for r in current)
    wish = max((report.wish for report in current), key=URGENCY.__getitem__, default=None)
    if wish and _may_begin(wish, order, is_finished):
        return RescueOrder(order.number + 1, new_name, wish, "offer")
    if order.is_over:
        return order
    # Nobody waits for a save that has failed, unless its ranks are to train on.
    is_hopeless = order.stage == "write" and order.wish != "save" and _first_problem(current)
    if not (is_finished or is_hopeless):
        return order
    if order.stage == "offer":
        return _plan(order, present)
    if problem := _first_problem(current) or ("" if present else "the job has ended"):
        return replace(order, stage="dropped", problem=problem)
    if order.stage == "prepare":
        return replace(order, stage="write")
    is_unverified = order.stage == "write" and order.wish == "save"
    return replace(order, stage="verify" if is_unverified else "done")


def _may_begin(wish: Wish, order: RescueOrder, is_finished: bool) -> bool:
    if order.is_over:
        return is_finished
    # Ranks that may be about to enter a save's collectives are called back only after a failure.
    return URGENCY[wish] > URGENCY[order.wish] and (wish == "now" or order.stage == "verify")


def _first_problem(reports: list[RescueReport]) -> str:
    return next((report.problem for report in reports if report.problem), "")


def _plan(order: RescueOrder, reports: list[RescueReport]) -> RescueOrder:
    offers = [report.offer for report in reports if report.offer]
    veto = _first_problem([report for report in reports if report.vetoes])
    if veto or not offers:
        return _dropped(order, veto or _first_problem(reports) or "no rank is left")
    best = max(offers, key=lambda offer: (offer.step, -offer.rank))
    has_everyone = sum(offer.ranks for offer in offers) == best.world_size
    callbacks = tuple(sorted({name for offer in offers for name in offer.callbacks}))
    planned = replace(order, stage="prepare", step=best.step, callbacks=callbacks)
    if order.wish != "now":
        if not has_everyone:
            return _dropped(order, _first_problem(reports) or "not every rank has answered")
        return replace(planned, step_end=max(offer.step_end for offer in offers))
    if best.step <= max(report.saved_step for report in reports):
        return _dropped(order, NOTHING_NEW)
    if best.is_replicated:
        return replace(planned, writer=best.rank)
    if has_everyone and best.error and len({(o.step, o.error) for o in offers}) == 1:
        return planned
    return _dropped(order, "its state is sharded, and not every rank can take part in a save")


def _dropped(order: RescueOrder, problem: str) -> RescueOrder:
    return replace(order, stage="dropped", problem=problem)
