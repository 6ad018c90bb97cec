"""How the leader moves a rescue from stage to stage."""

import random
from dataclasses import replace

import pytest

from mendrun.cluster.wire import checked, plain
from mendrun.rescue.leader import next_order
from mendrun.rescue.messages import NOTHING_NEW, Offer, RescueOrder, RescueReport


def asked(mode):
    return RescueOrder(1, "ab", mode, "offer")


def offers(*offered, **fields):
    return [RescueReport(False, None, 1, "offer", offer, **fields) for offer in offered]


def replica(rank, step, ranks=1):
    return Offer(ranks, 4, step, rank, is_replicated=True)


def shard(rank, step=9, error="", step_end=0):
    return Offer(2, 4, step, rank, step_end, error=error)


def test_the_lowest_of_the_furthest_ranks_saves_alone():
    order = next_order(asked("now"), offers(replica(0, 8), replica(3, 9), replica(2, 9), None), "")
    assert (order.stage, order.writer, order.step) == ("prepare", 2, 9)


def test_the_agreed_step_is_one_that_no_rank_has_passed():
    order = next_order(asked("stop"), offers(shard(0, step_end=11), shard(2, step_end=12)), "")
    assert (order.stage, order.writer, order.step_end) == ("prepare", None, 12)


@pytest.mark.parametrize(
    ("mode", "offered", "is_planned"),
    [
        ("save", [shard(0)], False),
        ("stop", [shard(0), None], False),
        ("now", [shard(0), shard(2)], False),
        ("now", [shard(0, error="a"), shard(2, error="b")], False),
        ("now", [shard(0, error="a"), shard(2, 8, error="a")], False),
        ("now", [shard(0, error="a")], False),
        ("now", [shard(0, error="a"), shard(2, error="a")], True),
    ],
)
def test_shards_are_saved_only_if_every_rank_takes_part(mode, offered, is_planned):
    order = next_order(asked(mode), offers(*offered), "")
    assert order.stage == ("prepare" if is_planned else "dropped")
    assert bool(order.problem) != is_planned


def test_bad_numbers_on_one_node_rule_out_the_others_state():
    reports = offers(replica(0, 9)) + offers(None, problem="NaN", vetoes=True)
    assert next_order(asked("now"), reports, "").problem == "NaN"
    reports[1] = replace(reports[1], vetoes=False)
    assert next_order(asked("now"), reports, "").writer == 0


def test_a_step_that_is_saved_already_is_not_saved_again():
    assert next_order(asked("now"), offers(replica(0, 9), saved_step=9), "").problem == NOTHING_NEW


@pytest.mark.parametrize(("mode", "number"), [("save", 1), ("stop", 1), ("now", 2)])
def test_only_a_failure_calls_ranks_back_from_a_save(mode, number):
    writing = RescueOrder(1, "ab", "save", "write")
    assert next_order(writing, [RescueReport(False, mode, 1)], "cd").number == number


@pytest.mark.parametrize(("mode", "stage"), [("save", "write"), ("stop", "dropped")])
def test_a_folder_is_not_removed_under_ranks_that_will_train_on(mode, stage):
    reports = [RescueReport(False, None, 1, "write", problem="full"), RescueReport(False, None, 1)]
    assert next_order(RescueOrder(1, "ab", mode, "write"), reports, "").stage == stage


def test_a_folder_s_name_from_the_store_cannot_be_a_path():
    assert checked(RescueOrder, plain(RescueOrder(name="0a"))) is not None
    assert checked(RescueOrder, plain(RescueOrder(name="../x"))) is None


@pytest.mark.parametrize("seed", range(200))
def test_every_node_sees_each_stage_whatever_the_delays(seed):
    rng, mode = random.Random(seed), ["save", "stop", "now"][seed % 3]
    order, nodes = RescueOrder(), range(4)
    reports = [RescueReport(False, finished="done") for _ in nodes]
    reports[rng.choice(nodes)] = RescueReport(False, mode, finished="done")
    seen, lost = {node: [] for node in nodes}, rng.choice([None, *nodes])
    for turn in range(400):
        node = rng.choice(nodes)
        if node == lost and turn > seed % 40 and order.number:
            reports[node] = RescueReport()
        elif order.number and seen[node][-1:] != [order.stage]:
            seen[node].append(order.stage)
            reports[node] = RescueReport(False, None, order.number, order.stage, replica(node, 9))
        order = next_order(order, reports, "ab")
    assert order.number == 1 and order.is_over
    assert order.stage == "done" or (lost is not None and mode != "now")
    stories = {tuple(stages) for node, stages in seen.items() if node != lost}
    assert len(stories) == 1 and stories.pop()[0] == "offer"
