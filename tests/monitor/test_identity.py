"""Which of the run's trainings a process is beginning."""

import pytest

from mendrun.checkpoints.trainings import KnownTraining, Trainings
from mendrun.job.job import Changes
from mendrun.monitor.identity import Identifier
from mendrun.probe.protocol import Identity, TrainingBegins
from monitor.history import History

FOLD = Identity("main, fold 0", "trainer.train()", {"lr": "0.1"}, "w0", seed=0, folder="/out/a")
RERUN = Changes(is_rerun=True, has_other_variables=True)


def recognise(known, *identities, changes=RERUN, ended=()):
    trainings = {
        number: KnownTraining(number, {0: each}, reached=9, has_ended=number in ended)
        for number, each in enumerate(known)
    }
    identifier, worker = Identifier(Trainings(trainings), changes), History().start(0)
    found = [
        identifier.recognise(worker, TrainingBegins(1, 0, each), lambda _: False)
        for each in identities
    ]
    return [(each.number, each.change) for each in found]


def test_a_fold_keeps_its_number_when_those_before_it_are_skipped():
    folds = [FOLD._replace(calls=f"main, fold {n}") for n in range(3)]
    assert recognise(folds[:2], *folds[1:]) == [(1, ""), (2, "")]


def test_each_is_recognised_once():
    assert recognise([FOLD], FOLD, FOLD) == [(0, ""), (1, "")]


def test_a_new_folder_at_each_launch_is_the_same_training():
    assert recognise([FOLD], FOLD._replace(folder="/out/b"), ended={0}) == [(0, "")]


def test_the_folder_tells_apart_those_that_are_otherwise_alike():
    second = FOLD._replace(folder="/out/b")
    assert recognise([FOLD, second], second) == [(1, "")]


@pytest.mark.parametrize(
    "following",
    [{"lines": "stage_two()", "weights": "w1"}, {"settings": {"lr": "1"}}, {"variables": {"n": 1}}],
)
def test_one_that_had_ended_is_not_mistaken_for_the_next(following):
    first = FOLD._replace(variables={"n": 0})
    assert recognise([first], first._replace(**following), ended={0}) == [(1, "")]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"settings": {"lr": "0.5"}}, "lr was 0.1"),
        ({"seed": 1}, "seed"),
        ({"weights": "x"}, "weights"),
    ],
)
def test_a_change_is_named_unless_a_remedy_or_the_resume_may_have_made_it(fields, words):
    changed = FOLD._replace(**fields)
    assert words in recognise([FOLD], changed)[0][1]
    for excuse in ({"remedies": ("batch=4",)}, {"is_after_load": True}):
        assert recognise([FOLD], changed._replace(**excuse)) == [(0, "")]


def test_another_shard_of_the_first_weights_is_no_change():
    before = FOLD._replace(layout="1 of 2", settings={"the shapes of the weights": "a"})
    now = before._replace(layout="1 of 4", settings={"the shapes of the weights": "b"}, weights="x")
    assert recognise([before], now) == [(0, "")]
