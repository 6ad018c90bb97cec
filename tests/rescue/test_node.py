"""When a node asks for a rescue, how it goes through the stages, and when its ranks may end."""

import errno
import signal

import pytest

from mendrun.checkpoints.verdict import State, Verdict
from mendrun.probe.protocol import (
    LOOP_HAS_ENDED,
    AskOffer,
    BeganRescue,
    EndRescue,
    GotSignal,
    LoopEnded,
    Offered,
    Rescuable,
    Rescued,
    WaitsToEnd,
    WriteRescue,
)
from mendrun.rescue.node import NodeState
from rescue.scripted import SIZE, SOUND, TIMEOUT, Leader, Node, own_save

GO_ON = EndRescue(may_end=False)
MAY_END = EndRescue(may_end=True)
TERM = GotSignal(signal.SIGTERM)


def after_a_death(**options):
    node = Node(**options)
    node.kill(1)
    node.end()
    return node


def writing_on_request():
    node = Node()
    node.ask_for("save")
    node.offer(0, 1)
    return node


def test_a_healthy_job_is_left_alone():
    node = Node()
    node.wait(10 * TIMEOUT)
    assert node.rules.state is NodeState.OPEN
    assert not (node.commands or node.told or node.is_busy or node.rules.is_active)


# After a failure.


def test_a_survivor_saves_alone_while_its_launcher_is_paused():
    node = after_a_death()
    assert node.rules.state is NodeState.ENDING and node.is_busy
    assert node.commands == [(0, AskOffer(1, at_once=True))]
    node.offer(0)
    assert node.sent(WriteRescue) == [(0, WriteRescue(1, "/out/ab", 0, is_alone=True))]
    assert node.is_paused and node.copied_states == [0, 1]
    node.write(0)
    assert node.told == ["Rescue: rank 0 saves step 34.", "rescued 34"]
    assert node.rules.state is NodeState.ENDED and not (node.is_busy or node.is_paused)
    node.wait(60)
    assert not node.sent(EndRescue)  # what it said of a signal would hide the true cause


def test_a_survivor_on_another_node_saves():
    leader = Leader()
    dead = Node(ranks=[0], leader=leader)
    alive = Node(ranks=[1], leader=leader)
    dead.kill(0)
    dead.end()
    alive.end(is_halted=True)
    alive.offer(1)
    for node in 3 * [dead, alive]:
        node.wait()
    alive.write(1)
    for node in 2 * [dead, alive]:
        node.wait()
    assert [save.step for save in alive.rescues] == [34] and dead.copied_states == [0]
    assert dead.order == alive.order == ("now", "done") and not dead.rescues
    assert dead.rules.state is alive.rules.state is NodeState.ENDED


def test_nothing_is_asked_when_a_shard_has_died():
    node = after_a_death(is_replicated=False)
    assert node.rules.state is NodeState.ENDED and not (node.commands or node.is_busy)


def test_shards_save_together_once_all_have_raised_one_exception():
    node = Node(is_replicated=False)
    node.say(0, WaitsToEnd())
    assert node.is_busy and not node.commands
    node.say(1, WaitsToEnd())
    node.offer(0, 1, error="here")
    node.write(0, 1)
    assert node.told == ["Rescue: all ranks save step 34.", "rescued 34"]
    assert node.sent(EndRescue) == [(0, MAY_END), (1, MAY_END)]


@pytest.mark.parametrize(
    ("situation", "why"),
    [
        (dict(has_bad_steps=True), "its numbers had gone wrong"),
        (dict(alarm="nonfinite"), "its numbers had gone wrong"),
        (dict(alarm="user_error"), "it did not start as it was told to"),
        (dict(is_drill=True), "the drill is to prove the job's own checkpoint"),
    ],
)
def test_a_suspect_state_is_not_saved(situation, why):
    node = Node()
    node.end(**situation)
    assert node.told == [f"No rescue: {why}."] and not (node.commands or node.is_busy)


