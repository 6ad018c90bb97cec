"""Weights are the saved ones if they are equal, or equal but for a cast."""

import math

import pytest

from mendrun.monitor.fingerprints import optimizer_is_back, same_weights
from monitor.history import fingerprint

# 0.1, -1/3 and 70000 as each dtype holds them.
FP32 = (0.10000000149011612, -0.3333333432674408, 70000.0)
BF16 = (0.10009765625, -0.333984375, 70144.0)
FP16 = (0.0999755859375, -0.333251953125, math.inf)
SAVED = fingerprint(*FP32)


@pytest.mark.parametrize(
    ("now", "same"),
    [
        (SAVED, True),
        (fingerprint(*BF16, dtypes="bf16"), True),
        (fingerprint(*FP16, dtypes="fp16"), True),
        (fingerprint(*BF16), True),  # saved in bf16, and loaded into fp32
        (fingerprint(*FP32, checksum="a weight that was not sampled differs"), False),
        (fingerprint(FP32[0] + 2**-27, *FP32[1:]), False),  # one bit of fine-tuning
        (fingerprint(BF16[0] + 2**-11, *BF16[1:], dtypes="bf16"), False),
        (fingerprint(*FP32, shapes="another model"), None),
    ],
)
def test_same_weights(now, same):
    assert same_weights([SAVED], [now]) is same


def test_half_weights_may_be_widened_or_cast_to_the_other_half():
    saved = [fingerprint(*FP16[:2], dtypes="fp16")]
    assert same_weights(saved, [fingerprint(*FP16[:2])])
    assert same_weights(saved, [fingerprint(*BF16[:2], dtypes="bf16")])


def test_untrained_weights_are_not_taken_for_a_rounding_of_fine_tuned_ones():
    pretrained = fingerprint(*BF16)
    assert same_weights([SAVED], [pretrained], untrained=[pretrained.checksum]) is False


def test_every_optimizer_must_match_with_any_of_its_fingerprints():
    critic = fingerprint(5.0, optimizer=1, shapes="critic")
    saved = [fingerprint(1.0, 2.0, 3.0), SAVED, critic]
    assert same_weights(saved, [SAVED, critic])
    assert same_weights(saved, [SAVED, fingerprint(6.0, optimizer=1, shapes="critic")]) is False


def test_another_part_of_the_same_weights_cannot_be_compared():
    half = fingerprint(1.0, 2.0, layout="1 of 2")
    assert same_weights([half], [half])
    assert same_weights([half], [fingerprint(1.0, 3.0, layout="1 of 2")]) is False
    for other in (fingerprint(1.0, 3.0, layout="1 of 4"), fingerprint(1.0, 3.0)):
        assert same_weights([half], [other]) is None


@pytest.mark.parametrize("shapes", ["net", "of a shorter shard"])
def test_a_whole_optimizer_beside_a_resharded_one_can_refute_but_not_confirm(shapes):
    head = fingerprint(5.0, optimizer=1, shapes="head")
    saved = [fingerprint(1.0, 2.0, layout="1 of 2"), head]
    quarter = fingerprint(1.0, layout="1 of 4", shapes=shapes)
    assert same_weights(saved, [quarter, head]) is None
    assert same_weights(saved, [quarter, fingerprint(6.0, optimizer=1, shapes="head")]) is False


@pytest.mark.parametrize("stored", [SAVED, fingerprint(shapes="", leading=FP32)])
def test_one_that_was_stored_without_a_layout_can_confirm_a_shard_but_not_refute_it(stored):
    assert same_weights([stored], [fingerprint(*FP32, leading=FP32, layout="1 of 2")])
    other = FP32[::-1]
    assert same_weights([stored], [fingerprint(*other, leading=other, layout="1 of 4")]) is None


def test_a_fingerprint_of_the_first_release_has_only_leading_values():
    saved = [fingerprint(shapes="", leading=FP32)]
    assert same_weights(saved, [fingerprint(leading=BF16)])
    assert same_weights(saved, [fingerprint(leading=(0.1001, *FP32[1:]))]) is False


@pytest.mark.parametrize(
    ("saved", "now", "is_back"),
    [
        ({}, {}, True),
        ({}, {"has_state": False}, False),
        ({}, {"updates": 10}, False),
        ({"has_state": False, "updates": 0}, {"has_state": False, "updates": 0}, True),
    ],
)
def test_optimizer_is_back(saved, now, is_back):
    assert optimizer_is_back([fingerprint(**saved)], [fingerprint(**now)]) == is_back
