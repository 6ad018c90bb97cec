"""What a replay makes of recorded steps, for the cases that no CPU job can show."""

import math

import pytest

from mendrun.checkpoints.collect import Timeline
from mendrun.checkpoints.trainings import KnownTraining, Trail, Trainings
from mendrun.monitor.replay import Replay, show_position
from mendrun.probe.protocol import TrailStep

STEP = TrailStep(
    inputs={"0:int64": "a"},
    losses=(2.0,),
    gradients=(1.0, 1.0),
    rates=(0.1,),
    random={"torch": "r"},
)


def replay(before, now):
    return Replay(KnownTraining(0), Trail(20, steps={0: [before]}), 0, [now])


def kinds(before, now):
    return [difference.kind for difference in replay(before, now).differences()]


@pytest.mark.parametrize(
    ("on_gpu", "loss", "differs"), [(False, 2.001, True), (True, 2.001, False), (True, 2.1, True)]
)
def test_a_gpu_s_loss_has_its_noise(on_gpu, loss, differs):
    before = STEP._replace(on_gpu=on_gpu)
    assert bool(kinds(before, before._replace(losses=(loss,)))) == differs


@pytest.mark.parametrize(
    ("loss", "size", "differs"), [(2.0, 1.0, True), (2.001, 1.001, False), (2.001, 0.7, True)]
)
def test_a_gpu_s_tensor_differs_beyond_the_noise_that_its_loss_shows(loss, size, differs):
    first = STEP._replace(on_gpu=True, tensors={"bank": "a"})
    before = first._replace(tensors={"bank": "b"}, tensor_sizes={"bank": 1.0})
    now = first._replace(tensors={"bank": "c"}, tensor_sizes={"bank": size}, losses=(loss,))
    training = KnownTraining(0, opening=Trail(0, steps={0: [first]}))
    found = list(Replay(training, Trail(20, steps={0: [before]}), 0, [now]).differences())
    assert bool(found) == differs


def test_the_gradients_speak_for_a_rank_that_recorded_nothing():
    assert kinds(STEP, STEP._replace(gradients=(1.0, 1.2))) == ["state"]


def test_a_rank_that_left_only_a_write_has_no_say_on_the_position():
    trail = Trail(20, steps={0: [STEP]}, writes={1: TrailStep(is_write=True)})
    survivor, killed = (Replay(KnownTraining(0), trail, rank, [STEP]) for rank in (0, 1))
    assert show_position([survivor, killed]) and not show_position([killed])


def test_another_precision_excuses_the_loss_and_not_the_samples_or_the_rate():
    now = STEP._replace(remedies=("arithmetic=bf16",), losses=(3.0,))
    assert kinds(STEP, now) == [] and replay(STEP, now).shows_sameness
    assert kinds(STEP, now._replace(inputs={"0:int64": "b"})) == ["samples"]
    assert kinds(STEP, now._replace(rates=(0.2,))) == ["course"]


def test_a_rule_s_own_arguments_are_never_blamed_on_the_script():
    assert kinds(STEP, STEP._replace(remedies=("settings=1",), rates=(0.2,))) == ["state"]


@pytest.mark.parametrize("aspect", ["data=right", "nodes=3"])
def test_after_other_padding_or_nodes_nothing_shows_sameness(aspect):
    now = STEP._replace(remedies=(aspect,), inputs={"0:int64": "b"})
    assert kinds(STEP, now) == [] and not replay(STEP, now).shows_sameness


def test_a_bad_step_is_not_to_be_repeated():
    before = STEP._replace(losses=(math.nan,), inputs={"0:int64": "b"})
    assert kinds(before, STEP) == [] and not replay(before, STEP).shows_sameness


def test_a_later_attempt_cannot_give_a_save_its_trail():
    trainings = Trainings()
    trainings.see(TrailStep(step=20, is_write=True), Timeline(), ())
    trainings.begin_attempt()
    trainings.see(STEP._replace(step=1), Timeline({0: 20}), ())
    known = trainings.known[0]
    assert known.trail_at(20).steps == {} and known.opening is None


def test_only_the_trails_of_recent_writes_and_of_saves_are_kept():
    trainings = Trainings()
    for step in range(1, 100):
        trainings.see(TrailStep(step=step, is_write=True), Timeline(), {10})
    assert [trail.step for trail in trainings.known[0].trails] == [10, *range(94, 100)]


@pytest.mark.parametrize(("earlier", "is_told"), [((), True), (("rate=2",), False)])
def test_a_lost_setting_is_told_beside_a_remedy_that_cannot_have_changed_it(earlier, is_told):
    first = STEP._replace(step=1, settings={"`args.beta`": "0.1"})
    before = STEP._replace(settings={"`args.beta`": "0.5"}, remedies=earlier)
    training = KnownTraining(0, opening=Trail(0, steps={0: [first]}))
    now = first._replace(remedies=("arithmetic=bf16",))
    found = Replay(training, Trail(20, steps={0: [before]}), 0, [now]).differences()
    assert [each.text for each in found] == ["`args.beta` is 0.1, where it was 0.5"] * is_told