def test_a_step_that_the_job_has_saved_is_passed_over_in_silence():
    node = after_a_death()
    node.own.append(own_save(34))
    node.offer(0)
    assert node.order == ("now", "dropped") and not (node.told or node.is_busy)


def test_a_rank_that_does_not_answer_is_waited_for_a_second_after_a_whole_offer():
    node = Node()
    node.end(alarm="hang")
    node.offer(1)
    node.wait(0.9)
    assert node.order == ("now", "offer")
    node.wait(0.2)
    assert node.told == ["Rescue: rank 1 saves step 34."]


def test_silent_ranks_are_given_up():
    node = after_a_death()
    node.say(0, Offered(7, 34))  # for another order
    node.wait(11)
    assert node.is_busy
    node.wait(2)
    assert node.told == ["No rescue: no rank is left."] and not node.is_busy


def test_a_writer_s_death_drops_the_rescue():
    node = after_a_death()
    node.offer(0)
    node.kill(0)
    assert node.told[-1] == "No rescue: rank 0 died while it saved."
    assert node.unfinished and not (node.rescues or node.is_paused or node.is_busy)


@pytest.mark.parametrize(
    ("seconds", "ending", "why"),
    [
        (TIMEOUT + 1, None, "it took more than rescue.timeout (10m)"),
        (0, signal.SIGINT, "mendrun was interrupted"),
    ],
)
def test_a_slow_rescue_does_not_hold_the_end_up(seconds, ending, why):
    node = after_a_death()
    node.offer(0)
    node.wait(seconds, ending_signal=ending)
    assert node.told[-1] == f"No rescue: {why}." and not (node.is_busy or node.is_paused)


def test_ctrl_c_asks_for_no_rescue():
    node = Node()
    node.end(ending_signal=signal.SIGINT)
    assert not (node.commands or node.rules.is_active)


def test_a_save_is_dropped_if_a_node_s_loops_are_gone_before_it_writes():
    leader = Leader()
    first, second = (Node([rank], leader=leader) for rank in (0, 1))
    first.ask_for("save")
    second.wait()
    first.offer(0)
    first.say(0, LoopEnded(is_gone=True))
    second.offer(1)
    first.wait(), second.wait()
    second.write(1)
    first.wait(), second.wait()
    assert (first.rules.order.stage, first.rules.order.problem) == ("dropped", LOOP_HAS_ENDED)


def test_a_save_stands_if_the_loop_ends_right_after_it():
    node = writing_on_request()
    node.write(0)
    node.say(0, Rescued(1, problem=LOOP_HAS_ENDED))
    node.write(1)
    assert node.rules.newest and not node.rules.order.problem


def test_a_node_that_leaves_abandons_its_rescue_and_is_away():
    node = after_a_death()
    node.offer(0)
    node.rules.leave(node.situation)
    assert node.rules.state is NodeState.LEFT and node.leader.reports[node].is_away
    assert node.unfinished and not (node.is_paused or node.is_busy)


# On a signal.


def stopped_by_a_signal():
    node = Node()
    node.say_all(TERM)
    node.offer(0, 1)
    node.write(0, 1, step=35)
    return node


def test_all_ranks_save_at_an_agreed_step_and_are_then_released():
    node = stopped_by_a_signal()
    assert node.sent(WriteRescue) == [(r, WriteRescue(1, "/out/ab", 35, False)) for r in (0, 1)]
    assert node.sent(EndRescue) == [(0, MAY_END), (1, MAY_END)]
    assert node.rules.state is NodeState.CLOSED and not node.is_busy


def test_a_rank_whose_signal_is_late_is_released_after_five_seconds():
    node = Node()
    node.say(0, TERM)
    node.offer(0, 1)
    node.write(0, 1)
    node.wait(4.9)
    assert node.sent(EndRescue) == [(0, MAY_END)]
    node.wait(0.2)
    assert (1, MAY_END) in node.sent(EndRescue)


