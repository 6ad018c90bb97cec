"""One model's runs of bad steps, and the range of its loss."""

import math
import random

import pytest

from mendrun.checkpoints.save import Baseline
from mendrun.monitor.losses import BadRun, LossRange
from mendrun.probe.protocol import Step


def run_of(steps):
    run = BadRun()
    for number, fields in enumerate(steps, 1):
        run.see(Step(number, 0.0, **{"loss": 1.0, **fields}))
    return run


def range_after(losses):
    watched = LossRange()
    for step, loss in enumerate(losses, 1):
        watched.see(step, loss)
    return watched


def test_only_an_unbroken_run_of_nans_is_a_failure():
    nan = {"loss": math.nan}
    assert run_of([nan] * 19 + [{}] + [nan] * 19).cause(20) is None
    failed = run_of([{}] * 5 + [nan] * 20)
    assert (failed.cause(20), failed.since) == ("nonfinite", 6)


def test_a_short_job_that_never_had_a_finite_loss_fails_at_its_end():
    run = run_of([{"loss": math.inf}] * 3)
    assert (run.cause(20), run.cause(20, ended=True)) == (None, "nonfinite")


def test_a_job_may_end_on_a_nan_batch_only_if_it_has_gone_on_past_one():
    nan = {"loss": math.nan}
    assert run_of([{}] * 50 + [nan]).cause(20, ended=True) == "nonfinite"
    assert run_of([{}, nan] + [{}] * 50 + [nan] * 2).cause(20, ended=True) is None
    assert run_of([{}, nan] + [{}] * 50 + [nan] * 5).cause(20, ended=True) == "nonfinite"


def test_a_scaler_may_search_for_long_but_not_below_one():
    def skips(count):
        return run_of({"skipped": True, "scale": 2.0 ** (40 - n)} for n in range(count))

    assert skips(45).cause(20) is None
    assert skips(60).cause(20) == "loss_scale_collapse"


@pytest.mark.parametrize("scale", [0.0, 1.0, 128.0])
def test_skips_at_a_scale_that_does_not_move_are_a_collapse(scale):
    assert run_of([{"skipped": True, "scale": scale}] * 21).cause(20) == "loss_scale_collapse"


HEALTHY = {
    "pretraining": lambda n, rng: 2.5 + 8 * math.exp(-n / 100) + rng.gauss(0, 0.1),
    "a batch of one": lambda n, rng: rng.expovariate(1) * (0.5 + math.exp(-n / 200)),
    "policy gradient": lambda n, rng: rng.gauss(0, 0.05) if n > 100 else 0.0,
    "a critic": lambda n, rng: -5 + 3 * math.sin(n / 50) + rng.gauss(0, 0.5),
    "a curriculum": lambda n, rng: 0.05 + 2 * math.exp(-(n % 400) / 40),
    "spikes": lambda n, rng: 1 + rng.random() / 10 + (1000 if n % 97 == 0 else 0),
}


@pytest.mark.parametrize("kind", HEALTHY)
@pytest.mark.parametrize("seed", range(5))
def test_healthy_losses_never_stay_far_above_their_range(kind, seed):
    rng, watched = random.Random(seed), LossRange()
    for step in range(1, 2000):
        watched.see(step, HEALTHY[kind](step, rng))
        assert watched.steps_far_above < 20


@pytest.mark.parametrize("seed", range(10))
def test_a_climb_is_dated_near_its_start_at_any_scale(seed):
    rng = random.Random(seed)
    scale, start = 10 ** rng.uniform(-1, 4), rng.randrange(100, 500)
    losses = [scale * (1 + rng.random() / 5) * 1.3 ** max(0, n - start) for n in range(start + 60)]
    watched = range_after(losses)
    assert start - 1 <= watched.since <= start + 10 and watched.steps_far_above >= 20


def test_a_blow_up_in_the_first_steps_spoils_the_update_before_it():
    watched = range_after([5.8, 5.7, 5.7, 5.7, 12, 137, 395])
    assert (watched.since, watched.low, watched.steps_far_above) == (4, 5.7, 0)


def test_a_lasting_plateau_becomes_the_new_range():
    assert range_after([1.0] * 100 + [50.0] * 500).since == 100
    assert range_after([1.0] * 100 + [50.0] * 1100).since is None


@pytest.mark.parametrize(("risen_at", "since"), [(101, 100), (None, None)])
def test_a_resume_is_in_a_climb_only_if_its_save_was(risen_at, since):
    assert LossRange(Baseline(level=1.0, limit=2.0, top=1.0, risen_at=risen_at)).since == since
