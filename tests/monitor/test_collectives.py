"""What the flight recorders say about a hang."""

import pytest

from mendrun.monitor.ranks.collectives import RankCollectives, Standstill, explain_standstill
from mendrun.probe.protocol import Collective
from monitor.test_hangs import pause, two_ranks

DONE = Collective("world", 6, "all_reduce", 100, "train.py:40", is_pending=False, is_usual=True)
REDUCE = DONE._replace(number=7, is_pending=True)
BARRIER = Collective("world", 7, "barrier", 0, "train.py:33", is_pending=True)


def explain(*calls, waiting=True):
    ranks = [RankCollectives(n, (DONE, *own), waiting, "data.py:9") for n, own in enumerate(calls)]
    return explain_standstill(ranks)


@pytest.mark.parametrize("odd", [0, 1])
def test_of_two_ranks_the_one_with_the_unusual_call_is_odd(odd):
    found = explain(*([BARRIER if rank == odd else REDUCE] for rank in (0, 1)))
    assert found.is_mismatch and found.rank == odd
    assert f"rank {odd} entered barrier at train.py:33, while rank {1 - odd}" in found.explanation
    assert "all_reduce at train.py:40" in found.explanation


def test_of_many_it_is_the_one_that_differs():
    found = explain(*[[BARRIER]] * 700, [REDUCE], *[[BARRIER]] * 299)
    assert found.rank == 700 and "ranks 0, 1, 2, 3 and 995 more" in found.explanation


def test_sizes_must_match_only_where_the_operation_needs_that():
    assert "of 5 elements" in explain([REDUCE], [REDUCE._replace(elements=5)]).explanation
    gather = REDUCE._replace(operation="all_to_all")
    assert explain([gather], [gather._replace(elements=5)]) is None


def test_one_call_from_two_lines_is_no_mismatch():
    assert explain([BARRIER], [BARRIER._replace(line="train.py:99")]) is None


def test_a_rank_that_has_not_come_may_still_come():
    found = explain([REDUCE], [], [REDUCE])
    assert (found.rank, found.is_mismatch) == (1, False)
    assert found.explanation == (
        "Ranks 0 and 2 entered all_reduce at train.py:40, and rank 1 never did: rank 1 is at"
        " data.py:9."
    )


def test_ranks_that_wait_for_each_other_in_two_groups():
    calls = [DONE._replace(group="pair"), REDUCE], [BARRIER._replace(group="pair")]
    found = explain(*calls)
    assert found.is_mismatch and "different process groups" in found.explanation
    assert explain(*calls, waiting=False) is None  # the calls may be asynchronous


def test_a_rank_that_waits_for_a_third_one_is_not_the_cause():
    pair = DONE._replace(group="pair")
    found = explain([REDUCE], [pair, BARRIER._replace(group="pair")], [pair])
    assert (found.rank, found.is_mismatch) == (2, False)


def test_a_mismatch_is_a_hang_long_before_the_timeout():
    run = two_ranks("auto")
    run.monitor.hangs.standstill = explain([REDUCE], [BARRIER])
    pause(run, 20)
    assert (run.alarm.rank, run.alarm.details) == (1, {"mismatch"})
    assert "barrier at train.py:33" in run.alarm.explanation
    assert "Collective 7 of world: barrier at train.py:33, on rank 1." in run.alarm.evidence


def test_but_only_on_the_node_that_has_the_odd_rank():
    run = two_ranks("auto")
    run.monitor.hangs.standstill = Standstill(5, "Rank 5 differs.", is_mismatch=True)
    pause(run, 100)
    assert run.alarm is None


def test_a_rank_that_has_not_come_gets_the_whole_timeout():
    run = two_ranks()
    run.monitor.hangs.standstill = explain([REDUCE], [])
    pause(run, 110)
    assert run.alarm is None
    pause(run, 30)
    assert "rank 1 never did" in run.alarm.explanation and not run.alarm.details