def test_a_job_that_trains_on_after_its_last_rescue_may_have_another():
    node = stopped_by_a_signal()
    node.train_to(44)
    node.ask_for("save")
    assert node.rules.state is NodeState.CLOSED and not node.rules.is_active
    node.train_to(45)
    node.ask_for("save")
    assert node.rules.state is NodeState.OPEN and node.order == ("save", "offer")


@pytest.mark.parametrize(
    ("is_replicated", "has_begun", "mode"),
    [(True, False, "now"), (True, True, "stop"), (False, False, "stop")],
)
def test_one_rank_saves_alone_if_the_agreed_step_does_not_come(is_replicated, has_begun, mode):
    node = Node(is_replicated=is_replicated)
    node.say_all(TERM)
    node.offer(0, 1)
    if has_begun:
        node.say(0, BeganRescue(1))
    node.wait(4.9)
    assert node.order == ("stop", "write")
    node.wait(0.2)
    assert node.order[0] == mode


def test_a_failed_save_of_all_ranks_falls_back_to_one():
    node = Node()
    node.say_all(TERM)
    node.offer(0, 1)
    node.write(1, problem="its callback raised")
    assert node.order == ("now", "offer") and node.is_busy


def test_a_signal_before_the_first_step_ends_the_job_at_once():
    node = Node(step=0, is_replicated=False)
    node.say(0, TERM)
    assert node.commands == [(0, MAY_END)] and not node.told


def test_a_process_without_a_loop_is_not_held_back():
    node = Node()
    other = node.history.start()
    node.rules.on_message(other, TERM)
    assert node.commands == [(None, MAY_END)]


def test_the_next_process_of_a_script_starts_without_the_last_one_s_rescues():
    node = stopped_by_a_signal()
    node.rules.on_message(node.history.start(0), Rescuable("Trainer", "", 0, 1, True, "/out", 1))
    assert node.rules.state is NodeState.OPEN and not node.rescues


# On request.


def test_the_ranks_train_on_while_a_requested_save_is_verified():
    node = writing_on_request()
    assert not node.is_busy
    node.write(0, 1)
    assert node.order == ("save", "verify") and node.sent(EndRescue) == [(0, GO_ON), (1, GO_ON)]
    node.verdict = SOUND
    node.wait()
    assert node.order == ("save", "done") and node.rules.state is NodeState.OPEN
    assert node.rules.newest.step == 34


def test_a_save_that_cannot_be_verified_is_removed():
    node = writing_on_request()
    node.verdict = Verdict(State.BROKEN, "it is cut short")
    node.write(0, 1)
    assert node.rules.order.problem == "it cannot be verified: it is cut short"
    assert not node.rescues and node.rules.state is NodeState.OPEN


@pytest.mark.parametrize(("mode", "stage"), [("save", "dropped"), ("stop", "write")])
def test_only_a_job_that_trains_on_needs_room_for_its_own_saves(mode, stage):
    node = Node()
    node.free = 2 * SIZE
    node.ask_for(mode)
    node.offer(0, 1)
    assert node.order == (mode, stage)


def test_a_folder_that_cannot_be_made_lets_the_job_go_on():
    node = Node()
    node.folder_error = OSError(errno.EROFS, "Read-only file system")
    node.ask_for("stop")
    node.offer(0, 1)
    assert node.told == ["No rescue: its folder cannot be written (Read-only file system)."]
    assert node.sent(EndRescue) == [(0, GO_ON), (1, GO_ON)]
    node.wait(2 * TIMEOUT)
    assert (0, MAY_END) not in node.commands


def test_ranks_that_wait_in_a_failed_save_are_a_hang_after_the_timeout():
    node = writing_on_request()
    node.write(0, problem="the disk is full")
    node.wait(TIMEOUT - 1)
    assert node.order == ("save", "write") and not node.alarms
    node.wait(2)
    assert node.alarms[0].cause == "hang" and "on rank 0, the disk" in node.alarms[0].explanation
