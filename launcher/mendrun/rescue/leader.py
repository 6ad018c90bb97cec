"""Moves a rescue through its stages, on the leader, while the nodes' ranks still live.

    offer -> prepare -> write -> verify -> done
      +---------+---------+--------+----> dropped

The order moves on once every node has reported the present stage as finished. Only a job that
trains on has a verify stage. One that ends has its rescue verified once its ranks are gone.
"""

from dataclasses import replace

from mendrun.rescue.messages import NOTHING_NEW, URGENCY, RescueOrder, RescueReport, SaveMode


def next_order(order: RescueOrder, reports: list[RescueReport], new_name: str) -> RescueOrder:
    """Return the order that follows from all nodes' reports, which is often the same one."""
    present = [report for report in reports if not report.is_away]
    current = [report for report in present if report.number == order.number]
    is_finished = len(current) == len(present) and all(r.finished == order.stage for r in current)
    mode = max((report.asks_for for report in current), key=URGENCY.__getitem__, default=None)
    if mode and _may_begin(mode, order, is_finished):
        in_memory = all(r.in_memory for r in current if r.asks_for)
        return RescueOrder(order.number + 1, new_name, mode, "offer", in_memory=in_memory)
    if order.is_over:
        return order
    # Nobody waits for a save that has failed, unless its ranks are to train on.
    is_hopeless = order.stage == "write" and order.mode != "save" and _first_problem(current)
    if not (is_finished or is_hopeless):
        return order
    if order.stage == "offer":
        return _plan(order, present)
    if problem := _first_problem(current) or ("" if present else "the job has ended"):
        return replace(order, stage="dropped", problem=problem)
    if order.stage == "prepare":
        return replace(order, stage="write")
    is_unverified = order.stage == "write" and order.mode == "save"
    return replace(order, stage="verify" if is_unverified else "done")


def _may_begin(mode: SaveMode, order: RescueOrder, is_finished: bool) -> bool:
    if order.is_over:
        return is_finished
    # Ranks that may be about to enter a save's collectives are called back only after a failure.
    return URGENCY[mode] > URGENCY[order.mode] and (mode == "now" or order.stage == "verify")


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
    if order.mode != "now":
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
