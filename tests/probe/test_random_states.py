"""A rank's random state, as another process finds it."""

import io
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
    lambda: torch.randn((), dtype=torch.float64).item(),
    lambda: torch.rand(624).sum().item(),  # which brings it back to the same position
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


def test_torch_s_state_is_read_only_when_it_has_changed(tmp_path, monkeypatch):
    torch.manual_seed(1)
    file, reads = RandomStateFile(str(tmp_path), 0, None), []
    read = file._read_torch
    monkeypatch.setattr(file, "_read_torch", lambda: reads.append(read()))
    for step, change in enumerate([int, int, lambda: torch.manual_seed(2), int], 1):
        change()
        file.keep(step)
    assert len(reads) == 2
    assert read_slots(file.path, 4)[0].tensors()[0].equal(torch.get_rng_state())


def test_another_step_s_state_or_a_torn_one_is_not_given_out(tmp_path):
    file = RandomStateFile(str(tmp_path), 0, None)
    for step in range(1, 8):
        file.keep(step)
    assert [step for step in range(12) if read_slots(file.path, step)] == [4, 5, 6, 7]
    with open(file.path, "r+b") as torn:
        torn.truncate(torn.seek(0, 2) - 100)
    assert not read_slots(file.path, 7) and read_slots(file.path, 6)


@pytest.fixture
def use_bits():
    before = numpy.random.get_bit_generator()
    yield lambda kind: numpy.random.set_bit_generator(getattr(numpy.random, kind)(1))
    numpy.random.set_bit_generator(before)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["MT19937", "PCG64"])
@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_any_bit_generator_comes_back_whenever_it_was_chosen(tmp_path, use_bits, first, kind):
    use_bits(first)
    file = RandomStateFile(str(tmp_path), 0, None)
    file.keep(1)
    use_bits(kind)
    for step in range(2, 5):
        draws()
        file.keep(step)
    expected, state = draws(), read_slots(file.path, 4)[0]
    use_bits(first)
    RandomState.from_text(through_a_file(state.as_text())).restore()
    assert draws() == expected
    if kind != "MT19937":  # whose array Trainer allows
        numpy.random.set_state(through_a_file(state.numpy_state()))
        assert [numpy.random.rand(), numpy.random.randn()] == expected[2:4]


def test_the_text_of_a_released_rescue_is_still_read():
    kind, key, *rest = numpy.random.get_state()
    cpu = bytes(torch.get_rng_state().tolist()).hex()
    text = (random.getstate(), (kind, key.tobytes().hex(), *rest), cpu, "")
    expected = draws()
    RandomState.from_text(text).restore()
    assert draws() == expected
