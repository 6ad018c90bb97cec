"""A rank's random state, as another process finds it."""

import random

import numpy
import pytest
import torch

from mendrun.probe.rescue.random_states import RandomState, RandomStateFile, read_slots

DRAWS = [
    random.random,
    lambda: random.gauss(0, 1),
    numpy.random.rand,
    numpy.random.randn,
    lambda: torch.randn(()).item(),
]


def draws():
    return [draw() for draw in DRAWS]


@pytest.mark.parametrize("seed", range(20))
def test_whichever_generators_were_used_the_state_comes_back(tmp_path, seed):
    rng, file = random.Random(seed), RandomStateFile(str(tmp_path), 0, None)
    for step in range(1, 8):
        for draw in rng.sample(DRAWS, rng.randrange(3)):
            draw()
        file.keep(step)
    expected = draws()
    RandomState.from_text(read_slots(file.path, 7)[0].as_text()).restore()
    assert draws() == expected


def test_another_step_s_state_or_a_torn_one_is_not_given_out(tmp_path):
    file = RandomStateFile(str(tmp_path), 0, None)
    for step in range(1, 8):
        file.keep(step)
    assert [step for step in range(12) if read_slots(file.path, step)] == [4, 5, 6, 7]
    with open(file.path, "r+b") as torn:
        torn.truncate(torn.seek(0, 2) - 100)
    assert not read_slots(file.path, 7) and read_slots(file.path, 6)
