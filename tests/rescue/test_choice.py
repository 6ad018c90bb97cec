"""Which rescue a job may resume from, which ones are kept, and when the next one is due."""

import signal
from dataclasses import replace

import pytest

from mendrun.checkpoints.trainings import KnownTraining, Trail, Trainings
from mendrun.checkpoints.verdict import State, Verdict
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.job.job import Remedies, Resume, ResumeWay
from mendrun.probe.protocol import Rescued
from mendrun.recovery.types import AttemptResult
from mendrun.rescue import choice
from mendrun.rescue.schedule import SHORTEST_SECONDS, Schedule, best_interval, memory_interval
from mendrun.rescue.support import rescue_signals, why_off
from monitor.history import policy
from rescue.scripted import SOUND, own_save, rescue

STARTED = 50.0
TOO_LATE = "it was saved after the training had gone wrong"


def steps(saves):
    return [save.step for save in saves]


@pytest.mark.parametrize(
    ("save", "cause", "why"),
    [
        (rescue(34, began=60, is_at_end=True), "crash", ""),
        (rescue(29), "nonfinite", ""),
        (rescue(30), "nonfinite", TOO_LATE),
        (rescue(30, resumed_well=True), "nonfinite", ""),
        (rescue(20, began=60, is_at_end=True), "nonfinite", TOO_LATE),
        (rescue(20, began=60, is_at_end=True), "padding_side", TOO_LATE),
        (rescue(20, began=40, is_at_end=True), "padding_side", ""),
        (rescue(34, Verdict(State.BROKEN, "it is cut short")), "crash", "it is cut short"),
        (rescue(34, replace(SOUND, has_optimizer=False)), "crash", "it holds no optimizer state"),
        (rescue(34, replace(SOUND, has_optimizer=False, lacks="rank1.pt")), "crash", ""),
    ],
)
def test_what_rules_a_rescue_out(save, cause, why):
    result = AttemptResult(Diagnosis(cause, ""), trouble_since=30)
    assert choice.objection(save, result, STARTED) == why


def test_the_job_s_own_save_beats_a_rescue_of_the_same_step():
    rescues = [rescue(10), rescue(20), rescue(30), rescue(40)]
    assert steps(choice.better_than(own_save(20), rescues)) == [40, 30]
    assert steps(choice.better_than(None, rescues)) == [40, 30, 20, 10]


@pytest.mark.parametrize(("repeated", "better"), [(10, [3000]), (1000, [])])
def test_the_job_s_own_save_beats_a_snapshot_that_repeats_a_long_training(repeated, better):
    snapshot = rescue(3000, repeated_steps=repeated)
    snapshot.work = 3000.0
    own = own_save(2900, work=2900.0)
    assert steps(choice.better_than(own, [snapshot], max_lost_work=600)) == better


@pytest.mark.parametrize(
    ("replayed", "is_at_end", "work", "order"),
    [
        ([20], False, 30, [20, 30]),
        ([20, 30], False, 30, [30, 20]),
        ([], False, 30, [30, 20]),
        ([20], True, 30, [30, 20]),
        ([20], False, 601, [30, 20]),
    ],
)
def test_a_timed_snapshot_with_a_replay_beats_one_without(replayed, is_at_end, work, order):
    saves = [rescue(30, is_snapshot=True, is_at_end=is_at_end), rescue(20, is_snapshot=True)]
    saves[0].work = saves[1].work + work
    trails = [Trail(step, steps={0: ["a step"] * (step in replayed)}) for step in (20, 30)]
    trainings = Trainings({0: KnownTraining(0, trails=trails)})
    assert steps(choice.with_replay_first(saves, trainings, max_lost_work=600)) == order


def test_earlier_rescues_stay_as_a_reserve_and_later_ones_go():
    rescues = [rescue(10), rescue(20), rescue(30), rescue(40)]
    assert steps(choice.needed_for_resume(rescues, rescues[2], None)) == [10, 20, 30]
    assert steps(choice.needed_for_resume(rescues, None, own_save(25))) == [20]
    assert choice.needed_for_resume(rescues, None, None) == []


def test_a_rescue_that_is_still_being_read_does_not_displace_a_good_one():
    rescues = [rescue(10), rescue(20), rescue(30, verdict=None)]
    assert sorted(steps(choice.needed_while_running(rescues, rescues[2:], [], None))) == [20, 30]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (dict(step=10), True),
        (dict(step=9), False),
        (dict(step=10, is_step_over=False), False),
        (dict(step=10, leaves_out="the evaluation"), False),
    ],
)
def test_only_a_clean_rescue_of_enough_steps_refills_the_budget(fields, expected):
    assert choice.is_progress(Rescued(1, **fields)) == expected


def test_the_user_is_told_what_a_rescue_lacks():
    assert not any(choice.shortcomings(rescue(7)))
    save = rescue(7, leaves_out="the evaluation", uncalled=("Upload",), without_random=(3,))
    left_out, uncalled, random = choice.shortcomings(save)
    assert "the evaluation" in left_out and "Upload" in uncalled and "of rank 3." in random


@pytest.mark.parametrize(
    ("way", "diagnosis", "has_begun", "expected"),
    [
        (ResumeWay.BY_PROBE, Diagnosis("user_error", ""), False, True),
        (ResumeWay.BY_PROBE, Diagnosis("user_error", ""), True, False),
        (ResumeWay.BY_PROBE, Diagnosis("user_error", "", details={"resume_failed"}), True, True),
        (ResumeWay.BY_PROBE, Diagnosis("unknown", "", echo=True), False, False),
        (ResumeWay.BY_PROBE, Diagnosis("gpu_oom", ""), False, False),
        (ResumeWay.BY_FRAMEWORK, Diagnosis("user_error", ""), False, False),
    ],
)
def test_when_a_failure_is_blamed_on_the_rescue(way, diagnosis, has_begun, expected):
    assert choice.could_not_load(Resume("/a", (), 7, way=way), diagnosis, has_begun) == expected


def test_a_timed_save_is_due_an_interval_after_the_last_save_of_any_kind():
    schedule = Schedule(60.0)
    schedule.start(100)
    schedule.start(150)
    assert schedule.elapsed_interval(159, 0, 0) is None
    assert schedule.elapsed_interval(160, 0, 0) == 60
    schedule.restart(170)
    assert schedule.elapsed_interval(229, 0, 0) is None


def test_the_automatic_interval_follows_what_a_save_costs():
    schedule = Schedule("auto")
    schedule.start(0)
    assert schedule.elapsed_interval(100, 0, 0) == SHORTEST_SECONDS
    schedule.note_cost(50)
    assert schedule.elapsed_interval(599, 0, 0) is None
    assert schedule.elapsed_interval(600, 0, 0) == 600


def test_saves_in_memory_take_under_a_hundredth_of_the_time():
    schedule = Schedule(None)
    schedule.start(0)
    schedule.note_cost(50)
    assert schedule.elapsed_interval(5000, 0, 0) is None
    assert schedule.elapsed_interval(1e9, 0, 0) > 5000


def test_one_slow_save_in_memory_is_paid_for_over_several_intervals():
    schedule, intervals = Schedule(None), []
    schedule.start(0)
    costs = [0.1] * 4 + [0.5] + [0.1] * 4
    for cost in costs:
        schedule.note_cost(cost)
        intervals.append(schedule.elapsed_interval(1e9, 100, failures=10))
    assert max(intervals) == pytest.approx(25)
    assert sum(costs) / sum(intervals) == pytest.approx(0.008)


def test_the_first_save_in_memory_comes_late_however_cheap_it_is():
    assert memory_interval(0.02, 0, failures=0, is_first=True) == SHORTEST_SECONDS
    assert memory_interval(0.02, 0, failures=0, is_first=False) == 12
    assert memory_interval(0.02, 10, failures=1, is_first=True) == 5


def test_saves_in_memory_follow_the_run_s_own_rate_of_failures():
    assert memory_interval(0.04, 2500, failures=2, is_first=False) == 10
    assert memory_interval(0.2, 300, failures=3, is_first=False) == 25  # under 1% of the time
    assert memory_interval(0.001, 10, failures=3, is_first=False) == 1
    assert memory_interval(2, 1e6, failures=0, is_first=False) == best_interval(2, 1e6, failures=0)


def test_a_failure_that_cost_no_steps_brings_no_more_saves_in_memory():
    assert Schedule(None).count_failures([0, 40, 1]) == 1
    assert Schedule("auto").count_failures([0, 40, 1]) == 3


def test_why_a_run_makes_no_rescues():
    assert why_off(policy(), Remedies(), observe=False) == ""
    assert "observes" in why_off(policy(), Remedies(), observe=True)
    assert "rescue.enabled" in why_off(policy("rescue.enabled=false"), Remedies(), False)
    assert "could not resume" in why_off(policy(), Remedies(no_rescue=True), False)


def test_the_job_saves_before_the_ending_signals_but_ctrl_c():
    ending = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP}
    found = rescue_signals(policy("slurm.warnings=[USR1, USR2, INT]"), ending)
    assert set(found) == {signal.SIGTERM, signal.SIGUSR1}
